// The forward pass: what a block holds, and how it finds its work. It takes a tile of queries past
// the key tiles that it sees, last first.
#pragma once

#include "kernels/attention/hopper/drawn_ahead.cuh"
#include "kernels/attention/hopper/head_rows.cuh"
#include "kernels/attention/hopper/persistent.cuh"
#include "kernels/attention/logit_terms.cuh"
#include "kernels/attention/store_rows.cuh"
#include "kernels/attention/visibility.cuh"

namespace jax_fused {

struct ForwardJob {
  HeadRows query;
  HeadRows key;
  HeadRows value;
  AttentionParams params;
  Schedule schedule;  // a unit is a query head of a batch entry
  Divisor heads;
  Divisor group;
  int query_tiles;
  bool is_even;
};

// A tile of queries, as the producer describes it to the consumers.
struct QueryTile {
  Sequence sequence;
  int head;
  int key_head;
  int row;
  int last_key;  // the first key of the last key tile in the band
  Steps steps;   // none after the block's last tile
  float scale_over_cap;
  float unit;  // what makes base-2 logits of the scores, once they are capped
  float slope;
  DrawSource draws;
  float sink;  // in base 2
};

// `kGeneral` adds the branches, and the registers, for a cap, ALiBi, a bias and dropout.
template <typename T, int kHeadSize, bool kGeneral>
struct ForwardBlock {
  static constexpr int kQueries = kConsumerGroups * sm90::kWarpgroupRows;
  static constexpr int kKeys = kHeadSize <= 128 ? 128 : 64;
  // As many as fit in shared memory.
  static constexpr int kQueryStages = kHeadSize <= 128 ? 2 : 1;
  static constexpr int kStages = kHeadSize == 64 ? 4 : 2;
  // A tile's description is written before its queries' stage is free, and outlives them by two.
  static constexpr int kDescriptions = 8;
  static constexpr int kProducerRegisters = kGeneral ? 56 : 40;

  using Job = ForwardJob;
  using Queries = sm90::SharedTile<T, kQueries, kHeadSize>;
  using Keys = sm90::SharedTile<T, kKeys, kHeadSize>;

  struct Shared {
    Queries query[kQueryStages];
    Keys key[kStages];
    Keys value[kStages];
    QueryTile tiles[kDescriptions];
    int steps[kStages];  // the first key plus the Sight, with each stage of keys
    sm90::Pipeline<kQueryStages, sm90::Readers::kLanes> queries;
    sm90::Pipeline<kStages, sm90::Readers::kLanes> keys;
    sm90::Pipeline<kStages> values;
    DrawnAhead<kKeys> dropout;
  };

  static JF_DEVICE void clear_tiles(const Job& job, Shared& shared) {
    job.query.clear(shared.query);
    job.key.clear(shared.key);
    job.value.clear(shared.value);
  }

  static JF_DEVICE void set_up(const Job& job, Shared& shared) {
    sm90::prefetch_map(job.query.map);
    sm90::prefetch_map(job.key.map);
    sm90::prefetch_map(job.value.map);
    shared.queries.init(kConsumerWarps);
    shared.keys.init(kConsumerWarps);
    shared.values.init(kConsumerWarps);
    if (has_dropout(job)) shared.dropout.init();
  }

  static JF_DEVICE bool has_dropout(const Job& job) {
    return kGeneral && job.params.inputs.dropout.seed.data != nullptr;
  }

  static JF_DEVICE void use_spare_warp(const Job& job, Shared& shared, int warp) {
    if (has_dropout(job)) shared.dropout.serve(job.params.inputs.dropout.threshold, warp);
  }

  // The index of a row of the output, and of the log-sum-exp.
  static JF_DEVICE int row_index(const Job& job, const QueryTile& tile, int row) {
    const AttentionShape& shape = job.params.inputs.shape;
    const int query = tile.sequence.queries.start + tile.row + row;
    return (tile.sequence.batch * shape.queries + query) * shape.heads + tile.head;
  }

  static JF_DEVICE RowsTarget<T> output_of(const Job& job, const QueryTile& tile, int row) {
    const AttentionShape& shape = job.params.inputs.shape;
    return {
        static_cast<T*>(job.params.output) + int64_t{row_index(job, tile, row)} * shape.value_size,
        int64_t{shape.heads} * shape.value_size, tile.sequence.queries.size - tile.row - row,
        shape.value_size};
  }

  static JF_DEVICE float sink_of(const QueryTile& tile, int row) {
    return tile.row + row < tile.sequence.band.rows ? tile.sink : -kInfinity<float>;
  }

  static JF_DEVICE void write_lse(const Job& job, const QueryTile& tile, int row, SplitLse lse) {
    if (tile.row + row >= tile.sequence.queries.size) return;
    const int index = row_index(job, tile, row);
    if (job.params.lse != nullptr) job.params.lse[index] = (lse.top + lse.rest) * (1 / kLog2E);
    if (job.params.split_lse != nullptr) job.params.split_lse[index] = lse;
  }

  static JF_DEVICE auto sight_at(const Job& job, const QueryTile& tile) {
    return [&](int step) {
      return sight_of(job.params.inputs, tile.sequence.batch, tile.head, tile.row,
                      tile.last_key - step * kKeys);
    };
  }

