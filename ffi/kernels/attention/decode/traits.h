// The tiles and stages of the decode kernel. `Sizes` is a HeadSizes.
#pragma once

#include <cstdint>

#include "kernels/attention/core/head_sizes.h"
#include "kernels/attention/core/params.h"

namespace jax_fused::decoding {

template <typename Sizes, int kEntryBytes>
struct Traits : Sizes {
  static constexpr int kRowBytes = Sizes::kLargerSize * kEntryBytes;
  static constexpr int kQueries = kWarpRows;  // of all the heads in a group together
  static constexpr int kKeys = greater(16, 4096 / kRowBytes);
  // The widest queries don't fit in registers beside their output. They take a stage's room.
  static constexpr bool kHoldsQueries = Sizes::kLargerSize < 256;
  static constexpr int kStages = kHoldsQueries ? 3 : 2;
  static constexpr int kWarps = 16384 / (kKeys * kRowBytes);
};

// Each split of each row has a float32 output and a log-sum-exp.
inline int64_t workspace_bytes(const AttentionShape& shape, int splits) {
  const int64_t rows = int64_t{shape.batch} * splits * shape.queries * shape.heads;
  return splits == 1 ? 0 : rows * (shape.value_size * sizeof(float) + sizeof(SplitLse));
}

}  // namespace jax_fused::decoding
