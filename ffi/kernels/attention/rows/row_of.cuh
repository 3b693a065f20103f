// For kernels whose tiles hold several heads, as a policy takes one head's fragment at a time.
#pragma once

#include "kernels/common/host_device.h"

namespace jax_fused {

// One of a thread's two rows, as a fragment of its own: each has a head and a query to itself.
template <typename Fragment>
struct RowOf {
  static constexpr int kRows = 1;
  static constexpr int kPerRow = Fragment::kPerRow;

  Fragment& sums;
  int index;

  static JF_DEVICE int row(int) { return 0; }
  static JF_DEVICE int column(int c) { return Fragment::column(c); }
  JF_DEVICE float& at(int, int c) { return sums.at(index, c); }

  template <typename Visit>
  JF_DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int c = 0; c < kPerRow; ++c) visit(at(0, c), 0, c);
  }
};

}  // namespace jax_fused
