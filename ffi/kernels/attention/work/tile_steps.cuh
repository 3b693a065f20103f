// Walks over the tiles that a mask leaves. A step is one tile of queries against one tile of keys.
#pragma once

#include "kernels/attention/core/band.h"
#include "kernels/common/fragment.cuh"

namespace jax_fused {

// The class of a tile within the band: 0 if all of it is hidden, or else kVisible with a flag for
// each thing that may hide a part. Tiles start at multiples of 16, so one int holds both.
enum TileClass : int {
  kVisible = 1,
  kMixedMask = 2,
  kMixedSegments = 4,
  kMixedArrays = kMixedMask | kMixedSegments,
  kMixedRule = 8,
  kClassBits = 15
};

// The steps that a tile may take. Each lane of a warp looks at one, with class_at(step).
struct Steps {
  Span span;  // holds all that are seen
  int count;

  // `skips` says whether any candidate can be hidden.
  template <typename ClassAt>
  static JF_DEVICE Steps find(bool skips, int candidates, ClassAt class_at) {
    if (!skips) return {{0, candidates}, candidates};
    Steps steps = {};
#pragma unroll 1
    for (int first = 0; first < candidates; first += kWarpSize) {
      const int own = first + threadIdx.x % kWarpSize;
      const uint32_t seen = __ballot_sync(~0u, own < candidates && class_at(own) != 0);
      if (seen == 0) continue;
      if (steps.count == 0) steps.span.begin = first + __ffs(seen) - 1;
      steps.span.end = first + kWarpSize - __clz(seen);
      steps.count += __popc(seen);
    }
    return steps;
  }

  // Calls visit(step, tile_class) in order.
  template <bool kBanded, typename ClassAt, typename Visit>
  JF_DEVICE void for_each(ClassAt class_at, Visit visit) const {
    if constexpr (kBanded) {
#pragma unroll 1
      for (int step = 0, end = count; step < end; ++step) visit(step, kVisible);
    } else {
#pragma unroll 1
      for (int first = span.begin; first < span.end; first += kWarpSize) {
        const int own = first + threadIdx.x % kWarpSize;
        const int tile_class = own < span.end ? class_at(own) : 0;
#pragma unroll 1
        for (uint32_t seen = __ballot_sync(~0u, tile_class != 0); seen != 0; seen &= seen - 1) {
          const int lane = __ffs(seen) - 1;
          visit(first + lane, __shfl_sync(~0u, tile_class, lane));
        }
      }
    }
  }
};

// Gives a whole warp the steps that are seen one at a time, for a loop that loads ahead.
class StepWalker {
 public:
  struct VisibleTile {
    int index;
    int tile_class;  // 0 after the last step
  };

  JF_DEVICE explicit StepWalker(Span span) : next_(span.begin), end_(span.end) {}

  // These two are for a walk that skips no tile.
  JF_DEVICE int end() const { return end_; }
  JF_DEVICE void skip(int steps) { next_ += steps; }

  template <typename ClassAt>
  JF_DEVICE VisibleTile take(bool skips, ClassAt class_at) {
    if (!skips) {
      const int index = next_++;
      return {index, index < end_ ? kVisible : 0};
    }
    uint32_t seen;
#pragma unroll 1
    while ((seen = __ballot_sync(~0u, tile_class_ != 0)) == 0) {
      if (next_ >= end_) return {};
      const int own = next_ + lane_index();
      tile_class_ = own < end_ ? class_at(own) : 0;
      next_ += kWarpSize;
    }
    const int lane = __ffs(seen) - 1;
    const VisibleTile step = {next_ - kWarpSize + lane, __shfl_sync(~0u, tile_class_, lane)};
    if (lane_index() == lane) tile_class_ = 0;
    return step;
  }

 private:
  int next_;
  int end_;
  int tile_class_ = 0;  // of this lane's among the 32 steps before `next_`, until it is taken
};

}  // namespace jax_fused
