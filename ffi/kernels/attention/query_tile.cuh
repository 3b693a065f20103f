// A forward pass as tiles of queries: their order, what each sees, and where its results go.
#pragma once

#include "kernels/attention/dropout.cuh"
#include "kernels/attention/online_softmax.cuh"
#include "kernels/attention/schedule.h"
#include "kernels/attention/store_rows.cuh"
#include "kernels/attention/visibility.cuh"

namespace jax_fused {

struct ForwardWork {
  AttentionParams params;
  Schedule schedule;  // a unit is a query head of a batch entry
  Divisor heads;
  Divisor group;
  int query_tiles;
  bool is_even;
  bool is_banded;
};

struct QueryTile {
  Sequence sequence;
  int head;
  int key_head;
  int row;
  int last_key;  // the first key of the last key tile in the band
  Steps steps;
  float scale_over_cap;
  float unit;  // what makes base-2 logits of the scores, once they are capped
  MildCap mild_cap;
  float slope;
  DrawSource draws;
  float sink;  // in base 2
};

template <typename T, int kTileQueries, int kTileKeys, Extras kExtras>
struct QueryTiles {
  static constexpr int kQueries = kTileQueries;
  static constexpr int kKeys = kTileKeys;
  static constexpr bool kGeneral = kExtras == Extras::kAny;

  // `blocks` run at a time.
  static void plan(ForwardWork& job, const AttentionParams& params, int blocks) {
    const AttentionShape& shape = params.inputs.shape;
    job.params = params;
    job.is_even = params.inputs.is_even();
    job.is_banded = params.inputs.is_banded();
    job.heads = Divisor(shape.heads);
    job.group = Divisor(shape.heads / shape.key_heads);
    job.query_tiles = count_slots(shape.queries, params.inputs.sequences, kQueries);
    const int64_t key_head_bytes = sizeof(T) * shape.keys * (shape.head_size + shape.value_size);
    job.schedule = plan_schedule(shape.batch * shape.heads, job.query_tiles, job.group.value(),
                                 key_head_bytes, job.is_even, blocks);
  }

  static JF_DEVICE bool has_dropout(const ForwardWork& job) {
    return kExtras == Extras::kDropout || (kGeneral && job.params.inputs.has_dropout());
  }

  static JF_DEVICE bool has_cap(const ForwardWork& job) {
    return kExtras == Extras::kCap || (kGeneral && job.params.inputs.soft_cap != 0);
  }

  // The index of a row of the output, and of the log-sum-exp.
  static JF_DEVICE int row_index(const ForwardWork& job, const QueryTile& tile, int row) {
    const AttentionShape& shape = job.params.inputs.shape;
    const int query = tile.sequence.queries.start + tile.row + row;
    return (tile.sequence.batch * shape.queries + query) * shape.heads + tile.head;
  }

  static JF_DEVICE RowsTarget<T> output_of(const ForwardWork& job, const QueryTile& tile, int row) {
    const AttentionShape& shape = job.params.inputs.shape;
    return {
        static_cast<T*>(job.params.output) + int64_t{row_index(job, tile, row)} * shape.value_size,
        int64_t{shape.heads} * shape.value_size, tile.sequence.queries.size - tile.row - row,
        shape.value_size};
  }

  static JF_DEVICE float sink_of(const QueryTile& tile, int row) {
    return tile.row + row < tile.sequence.band.rows ? tile.sink : -kInfinity<float>;
  }

  static JF_DEVICE void write_lse(const ForwardWork& job, const QueryTile& tile, int row,
                                  SplitLse lse) {
    if (tile.row + row >= tile.sequence.queries.size) return;
    const int index = row_index(job, tile, row);
    if (job.params.lse != nullptr) job.params.lse[index] = (lse.top + lse.rest) * (1 / kLog2E);
    if (job.params.split_lse != nullptr) job.params.split_lse[index] = lse;
  }

  // The results of the rows from `first` on.
  template <typename Fragment>
  static JF_DEVICE void write(const ForwardWork& job, const QueryTile& tile, int first,
                              const OnlineSoftmax& softmax, const Fragment& output) {
    float factors[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = first + Fragment::row(r);
      SplitLse lse;
      factors[r] = softmax.finish(r, sink_of(tile, row), lse);
      if (has_dropout(job)) factors[r] *= job.params.inputs.dropout.boost;
      if (threadIdx.x % 4 == 0) write_lse(job, tile, row, lse);
    }
    store_rows(output, factors, output_of(job, tile, first));
  }

  static JF_DEVICE auto sight_at(const ForwardWork& job, const QueryTile& tile) {
    return [&](int step) {
      return sight_of(job.params.inputs, tile.sequence.batch, tile.head, tile.row,
                      tile.last_key - step * kKeys);
    };
  }

  // For a whole warp.
  template <bool kBanded = false>
  static JF_DEVICE QueryTile describe(const ForwardWork& job, Ticket ticket) {
    const AttentionInputs& inputs = job.params.inputs;
    QueryTile tile;
    int batch = ticket.unit, index = job.query_tiles - 1 - ticket.rank;
    tile.head = job.heads.take_remainder(batch);
    tile.key_head = job.group.quotient(tile.head);
    const float scale = entry_of<float>(inputs.scale, batch);
    tile.unit = (has_cap(job) ? inputs.soft_cap : scale) * kLog2E;
    tile.scale_over_cap = has_cap(job) ? scale * reciprocal(inputs.soft_cap) : 0;
    if (kExtras == Extras::kCap) tile.mild_cap = {tile.scale_over_cap, tile.unit};
    tile.slope = kGeneral ? slope_of(inputs, batch, tile.head) : 0;
    tile.sink = jax_fused::sink_of(inputs, batch, tile.head);
    tile.sequence = locate<kBanded>(inputs, inputs.queries, kQueries, batch, index);
    tile.draws =
        has_dropout(job) ? DrawSource::of(inputs.dropout, tile.sequence, tile.head) : DrawSource{};
    tile.row = index * kQueries;
    const Span key_tiles = tile.sequence.band.seen_by_any(tile.row, kQueries).tiles(kKeys);
    tile.last_key = (key_tiles.end - 1) * kKeys;
    tile.steps =
        Steps::survey<kBanded>(inputs, key_tiles.end - key_tiles.begin, sight_at(job, tile));
    return tile;
  }
};

}  // namespace jax_fused
