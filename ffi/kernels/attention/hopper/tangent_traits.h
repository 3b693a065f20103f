// The tiles and stages of the Hopper tangent kernel. `Sizes` is a HeadSizes.
#pragma once

#include "kernels/attention/hopper/traits.h"

namespace jax_fused::hopper {

// A thread has 192 registers of sums: the output, the scores, and the tangent of each. For the
// largest heads both warpgroups therefore form the same scores, and take half of the columns each.
template <typename Sizes>
struct TangentTraits : Sizes {
  static constexpr bool kSplitsColumns = Sizes::kLargerSize > 128;
  static constexpr int kQueries = (kSplitsColumns ? 1 : kConsumerGroups) * kGroupRows;
  static constexpr int kColumns = Sizes::kValueSize / (kSplitsColumns ? kConsumerGroups : 1);
  static constexpr int kKeys = Sizes::kLargerSize == 64 ? 128 : 64;
  // There are as many stages as fit in shared memory.
  static constexpr int kQueryStages = Sizes::kLargerSize == 64 ? 2 : 1;
  static constexpr int kStages = kSplitsColumns ? 1 : 2;
  // A tile's description is written before its queries' stage is free, and is read until the tile's
  // results are written.
  static constexpr int kDescriptions = 8;
};

}  // namespace jax_fused::hopper
