// Which tiles a block skips, and which entries of the others are hidden.
#pragma once

#include "kernels/attention/sequence.cuh"
#include "kernels/common/fragment.cuh"

namespace jax_fused {

// What the mask and the segments say of a tile. 0 is an empty one.
enum Sight : int { kSeen = 1, kMixedMask = 2, kMixedSegments = 4, kMixed = 6, kSightBits = 7 };

JF_DEVICE int64_t map_index(const AttentionInputs& inputs, int batch, int head, int query,
                            int key) {
  const RowsOperand& classes = inputs.mask_classes;
  const int across = classes.key_stride ? ceil_div(inputs.shape.keys, kMapTile) : 1;
  return int64_t{classes.row(batch, head, query / kMapTile)} * across +
         key / kMapTile * classes.key_stride;
}

JF_DEVICE int sight_of(const AttentionInputs& inputs, int batch, int head, int query, int key) {
  int sight = kSeen;
  if (inputs.mask_classes.data != nullptr) {
    const TileClass kind = static_cast<const TileClass*>(
        inputs.mask_classes.data)[map_index(inputs, batch, head, query, key)];
    if (kind == TileClass::kEmpty) return 0;
    if (kind == TileClass::kMixed) sight |= kMixedMask;
  }
  if (inputs.queries.segments.data != nullptr) {
    const auto range = [&](const AttentionSide& side, int rows, int row) {
      return __ldg(entries_of<int2>(side.segment_ranges, batch, ceil_div(rows, kMapTile)) +
                   row / kMapTile);
    };
    const int2 a = range(inputs.queries, inputs.shape.queries, query);
    const int2 b = range(inputs.keys, inputs.shape.keys, key);
    if (a.y < b.x || b.y < a.x) return 0;
    if (a.x != a.y || b.x != b.y) sight |= kMixedSegments;
  }
  return sight;
}

// The steps that a tile may take. Each lane of a warp looks at one, with sight_at(step).
struct Steps {
  Span span;  // holds all that are seen
  int count;

  template <bool kBanded = false, typename SightAt>
  static JF_DEVICE Steps survey(const AttentionInputs& inputs, int candidates, SightAt sight_at) {
    if (kBanded || !inputs.has_map()) return {{0, candidates}, candidates};
    Steps steps = {};
#pragma unroll 1
    for (int first = 0; first < candidates; first += kWarpSize) {
      const int own = first + threadIdx.x % kWarpSize;
      const uint32_t seen = __ballot_sync(~0u, own < candidates && sight_at(own) != 0);
      if (seen == 0) continue;
      if (steps.count == 0) steps.span.begin = first + __ffs(seen) - 1;
      steps.span.end = first + kWarpSize - __clz(seen);
      steps.count += __popc(seen);
    }
    return steps;
  }

  // Calls visit(step, sight) in order.
  template <bool kBanded, typename SightAt, typename Visit>
  JF_DEVICE void for_each(SightAt sight_at, Visit visit) const {
    if constexpr (kBanded) {
#pragma unroll 1
      for (int step = 0, end = count; step < end; ++step) visit(step, kSeen);
    } else {
#pragma unroll 1
      for (int first = span.begin; first < span.end; first += kWarpSize) {
        const int own = first + threadIdx.x % kWarpSize;
        const int sight = own < span.end ? sight_at(own) : 0;
#pragma unroll 1
        for (uint32_t seen = __ballot_sync(~0u, sight != 0); seen != 0; seen &= seen - 1) {
          const int lane = __ffs(seen) - 1;
          visit(first + lane, __shfl_sync(~0u, sight, lane));
        }
      }
    }
  }
};

// Gives a whole warp the steps that are seen one at a time, for a loop that loads ahead.
class StepWalker {
 public:
  struct Step {
    int index;
    int sight;  // 0 after the last step
  };

  JF_DEVICE explicit StepWalker(Span span) : next_(span.begin), end_(span.end) {}

  template <typename SightAt>
  JF_DEVICE Step take(const AttentionInputs& inputs, SightAt sight_at) {
    if (!inputs.has_map()) {
      const int index = next_++;
      return {index, index < end_ ? kSeen : 0};
    }
    uint32_t seen;
#pragma unroll 1
    while ((seen = __ballot_sync(~0u, sight_ != 0)) == 0) {
      if (next_ >= end_) return {};
      const int own = next_ + lane_index();
      sight_ = own < end_ ? sight_at(own) : 0;
      next_ += kWarpSize;
    }
    const int lane = __ffs(seen) - 1;
    const Step step = {next_ - kWarpSize + lane, __shfl_sync(~0u, sight_, lane)};
    if (lane_index() == lane) sight_ = 0;
    return step;
  }

 private:
  int next_;
  int end_;
  int sight_ = 0;  // of this lane's among the 32 steps before `next_`, until it is taken
};

template <typename Fragment, bool kTransposed>
JF_DEVICE EntrySet visible_entries(const AttentionInputs& inputs, const Corner<kTransposed>& at,
                                   int sight) {
  const int batch = at.sequence.batch;
  EntrySet visible = {~0u, ~0u};
  if (sight & kMixedMask) {
    const TileBits& bits =
        inputs.mask_bits[map_index(inputs, batch, at.head, at.query(), at.key())];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const uint32_t* words = bits.words[kTransposed][at.row % kMapTile + Fragment::row(r)];
      visible.rows[r] = __ldg(words + Fragment::column(0) / 2) >> at.column % kMapTile / 4;
    }
  }
  if (sight & kMixedSegments) {
    const int* of_queries =
        entries_of<int>(inputs.queries.segments, batch, round_up(inputs.shape.queries, kMapTile));
    const int* of_keys =
        entries_of<int>(inputs.keys.segments, batch, round_up(inputs.shape.keys, kMapTile));
    const int* of_rows = (kTransposed ? of_keys : of_queries) + at.row;
    const int* of_columns = (kTransposed ? of_queries : of_keys) + at.column + Fragment::column(0);
    const int own[2] = {__ldg(of_rows + Fragment::row(0)), __ldg(of_rows + Fragment::row(1))};
    in_runs<Fragment::kPerRow / 2, kTransposed ? 4 : 8>([&](int pair) {
      const int c = 2 * pair;
      const int2 ids = __ldg(reinterpret_cast<const int2*>(of_columns + 4 * c));
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        if (ids.x != own[r]) visible.rows[r] &= ~(1u << c);
        if (ids.y != own[r]) visible.rows[r] &= ~(2u << c);
      }
    });
  }
  const Band band = kTransposed ? at.sequence.band.transposed() : at.sequence.band;
  const auto before = [&](int limit) -> uint32_t {
    const int ahead = clamped(limit - at.column - Fragment::column(0), 0, 4 * Fragment::kPerRow);
    return (uint64_t{1} << (ahead / 8 * 2 + lesser(ahead % 8, 2))) - 1;
  };
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const Span seen = band.seen_by_any(at.row + Fragment::row(r), 1);
    visible.rows[r] &= before(seen.end) & ~before(seen.begin);
  }
  return visible;
}

}  // namespace jax_fused
