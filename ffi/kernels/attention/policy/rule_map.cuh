// Turns a mask rule that all examples and heads share into a mask's map, so that they needn't each
// evaluate it. A pass reads only one of the two orientations, so only that one is written.
#pragma once

#include "kernels/attention/policy/policy.cuh"
#include "kernels/attention/policy/rule_map.h"

namespace jax_fused {

// A block takes one tile of queries, and a tile of keys for each lane.
struct RuleMapWork {
  static constexpr int kWarps = kMapTile / kWarpRows;

  RuleMapParams params;
  Divisor runs;
};

template <bool kTransposed, typename Policy>
class RuleMap {
 public:
  static constexpr int kWarps = RuleMapWork::kWarps;

  using Job = WithOperands<RuleMapWork, typename Policy::Operands>;
  using Shared = char;

  JF_DEVICE explicit RuleMap(const Job& job) : job_(job) {}

  JF_DEVICE void run() const {
    const typename Policy::Mask mask(job_);
    const Sequence sequence = padded_sequence<true, true>(job_.params.inputs, 0);
    const int across = ceil_div(sequence.band.columns, kMapTile), lane = lane_index();
    int row = blockIdx.x;
    const int first = job_.runs.take_remainder(row) * kWarpSize, query = row * kMapTile;
    const int64_t first_tile = int64_t{row} * across + first;
    const bool exists = first + lane < across;
    const int kind = exists ? mask.classify(sequence, 0, query, (first + lane) * kMapTile) : 0;
    MapClass own = class_of(kind != 0, kind == kVisible);
#pragma unroll 1
    for (uint32_t left = __ballot_sync(~0u, kind & kMixedRule); left != 0; left &= left - 1) {
      const int index = __ffs(left) - 1, key = (first + index) * kMapTile;
      Sums<kMapTile, kWarps> entries;
      entries.for_each([](float& entry, int, int) { entry = 1; });
      const TileOrigin<kTransposed> at = {sequence, 0, kTransposed ? key : query,
                                          kTransposed ? query : key};
      mask.hide(entries, 0, mask.describe(sequence, 0), at, kVisible | kMixedRule, false);
      uint32_t words[2] = {};
      entries.for_each([&](float& entry, int r, int c) { words[r] |= uint32_t{entry != 0} << c; });
#pragma unroll
      for (int r = 0; r < 2; ++r)
        job_.params.bits[first_tile + index].words[kTransposed][entries.row(r)][lane % 4] =
            words[r];
      const bool any = __syncthreads_or((words[0] | words[1]) != 0);
      const bool all = __syncthreads_and((words[0] & words[1]) == ~0u);
      if (lane == index) own = class_of(any, all);
    }
    if (exists && threadIdx.x < kWarpSize) job_.params.classes[first_tile + lane] = own;
  }

 private:
  const Job& job_;
};

}  // namespace jax_fused
