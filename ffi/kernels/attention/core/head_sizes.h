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

// Latent attention's heads. Padding them to 256 would waste 3/8.
using LatentSizes = HeadSizes<192, 128>;

// What a kernel is built for beyond 64, 128 and 256. Each includes those before it.
enum class MoreSizes { kNone, kWide, kLatent };

// Returns visit(sizes), for the least HeadSizes that hold a problem's. Kernels fill up with zeros.
template <MoreSizes kMore, typename Visit>
auto with_sizes(int head_size, int value_size, Visit visit) {
  const int larger = greater(head_size, value_size);
  if constexpr (kMore == MoreSizes::kLatent) {
    if (128 < head_size && head_size <= 192 && value_size <= 128) return visit(LatentSizes());
  }
  if constexpr (kMore != MoreSizes::kNone) {
    if (larger > AttentionShape::kMaxHeadSize) return visit(WideSizes());
  }
  return larger <= 64    ? visit(HeadSizes<64, 64>())
         : larger <= 128 ? visit(HeadSizes<128, 128>())
                         : visit(HeadSizes<256, 256>());
}

}  // namespace jax_fused
