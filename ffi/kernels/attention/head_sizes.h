// The head sizes that the kernels are built for.
#pragma once

#include "kernels/common/host_device.h"

namespace jax_fused {

template <int kOfKeys, int kOfValues>
struct HeadSizes {
  static constexpr int kHeadSize = kOfKeys;
  static constexpr int kValueSize = kOfValues;
  static constexpr int kLargerSize = greater(kOfKeys, kOfValues);
};

// Returns visit(sizes), for the least HeadSizes that hold a problem's. Kernels fill up with zeros.
template <typename Visit>
auto with_head_sizes(int head_size, int value_size, Visit visit) {
  const int larger = greater(head_size, value_size);
  return larger <= 64    ? visit(HeadSizes<64, 64>())
         : larger <= 128 ? visit(HeadSizes<128, 128>())
                         : visit(HeadSizes<256, 256>());
}

}  // namespace jax_fused