  // For a whole warp, like the next.
  static JF_DEVICE QueryTile describe(const Job& job, Ticket ticket) {
    const AttentionInputs& inputs = job.params.inputs;
    QueryTile tile;
    int batch = ticket.unit, index = job.query_tiles - 1 - ticket.rank;
    tile.head = job.heads.take_remainder(batch);
    tile.key_head = job.group.quotient(tile.head);
    const float scale = entry_of<float>(inputs.scale, batch);
    tile.unit = (kGeneral && inputs.soft_cap != 0 ? inputs.soft_cap : scale) * kLog2E;
    tile.scale_over_cap = kGeneral ? scale * reciprocal(inputs.soft_cap) : 0;
    tile.slope = kGeneral ? slope_of(inputs, batch, tile.head) : 0;
    tile.sink = inputs.sinks.data ? entry_of<float>(inputs.sinks, batch, tile.head) * kLog2E
                                  : -kInfinity<float>;
    tile.sequence = locate(inputs, inputs.queries, kQueries, batch, index);
    tile.draws =
        has_dropout(job) ? DrawSource::of(inputs.dropout, tile.sequence, tile.head) : DrawSource{};
    tile.row = index * kQueries;
    const Span key_tiles = tile.sequence.band.seen_by_any(tile.row, kQueries).tiles(kKeys);
    tile.last_key = (key_tiles.end - 1) * kKeys;
    tile.steps = Steps::survey(inputs, key_tiles.end - key_tiles.begin, sight_at(job, tile));
    return tile;
  }

  static JF_DEVICE void write_if_empty(const Job& job, Ticket ticket) {
    const QueryTile tile = describe(job, ticket);
    if (tile.steps.count > 0) return;
    output_of(job, tile, 0).clear(kQueries);
#pragma unroll 1
    for (int row = sm90::lane_index(); row < kQueries; row += kWarpSize)
      write_lse(job, tile, row, {sink_of(tile, row), 0});
  }

  class Producer {
   public:
    JF_DEVICE Producer(const Job& job, Shared& shared) : job_(job), shared_(shared) {}

    // Values follow their keys by one step, in the order in which the consumers need them.
    JF_DEVICE void run() {
      TurnTaker turns(job_.params.counter);
      for (int turn; (turn = turns.take()) < job_.schedule.tiles();) {
        const QueryTile& tile = keep(describe(job_, job_.schedule.at(turn)));
        int left = tile.steps.count;
        if (left == 0) {
          turns.ask();
          continue;
        }
        if (kQueryStages > 1) load_queries(tile);
        if (kQueryStages == 1) job_.query.template prefetch<Queries>(queries_of(tile));
        tile.steps.for_each(sight_at(job_, tile), [&](int step, int sight) {
          const bool is_first = left == tile.steps.count;
          if (--left == 0) turns.ask();
          load_keys(tile, tile.last_key - step * kKeys, sight);
          if (kQueryStages == 1 && is_first) load_queries(tile);
        });
      }
      load_owed_values();
      if (has_dropout(job_)) shared_.dropout.request(dropout_at_, {}, -1, 0);
      keep(QueryTile{});
      shared_.queries.wait_empty(query_at_);
      if (sm90::elect_one()) shared_.queries.expect(query_at_, 0);
    }

   private:
    // The next slot is free already, and this warp has few registers.
    JF_DEVICE const QueryTile& keep(const QueryTile& tile) {
      QueryTile& slot = shared_.tiles[published_ % kDescriptions];
      __syncwarp();
      if (sm90::elect_one()) slot = tile;
      __syncwarp();
      return slot;
    }

    static JF_DEVICE RowsPlace queries_of(const QueryTile& tile) {
      const Sequence& sequence = tile.sequence;
      return {sequence.batch, tile.head, tile.row, sequence.queries.start, sequence.band.rows};
    }

    JF_DEVICE void load_queries(const QueryTile& tile) {
      job_.query.feed(shared_.queries, query_at_, shared_.query, queries_of(tile));
      ++published_;
    }

    JF_DEVICE void load_keys(const QueryTile& tile, int key, int sight) {
      const Sequence& sequence = tile.sequence;
      const RowsPlace place = {sequence.batch, tile.key_head, key, sequence.keys.start,
                               sequence.band.columns};
      if (kGeneral)
        prefetch_bias(job_.params.inputs, sequence.batch, tile.head,
                      {tile.row, tile.row + kQueries}, {key, key + kKeys});
      if (has_dropout(job_)) shared_.dropout.request(dropout_at_, tile.draws, tile.row, key);
      job_.key.feed(shared_.keys, key_at_, shared_.key, place,
                    [&](int stage) { shared_.steps[stage] = key + sight; });
      load_owed_values();
      owed_ = place;
    }

    JF_DEVICE void load_owed_values() {
      if (owed_.length > 0) job_.value.feed(shared_.values, value_at_, shared_.value, owed_);
    }

    const Job& job_;
    Shared& shared_;
    sm90::Cursor<kQueryStages> query_at_;
    sm90::Cursor<kStages> key_at_;
    sm90::Cursor<kStages> value_at_;
    typename DrawnAhead<kKeys>::Place dropout_at_;
    uint32_t published_ = 0;
    RowsPlace owed_ = {};
  };
};

}  // namespace jax_fused
