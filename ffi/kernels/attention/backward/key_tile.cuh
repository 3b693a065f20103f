// A backward pass as tiles of keys: their order, the queries that see each, and where dK and dV go.
#pragma once

#include "kernels/attention/backward/workspace.cuh"
#include "kernels/attention/core/store_rows.cuh"
#include "kernels/attention/policy/policy.cuh"
#include "kernels/attention/work/tile_scheduler.h"

namespace jax_fused {

template <typename Traits>
struct BackwardWork {
  AttentionBackwardParams params;
  BackwardWorkspace<Traits> workspace;
  TileScheduler scheduler;  // a unit is a chunk of a key head of a batch entry
  DqPlan dq_plan;
  Divisor batch;
  Divisor chunks;
  Divisor key_heads;
  Divisor query_chunks;
  Divisor heads_per_chunk;
  int first_column;  // of this launch's part of wide gradients
  bool is_even;
  bool is_banded;

  // `blocks` run at a time. Returns whether the workspace is large enough.
  template <typename T>
  bool plan(const AttentionBackwardParams& given, int blocks) {
    const AttentionInputs& in = given.inputs;
    const AttentionShape& shape = in.shape;
    const BackwardLayout layout = BackwardLayout::of<Traits>(shape, in.sequences);
    params = given;
    workspace = BackwardWorkspace<Traits>::in(given.workspace, layout, shape);
    is_even = in.is_even() && given.query_chunks == 1;
    is_banded = in.is_banded();
    first_column = 0;
    batch = Divisor(shape.batch);
    chunks = Divisor(given.head_chunks * given.query_chunks);
    key_heads = Divisor(shape.key_heads);
    query_chunks = Divisor(given.query_chunks);
    heads_per_chunk = Divisor(shape.heads / shape.key_heads / given.head_chunks);
    const int64_t row_bytes =
        sizeof(T) * (shape.head_size + shape.value_size) + sizeof(float) * Traits::kHeadSize;
    // Ordered additions let a unit's tiles run only a step or two apart, so short ones need many
    // units side by side to keep all blocks busy.
    const int64_t steps =
        ceil_div(layout.query_tiles, given.query_chunks) * heads_per_chunk.value();
    const int least_units = given.reproducible ? ceil_div(3 * blocks, steps) : 1;
    scheduler = make_scheduler(
        shape.batch * shape.key_heads * chunks.value(),
        count_slots(shape.keys, in.sequences, Traits::kKeys), given.query_chunks,
        row_bytes * shape.queries * heads_per_chunk.value(), in.is_even(), blocks, least_units);
    if (in.only_long)
      scheduler = TileScheduler::by_rank(scheduler.units(), scheduler.tiles() / scheduler.units());
    dq_plan = {};
    return layout.least_bytes() <= given.workspace_bytes;
  }
};

struct KeyTile {
  Sequence sequence;
  int key_head;
  int chunk;
  int index;
  int first_head;
  int last_query_tile;
  Steps steps;
  float scale;
};

// `Work` is a BackwardWork with the operands of `Policy`.
template <typename T, typename Traits, typename Policy, typename Work>
struct KeyTiles {
  static constexpr int kKeys = Traits::kKeys;
  static constexpr int kQueries = Traits::kQueries;

  // What comes with each stage of queries.
  struct alignas(16) QueryStep {
    int query_and_class;
    int head;
    int index;  // of the tile in the workspace
    int after;  // what `last_visitor` gives, if dQ is added in order
    typename Policy::Head constants;
    DqPlace dq;
  };

  // Calls visit(target) with the place of a tile's dK or dV, from (row, column) on.
  template <typename Visit>
  static JF_DEVICE void with_target(const Work& job, const KeyTile& tile, bool is_dv, int row,
                                    int column, Visit visit) {
    const AttentionBackwardParams& params = job.params;
    const AttentionShape& shape = params.inputs.shape;
    const int key = tile.index * kKeys + row;
    const int batch = tile.sequence.batch, token = tile.sequence.keys.start + key;
    const auto visit_at = [&](auto* array, int64_t first_row, int token_rows, int size) {
      visit(RowsTarget<std::remove_pointer_t<decltype(array)>>{
          array + first_row * size + column, int64_t{token_rows} * size,
          tile.sequence.keys.size - key, size - column});
    };
    if (params.chunks != nullptr) {
      const int slots = 2 * job.chunks.template value<int>() * shape.key_heads;
      const int slot = (2 * tile.chunk + is_dv) * shape.key_heads + tile.key_head;
      visit_at(params.chunks, int64_t{batch * shape.keys + token} * slots + slot, slots,
               shape.larger_size());
    } else {
      const RowLayout& layout = params.of_d_key;
      visit_at(static_cast<T*>(is_dv ? params.d_value : params.d_key),
               layout.row_in_slot(layout.token(batch, token), tile.key_head), layout.token_rows,
               is_dv ? shape.value_size : shape.head_size);
    }
  }

  // Turns a step into its query, and returns its head.
  static JF_DEVICE int take_head(const Work& job, const KeyTile& tile, int& step) {
    const int head = tile.first_head + job.heads_per_chunk.take_remainder(step);
    step = (tile.last_query_tile - step * job.params.query_chunks) * kQueries;
    return head;
  }

