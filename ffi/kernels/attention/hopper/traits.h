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

JF_HOST_DEVICE constexpr int threads_for(int groups) {
  return (1 + kSpareWarps + 4 * groups) * kWarpSize;
}

inline constexpr int kThreads = threads_for(kConsumerGroups);

template <typename Sizes>
struct ForwardTraits : Sizes {
  static constexpr int kQueries = kConsumerGroups * kGroupRows;
  static constexpr int kKeys = Sizes::kLargerSize <= 192 ? 128 : 64;
  // There are as many stages as fit in shared memory.
  static constexpr int kQueryStages = Sizes::kLargerSize <= 128 ? 2 : 1;
  static constexpr int kStages = Sizes::kLargerSize == 64 ? 4 : 2;
  static constexpr int kBiasSlabs = 0;
  static constexpr bool kInBoxes = false;
  static constexpr bool kIsQuantized = false;
  static constexpr Remainder kRemainder = Remainder::kIfGiven;
  // The columns that the products take.
  static constexpr int kKeyColumns = Sizes::kHeadSize;
  static constexpr int kValueColumns = Sizes::kValueSize;

  // The consumers get the registers that the producer's warpgroup leaves.
  static JF_HOST_DEVICE constexpr int producer_registers(bool prefetches) {
    return prefetches ? 56 : 40;
  }
};

// For tiles that are boxes of a grid.
template <typename Sizes>
struct BoxForwardTraits : ForwardTraits<Sizes> {
  static constexpr bool kInBoxes = true;
};

// For products in 8 bits. Those have no gradient, and so need no remainder.
template <typename Sizes>
struct QuantizedTraits : ForwardTraits<Sizes> {
  static constexpr bool kIsQuantized = true;
  static constexpr Remainder kRemainder = Remainder::kNever;
  static constexpr int kQueries = 3 * kGroupRows;
  static constexpr int kKeys = 128;
  static constexpr int kStages = 3;

  static JF_HOST_DEVICE constexpr int producer_registers(bool) { return 32; }
};

// A persistent kernel's consumer warpgroups.
template <typename Traits>
inline constexpr int kGroupsOf = kConsumerGroups;
template <typename Sizes>
inline constexpr int kGroupsOf<QuantizedTraits<Sizes>> =
    QuantizedTraits<Sizes>::kQueries / kGroupRows;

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

// With these steps at least two blocks of the light kernel fit on a multiprocessor.
template <typename Sizes>
struct LightTraits : Sizes {
  static constexpr int kQueries = kGroupRows;
  static constexpr int kKeys = Sizes::kLargerSize <= 128 ? 64 : 32;
};

// A wide head's output fits in registers only in two halves of its columns.
template <typename Sizes>
struct ServingTraits : Sizes {
  static constexpr int kColumnParts = Sizes::kIsWide ? 2 : 1;
  static constexpr int kOwnColumns = Sizes::kValueSize / kColumnParts;
  static constexpr int kQueries = kConsumerGroups * kGroupRows / kColumnParts;
  static constexpr int kKeys = Sizes::kLargerSize <= 128 ? 128 : 64;
  static constexpr int kResidentBlocks = 1;
  // A slot holds a step's keys or its values. There are as many as fit beside the queries.
  static constexpr int kSlots = lesser((224 * 1024 / 2 / Sizes::kLargerSize - kQueries) / kKeys, 8);
  // Float8 is widened so many slots after it was asked for. That leaves two slots to the consumers,
  // and at least two that are widened meanwhile.
  static constexpr int kWideningLag = kSlots == 8 ? 4 : kSlots > 4 ? 1 : 0;
  static constexpr int kWarpKeys = kKeys / 4;  // that each of the producer's warps loads
  static constexpr int kProducerRegisters = 72;
  // A step's softmax then needn't wait for the last step's product with its weights.
  static constexpr bool kHoldsTwoWeights = Sizes::kLargerSize == 64;
};

// What two blocks of a backward pass divide between them, if they share a tile.
enum class Pairing { kNone, kColumns, kKeys };

// Two warpgroups hold a tile of keys' dK and dV in registers. They take half of the keys each, or
// for the largest heads half of the columns.
template <typename Sizes>
struct BackwardTraits : Sizes {
  static constexpr Pairing kPairing = Pairing::kNone;
  using Whole = BackwardTraits;  // of a pair's tile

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
};

}  // namespace jax_fused::hopper
