// The tiles of the portable tangent kernel. `Sizes` is a HeadSizes.
#pragma once

#include "kernels/attention/core/head_sizes.h"

namespace jax_fused::portable {

// A warp holds 16 rows of the output and of its tangent, in at most 128 columns. Warps that share
// rows each form the same scores. The tiles are the largest that fit in shared memory.
template <typename Sizes, int kEntryBytes>
struct TangentTraits : Sizes {
  static constexpr int kRowBytes = Sizes::kLargerSize * kEntryBytes;
  static constexpr int kQueries = kRowBytes <= 512 ? 64 : 16;
  static constexpr int kKeys = greater(16, 8192 / kRowBytes);
  static constexpr int kColumns = lesser(Sizes::kValueSize, 128);
  static constexpr int kRowWarps = kQueries / kWarpRows;
  static constexpr int kWarps = kRowWarps * Sizes::kValueSize / kColumns;
};

}  // namespace jax_fused::portable
