// A forward pass as tiles of queries: their order, what each sees, and where its results go.
#pragma once

#include "kernels/attention/core/epilogue.cuh"
#include "kernels/attention/policy/policy.cuh"
#include "kernels/attention/work/tile_scheduler.h"

namespace jax_fused {

struct ForwardWork {
  AttentionParams params;
  TileScheduler scheduler;  // a unit is a query head of a split of a batch entry
  Divisor heads;
  Divisor group;
  Divisor splits;
  Divisor planes;  // the splits of all batch entries
  int query_tiles;
  int first_column;  // of this launch's part of a wide output
  bool is_even;
  bool is_banded;
  bool needs_counter;  // for a persistent kernel's tiles

  // `blocks` run at a time.
  template <typename T, typename Traits>
  void plan(const AttentionParams& given, int blocks) {
    const AttentionShape& shape = given.inputs.shape;
    params = given;
    is_even = given.inputs.is_even() && given.splits <= ceil_div(shape.keys, Traits::kKeys);
    is_banded = given.inputs.is_banded() && given.splits == 1;
    splits = Divisor(given.splits);
    planes = Divisor(shape.batch * given.splits);
    first_column = 0;
    heads = Divisor(shape.heads);
    group = Divisor(shape.heads / shape.key_heads);
    query_tiles = count_slots(shape.queries, given.inputs.sequences, Traits::kQueries);
    const int64_t key_head_bytes = sizeof(T) * shape.keys * (shape.head_size + shape.value_size);
    scheduler = make_scheduler(planes.value() * shape.heads, query_tiles, group.value(),
                               key_head_bytes / given.splits, is_even, blocks);
    // Another stream may hold some multiprocessors, and their blocks then start late. So even tiles
    // come from a counter too, unless the pass is so short that zeroing one would show.
    constexpr int kFewSteps = 16;
    const int64_t steps = int64_t{scheduler.tiles()} * ceil_div(shape.keys, Traits::kKeys);
    needs_counter =
        scheduler.tiles() > blocks && (!is_even || steps / given.splits > kFewSteps * blocks);
  }
};

// In base 2, and -inf without sinks.
JF_DEVICE float sink_of(const AttentionInputs& inputs, int batch, int head) {
  return inputs.sinks.data ? entry_of<float>(inputs.sinks, batch, head) * kLog2E
                           : -kInfinity<float>;
}

// `Job` is a ForwardWork with the operands of `Policy`. A kernel that speculates wants a
// first step in which every row sees many keys, and asks for that with `kStartsWhole`.
template <typename T, typename Traits, typename Policy, typename Job, bool kStartsWhole = false,
          Remainder kRemainder = Remainder::kIfGiven>
struct QueryTiles {
  static constexpr int kQueries = Traits::kQueries;
  static constexpr int kKeys = Traits::kKeys;

  struct QueryTile {
    typename Policy::Head constants;
    Sequence sequence;
    int plane;  // the batch entry of the results, where each split of the keys has its own
    int head;
    int key_head;
    int row;
    int last_key;    // the first key of the last key tile in the band
    int edge_steps;  // the last key tiles that wait until a whole one has been taken
    Steps steps;
    float sink;  // in base 2
  };

  // The index of a row of the output, and of the log-sum-exp.
  static JF_DEVICE int row_index(const Job& job, const QueryTile& tile, int row) {
    const AttentionShape& shape = job.params.inputs.shape;
    const int query = tile.sequence.queries.start + tile.row + row;
    return (tile.plane * shape.queries + query) * shape.heads + tile.head;
  }

  static JF_DEVICE RowsTarget<T> output_of(const Job& job, const QueryTile& tile, int row) {
    const AttentionShape& shape = job.params.inputs.shape;
    int column = 0;
    if constexpr (Traits::kIsWide) column = job.first_column;
    return {static_cast<T*>(job.params.output) +
                int64_t{row_index(job, tile, row)} * shape.value_size + column,
            int64_t{shape.heads} * shape.value_size, tile.sequence.queries.size - tile.row - row,
            shape.value_size - column};
  }

  static JF_DEVICE float sink_of(const QueryTile& tile, int row) {
    return tile.row + row < tile.sequence.band.rows ? tile.sink : -kInfinity<float>;
  }

