// The head sizes that the kernels are built for.
#pragma once

#include "kernels/attention/core/params.h"

namespace jax_fused {

template <int kOfKeys, int kOfValues>
struct HeadSizes {
  static constexpr int kHeadSize = kOfKeys;
  static constexpr int kValueSize = kOfValues;
  static constexpr int kLargerSize = greater(kOfKeys, kOfValues);
  // A wide head's results don't fit in registers, so its kernels make some columns at a time.
  static constexpr bool kIsWide = kLargerSize > AttentionShape::kMaxHeadSize;
};

using WideSizes = HeadSizes<AttentionShape::kMaxWideHeadSize, AttentionShape::kMaxWideValueSize>;

// A dense kernel for wide heads is launched once for every so many columns of its results.
inline constexpr int kPartColumns = 256;

// Returns visit(sizes), for the least HeadSizes that hold a problem's. Kernels fill up with zeros.
template <typename Visit>
auto with_head_sizes(int head_size, int value_size, Visit visit) {
  const int larger = greater(head_size, value_size);
  return larger <= 64    ? visit(HeadSizes<64, 64>())
         : larger <= 128 ? visit(HeadSizes<128, 128>())
                         : visit(HeadSizes<256, 256>());
}

// The same for a kernel that takes wide heads too.
template <typename Visit>
auto with_wide_sizes(int head_size, int value_size, Visit visit) {
  return greater(head_size, value_size) > AttentionShape::kMaxHeadSize
             ? visit(WideSizes())
             : with_head_sizes(head_size, value_size, visit);
}

}  // namespace jax_fused
