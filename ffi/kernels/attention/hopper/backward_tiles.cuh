// The tiles of the backward pass.
#pragma once

#include "kernels/attention/hopper/persistent.cuh"
#include "kernels/sm90/tile.cuh"

namespace jax_fused {

// Two warpgroups hold a tile of keys' dK and dV in registers. They take half of the keys each, or
// for the largest heads half of the columns.
template <int kSize>
struct BackwardTiles {
  static constexpr int kHeadSize = kSize;
  static constexpr int kWarps = kConsumerWarps;
  static constexpr bool kSplitsKeys = kHeadSize <= 128;
  static constexpr int kKeys = kSplitsKeys ? 128 : 64;
  static constexpr int kQueries = kHeadSize == 64 ? 128 : 64;

  // Each warpgroup makes half of a query tile's dQ.
  static constexpr bool kSplitsDqRows = kQueries > sm90::kWarpgroupRows;
  using Dq = sm90::Accumulator<kSplitsDqRows ? kHeadSize : kHeadSize / 2>;
  static JF_DEVICE int dq_row(int group) {
    return kSplitsDqRows ? group * sm90::kWarpgroupRows : 0;
  }
  static JF_DEVICE int dq_column(int group) { return kSplitsDqRows ? 0 : group * (kHeadSize / 2); }
};

}  // namespace jax_fused
