// Into how many parts each sequence's keys are cut. tests/ffi/host/serving_plan.cc checks this.
#pragma once

#include "kernels/attention/core/band.h"

namespace jax_fused::serving {

// A shorter part would cost more to start and to merge than it saves.
inline constexpr int kLeastPartKeys = 256;

// With `reproducible`, a part has about so many keys, as long as a sequence's parts times its
// queries stay within the second number.
inline constexpr int kFixedPartKeys = 1024;
inline constexpr int kMostFixedPartials = 16;

// The finish fills so many rows of padding at a time.
inline constexpr int kBlankRows = 32;

// A main kernel's step, and what it has to work with.
struct Tiling {
  int rows;
  int keys;
  int blocks;        // that run at a time
  int partial_rows;  // that the workspace holds
};

// Where a sequence starts in three lists, to which all sequences add in their order.
struct alignas(16) SequencePlan {
  int first_item;
  int first_partial;   // among the rows of partial results
  int first_leftover;  // among the rows to merge, and the runs of blank rows, that the finish
                       // writes
  int parts;           // 0 if no query sees a key
};

// The work that one sequence brings.
struct Demand {
  int queries;
  int tiles;    // of rows, for all key heads
  int steps;    // of its last tile, which sees about as many keys as any
  int stretch;  // Fuller tiles have more partial results, so their parts are so many times longer.
  bool is_partial;  // even in one part

  // The keys before `first_key` are left out.
  static JF_HOST_DEVICE Demand of(const Band& band, int group, int key_heads, const Tiling& tiling,
                                  int first_key = 0, bool is_partial = false) {
    if (band.seen_by_any(0, band.rows).is_empty()) return {band.rows, 0, 0, 1, false};
    const int rows = band.rows * group, row_tiles = ceil_div(rows, tiling.rows);
    const int stretch = rows <= 16 ? 1 : lesser(rows, tiling.rows) <= 64 ? 2 : 4;
    const int first = (row_tiles - 1) * tiling.rows / group;
    const Span steps =
        band.seen_by_any(first, band.rows - first).from(first_key).tiles(tiling.keys);
    return {band.rows, row_tiles * key_heads, greater(steps.end - steps.begin, 1), stretch,
            is_partial};
  }

  JF_HOST_DEVICE int parts(int part_steps) const { return ceil_div(steps, part_steps * stretch); }

  JF_HOST_DEVICE bool is_merged(int parts) const { return parts > 1 || is_partial; }

  // These depend on nothing but the sequence itself, so neither do its results' bits.
  JF_HOST_DEVICE int fixed_parts(const Tiling& tiling) const {
    const int most = greater(kMostFixedPartials / greater(queries, 1), 1);
    return lesser(ceil_div(steps, kFixedPartKeys / tiling.keys), most);
  }
};

// The plan tries several lengths of a part, from no split at all to a dozen parts for each block.
inline constexpr int kCandidates = 8;
inline constexpr int kWholeSequence = 1 << 28;

JF_HOST_DEVICE int candidate_steps(int candidate, float total_steps, const Tiling& tiling) {
  if (candidate == 0) return kWholeSequence;
  const int rounds = candidate <= 4 ? candidate : candidate < 7 ? 2 * candidate - 4 : 12;
  const float share = lesser<float>(total_steps / (rounds * tiling.blocks), kWholeSequence - 64);
  return greater(static_cast<int>(share) + 1, ceil_div(kLeastPartKeys, tiling.keys));
}

// Estimates a candidate's time, in steps.
struct Estimate {
  float items;
  float work;
  float longest;
  float partial_rows;

  JF_HOST_DEVICE void add(const Demand& demand, int parts, int heads, const Tiling& tiling) {
    if (parts == 0) return;
    const float own_items = static_cast<float>(demand.tiles) * parts;
    const float rows =
        demand.is_merged(parts) ? static_cast<float>(demand.queries) * heads * parts : 0;
    // An item takes about a step to start. A partial row is written and read in float32, which
    // moves as many bytes as two keys with their values do.
    const float each =
        static_cast<float>(demand.steps) / parts + 1 + 2 * rows / (own_items * tiling.keys);
    items += own_items;
    work += own_items * each;
    longest = greater(longest, each);
    partial_rows += rows;
  }

  // Items of one length run in rounds, and a longer one may be the last to start.
  JF_HOST_DEVICE float time(const Tiling& tiling) const {
    if (partial_rows > tiling.partial_rows) return 1e38f;
    const float mean = work / greater(items, 1.f);
    const int rounds = static_cast<int>((items + tiling.blocks - 1) / tiling.blocks);
    return rounds * mean + longest - mean;
  }

  // Where the items of `later` start only once all of these have.
  JF_HOST_DEVICE float time_with(const Estimate& later, const Tiling& tiling) const {
    if (partial_rows + later.partial_rows > tiling.partial_rows) return 1e38f;
    return greater(time(tiling), work / tiling.blocks + later.time(tiling));
  }
};

}  // namespace jax_fused::serving
