// The tiles, stages and registers of the Hopper kernels. `Sizes` is a HeadSizes.
#pragma once

#include "kernels/attention/core/head_sizes.h"
#include "kernels/attention/core/params.h"

namespace jax_fused::hopper {

inline constexpr int kMaxSharedBytes = 227 * 1024;
inline constexpr int kGroupRows = 64;  // of one warpgroup's product
inline constexpr int kConsumerGroups = 2;
inline constexpr int kConsumerWarps = 4 * kConsumerGroups;
inline constexpr int kSpareWarps = 3;
inline constexpr int kThreads = (1 + kSpareWarps + kConsumerWarps) * kWarpSize;

// Latent attention's heads have kernels of their own, as padding them to 256 would waste 3/8.
using LatentSizes = HeadSizes<192, 128>;

// `with_wide_sizes`, with those too.
template <typename Visit>
auto with_sizes(int head_size, int value_size, Visit visit) {
  const bool is_latent = head_size > 128 && head_size <= LatentSizes::kHeadSize &&
                         value_size <= LatentSizes::kValueSize;
  return is_latent ? visit(LatentSizes()) : with_wide_sizes(head_size, value_size, visit);
}

template <typename Sizes>
struct ForwardTraits : Sizes {
  static constexpr int kQueries = kConsumerGroups * kGroupRows;
  static constexpr int kKeys = Sizes::kLargerSize <= 192 ? 128 : 64;
  // There are as many stages as fit in shared memory.
  static constexpr int kQueryStages = Sizes::kLargerSize <= 128 ? 2 : 1;
  static constexpr int kStages = Sizes::kLargerSize == 64 ? 4 : 2;
  static constexpr int kBiasSlabs = 0;
  static constexpr Remainder kRemainder = Remainder::kIfGiven;
  // The columns that the products take.
  static constexpr int kKeyColumns = Sizes::kHeadSize;
  static constexpr int kValueColumns = Sizes::kValueSize;
  // A tile's description is written before its queries' stage is free, and is still read during
  // the next two tiles.
  static constexpr int kDescriptions = 8;

  // The consumers get the registers that the producer's warpgroup leaves.
  static JF_HOST_DEVICE constexpr int producer_registers(bool prefetches) {
    return prefetches ? 56 : 40;
  }
};

// A bias passes through shared memory in slabs, whose room comes out of the other stages.
template <typename Sizes>
struct BiasForwardTraits : ForwardTraits<Sizes> {
  static_assert(Sizes::kLargerSize <= 128);
  static constexpr int kQueryStages = Sizes::kLargerSize == 64 ? 2 : 1;
  static constexpr int kBiasSlabs = 4;
};

// The same tiles for heads of up to 32, 96 or 192, whose products skip the columns beyond those.
template <typename Traits>
struct NarrowTraits : Traits {
  static constexpr int kKeyColumns = Traits::kLargerSize == 64 ? 32 : Traits::kLargerSize / 4 * 3;
  static constexpr int kValueColumns = kKeyColumns;
};

template <typename Traits, Remainder kKnown>
struct RemainderTraits : Traits {
  static constexpr Remainder kRemainder = kKnown;
};

// Two warpgroups hold a tile of keys' dK and dV in registers. They take half of the keys each, or
// for the largest heads half of the columns.
template <typename Sizes>
struct BackwardTraits : Sizes {
  // The blocks that share a tile's columns, and the traits of all those columns together.
  static constexpr int kBlocks = 1;
  using Whole = BackwardTraits;

  static constexpr bool kSplitsKeys = Sizes::kLargerSize <= 192;
  static constexpr int kKeys = kSplitsKeys ? 128 : 64;
  static constexpr int kQueries = Sizes::kHeadSize == 64 ? 128 : 64;
  static constexpr int kWarps = kConsumerWarps;
  // Beside these heads' dK and dV, the registers hold the scores of only half of the queries.
  static constexpr bool kTakesHalves = Sizes::kLargerSize == 192;

  // There are as many stages as fit in shared memory.
  static constexpr int kQueryStages = Sizes::kLargerSize == 128 ? 3 : 2;
  static constexpr int kOutputStages = 2;
  static constexpr bool kStagesDq = kSplitsKeys;
  static constexpr bool kStoresDq = false;
  // dQ needs both warpgroups' dS. Where nothing else does, dQ is made one step late, so that
  // neither waits for the other, and one's arithmetic overlaps the other's products.
  static constexpr bool kDelaysDq = kSplitsKeys;
  // A buffer of dS is written again only after the other warpgroup has sent a later one.
  static constexpr int kExchanges = kDelaysDq && !kTakesHalves ? 3 : 2;

  static JF_HOST_DEVICE constexpr int producer_registers(bool classifies) {
    return classifies ? 56 : 40;
  }

  // Each warpgroup makes half of a query tile's dQ: half of the rows, or of the columns.
  static constexpr bool kSplitsDqRows = kQueries > kGroupRows;
  static constexpr int kDqGroupWarps = 4;
  static constexpr int kDqColumns = Sizes::kHeadSize == 256 ? 128 : 64;
  static JF_HOST_DEVICE int dq_row(int group) { return kSplitsDqRows ? group * kGroupRows : 0; }
  static JF_HOST_DEVICE int dq_column(int group) { return kSplitsDqRows ? 0 : group * kDqColumns; }
};

// For a DqPlan that is direct. As a branch in the other kernels, this would slow their steps by 3%.
template <typename Traits>
struct DirectTraits : Traits {
  static constexpr bool kStoresDq = true;
};

}  // namespace jax_fused::hopper
