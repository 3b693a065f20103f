// The forward pass: what a block holds, and how it finds its work. It takes a tile of queries past
// the key tiles that it sees, last first.
#pragma once

#include "kernels/attention/hopper/head_rows.cuh"
#include "kernels/attention/hopper/persistent.cuh"
#include "kernels/attention/query_tile.cuh"

namespace jax_fused {

struct ForwardJob : ForwardWork {
  HeadRows query;
  HeadRows key;
  HeadRows value;
  int* counter;
};

template <typename T, int kHeadSize, Extras kExtras>
using HopperQueryTiles =
    QueryTiles<T, kConsumerGroups * sm90::kWarpgroupRows, kHeadSize <= 128 ? 128 : 64, kExtras>;

template <typename T, int kHeadSize, Extras kExtras>
struct ForwardBlock : HopperQueryTiles<T, kHeadSize, kExtras> {
  using Tiles = HopperQueryTiles<T, kHeadSize, kExtras>;
  using Tiles::describe;
  using Tiles::kGeneral;
  using Tiles::kKeys;
  using Tiles::kQueries;
  using Tiles::sight_at;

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
  };

  static JF_DEVICE void clear_tiles(const Job& job, Shared& shared, int thread, int threads) {
    job.query.clear(shared.query, thread, threads);
    job.key.clear(shared.key, thread, threads);
    job.value.clear(shared.value, thread, threads);
  }

  static JF_DEVICE void set_up(const Job& job, Shared& shared) {
    sm90::prefetch_map(job.query.map);
    sm90::prefetch_map(job.key.map);
    sm90::prefetch_map(job.value.map);
    shared.queries.init(kConsumerWarps);
    shared.keys.init(kConsumerWarps);
    shared.values.init(kConsumerWarps);
  }

  static JF_DEVICE void use_spare_warp(const Job&, Shared&, int) {}

  // For a whole warp.
  static JF_DEVICE void write_if_empty(const Job& job, Ticket ticket) {
    const QueryTile tile = describe(job, ticket);
    if (tile.steps.count > 0) return;
    Tiles::output_of(job, tile, 0).clear(kQueries);
#pragma unroll 1
    for (int row = lane_index(); row < kQueries; row += kWarpSize)
      Tiles::write_lse(job, tile, row, {Tiles::sink_of(tile, row), 0});
  }

  template <bool kBanded>
  class Producer {
   public:
    JF_DEVICE Producer(const Job& job, Shared& shared) : job_(job), shared_(shared) {}

    // Values follow their keys by one step, in the order in which the consumers need them.
    JF_DEVICE void run() {
      Opening opening;
      TurnTaker turns(job_.counter);
      for (int turn; (turn = turns.take()) < job_.schedule.tiles();) {
        const QueryTile& tile =
            keep(Tiles::template describe<kBanded>(job_, job_.schedule.at(turn)));
        opening.pass();
        int left = tile.steps.count;
        if (left == 0) {
          turns.ask();
          continue;
        }
        if (kQueryStages > 1) load_queries(tile);
        if (kQueryStages == 1) job_.query.template prefetch<Queries>(queries_of(tile));
        tile.steps.template for_each<kBanded>(sight_at(job_, tile), [&](int step, int sight) {
          const bool is_first = left == tile.steps.count;
          if (--left == 0) turns.ask();
          load_keys(tile, tile.last_key - step * kKeys, sight);
          if (kQueryStages == 1 && is_first) load_queries(tile);
        });
      }
      opening.pass();
      load_owed_values();
      keep(QueryTile{});  // a tile of no steps tells the consumers to end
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
    uint32_t published_ = 0;
    RowsPlace owed_ = {};
  };
};

}  // namespace jax_fused