  static JF_DEVICE auto class_at(const Work& job, const KeyTile& tile) {
    return [&](int step) {
      const int head = take_head(job, tile, step);
      return Policy(job).mask.classify(tile.sequence, head, step, tile.index * kKeys);
    };
  }

  // For a whole warp: the part of a span of queries that may see the tile, in any of its heads.
  static JF_DEVICE Span narrowed(const Work& job, const KeyTile& tile, Span queries) {
    Span hull = {queries.end, queries.begin};
#pragma unroll 1
    for (int member = 0; member < job.heads_per_chunk.template value<int>(); ++member) {
      const Span own = Policy(job).mask.template narrowed<true>(
          tile.sequence, tile.first_head + member, tile.index * kKeys, queries);
      if (!own.is_empty()) hull = {lesser(hull.begin, own.begin), greater(hull.end, own.end)};
    }
    return hull.is_empty() ? Span{} : hull;
  }

  template <bool kBanded = false>
  static JF_DEVICE bool has_turn(const Work& job, int turn) {
    const AttentionInputs& inputs = job.params.inputs;
    const int of_long =
        kBanded ? 0 : job.scheduler.units() * long_slots(inputs, inputs.keys, kKeys);
    return turn < (kBanded || !inputs.only_long ? job.scheduler.tiles()
                                                : lesser(of_long, job.scheduler.tiles()));
  }

  // For a whole warp, like the next.
  template <bool kBanded = false>
  static JF_DEVICE KeyTile describe(const Work& job, WorkTile work_tile) {
    const AttentionInputs& inputs = job.params.inputs;
    const int heads = job.heads_per_chunk.template value<int>();
    KeyTile tile;
    int batch = work_tile.unit;
    tile.chunk = job.chunks.take_remainder(batch);
    if constexpr (Policy::Logits::kStreamsBias) {
      // The examples that share a head's bias run together, and find it in the L2 cache.
      tile.key_head = batch;
      batch = job.batch.take_remainder(tile.key_head);
    } else {
      tile.key_head = job.key_heads.take_remainder(batch);
    }
    tile.index = work_tile.rank;
    tile.scale = entry_of<float>(inputs.scale, batch);
    tile.sequence =
        locate<kBanded, Policy::kReadsPositions>(inputs, inputs.keys, kKeys, batch, tile.index);
    int head_chunk = tile.chunk;
    const int query_chunk = job.query_chunks.take_remainder(head_chunk);
    tile.first_head = (tile.key_head * job.params.head_chunks + head_chunk) * heads;
    Span seen = tile.sequence.band.transposed().seen_by_any(tile.index * kKeys, kKeys);
    if constexpr (Policy::Mask::kHasRule) {
      // `last_visitor` must agree with the steps that are taken, and it asks about each tile.
      if (!job.params.reproducible) seen = narrowed(job, tile, seen);
    }
    const Interleaved own = interleaved(seen.tiles(kQueries), job.query_chunks, query_chunk);
    tile.last_query_tile = own.last;
    tile.steps = Steps::find(!kBanded && Policy(job).mask.skips_tiles(), own.count * heads,
                             class_at(job, tile));
    return tile;
  }

  // One more than the last key tile before this one that the queries see, or 0.
  static JF_DEVICE int last_visitor(const Work& job, const KeyTile& tile, int head, int query) {
    const Sequence& sequence = tile.sequence;
    const int first = sequence.band.seen_by_any(query, kQueries).begin / kKeys;
#pragma unroll 1
    for (int end = tile.index; end > first; end -= kWarpSize) {
      const int own = end - 1 - lane_index();
      const uint32_t seen = __ballot_sync(
          ~0u, own >= first && Policy(job).mask.classify(sequence, head, query, own * kKeys));
      if (seen != 0) return end + 1 - __ffs(seen);
    }
    return 0;
  }

  // For a whole warp.
  static JF_DEVICE QueryStep describe_step(const Work& job, const KeyTile& tile, int head,
                                           int query, int tile_class) {
    const AttentionInputs& inputs = job.params.inputs;
    const Sequence& sequence = tile.sequence;
    return {query + tile_class,
            head,
            job.workspace.index(inputs.shape, sequence, head, query / kQueries),
            job.params.reproducible ? last_visitor(job, tile, head, query) : 0,
            Policy(job).template describe<Pass::kBackward>(sequence, head, tile.scale),
            job.workspace.place(inputs.shape, sequence, head, query)};
  }

  // What the policy is told about the fragment from `key` and `first` on. `first` counts within the
  // step's queries, like the rows of `stats`.
  static JF_DEVICE GradientTile gradient_tile(const Work& job, const KeyTile& tile,
                                              const QueryStep& step,
                                              const RowStats<kQueries>& stats, int query_and_class,
                                              int key, int first, bool is_edge,
                                              bool adds_gradients) {
    return {job.params,
            {tile.sequence, step.head, key, (query_and_class & ~kClassBits) + first},
            query_and_class,
            is_edge,
            adds_gradients,
            stats.has_huge_logits(),
            stats.lse + first,
            stats.delta + first,
            job.workspace.row_maxes + int64_t{step.index} * kQueries + first};
  }
};

}  // namespace jax_fused