  static JF_DEVICE void write_lse(const Job& job, const QueryTile& tile, int row, SplitLse lse) {
    if (tile.row + row < tile.sequence.queries.size)
      jax_fused::write_lse(job.params, row_index(job, tile, row), lse);
  }

  static JF_DEVICE float boost(const Job& job) {
    return Policy(job).logits.has_dropout() ? job.params.inputs.dropout.boost : 1;
  }

  // Writes the log-sum-exp of the rows from `first` on, and gives the factors of their output.
  template <typename Fragment>
  static JF_DEVICE RowFactors finish(const Job& job, const QueryTile& tile, int first,
                                     const OnlineSoftmax<T>& softmax) {
    RowFactors factors = {};
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = first + Fragment::row(r);
      const SplitLse lse =
          factors.finish<kRemainder>(job.params, softmax, r, sink_of(tile, row), boost(job));
      if (threadIdx.x % 4 == 0) write_lse(job, tile, row, lse);
    }
    return factors;
  }

  // The results of the rows from `first` on.
  template <typename Fragment>
  static JF_DEVICE void write(const Job& job, const QueryTile& tile, int first,
                              const OnlineSoftmax<T>& softmax, const Fragment& output) {
    const RowFactors factors = finish<Fragment>(job, tile, first, softmax);
    store_output<kRemainder>(job.params, output, factors, output_of(job, tile, first));
  }

  // For a whole warp: the results of a tile that sees no key.
  static JF_DEVICE void write_empty(const Job& job, const QueryTile& tile) {
    clear_output(job.params, output_of(job, tile, 0), kQueries);
#pragma unroll 1
    for (int row = lane_index(); row < kQueries; row += kWarpSize)
      write_lse(job, tile, row, {sink_of(tile, row), 0});
  }

  // A step's first key. Steps go from the last key tile to the first.
  static JF_DEVICE int key_at(const QueryTile& tile, int step) {
    if (kStartsWhole && step <= tile.edge_steps) step = step == 0 ? tile.edge_steps : step - 1;
    return tile.last_key - step * kKeys;
  }

  static JF_DEVICE auto class_at(const Job& job, const QueryTile& tile) {
    return [&](int step) {
      return Policy(job).mask.classify(tile.sequence, tile.head, tile.row, key_at(tile, step));
    };
  }

  // For a whole warp.
  template <bool kBanded = false>
  static JF_DEVICE QueryTile describe(const Job& job, WorkTile work_tile) {
    const AttentionInputs& inputs = job.params.inputs;
    QueryTile tile;
    int batch = work_tile.unit, index = job.query_tiles - 1 - work_tile.rank;
    if constexpr (Policy::Logits::kStreamsBias) {
      // The examples that share a head's bias run together, and find it in the L2 cache.
      tile.head = batch;
      batch = job.planes.take_remainder(tile.head);
    } else {
      tile.head = job.heads.take_remainder(batch);
    }
    tile.plane = batch;
    const int split = kBanded ? 0 : job.splits.take_remainder(batch);
    tile.key_head = job.group.quotient(tile.head);
    const float scale = entry_of<float>(inputs.scale, batch);
    tile.sink = split == 0 ? jax_fused::sink_of(inputs, batch, tile.head) : -kInfinity<float>;
    tile.sequence =
        locate<kBanded, Policy::kReadsPositions>(inputs, inputs.queries, kQueries, batch, index);
    const Policy policy(job);
    tile.constants = policy.template describe<Pass::kForward>(tile.sequence, tile.head, scale);
    tile.row = index * kQueries;
    Span key_tiles = tile.sequence.band.seen_by_any(tile.row, kQueries).tiles(kKeys);
    if (!kBanded && job.params.splits > 1) key_tiles = part_of(key_tiles, split, job.params.splits);
    tile.last_key = (key_tiles.end - 1) * kKeys;
    tile.edge_steps = 0;
    if constexpr (kStartsWhole) {
      const int whole_end = tile.sequence.band.seen_by_any(tile.row, 1).end / kKeys;
      if (whole_end > key_tiles.begin) tile.edge_steps = greater(key_tiles.end - whole_end, 0);
    }
    tile.steps = Steps::find(!kBanded && policy.mask.skips_tiles(), key_tiles.end - key_tiles.begin,
                             class_at(job, tile));
    return tile;
  }
};

}  // namespace jax_fused
