// What the persistent passes over tiles of queries share: forward, wide, quantized and tangent.
#pragma once

#include "kernels/attention/hopper/persistent.cuh"
#include "kernels/attention/keys/tma_rows.cuh"
#include "kernels/attention/rows/head_rows.cuh"

namespace jax_fused::hopper {

// `Writer` has the results of a tile that sees no key.
template <typename Rows, int kValueStages = Rows::Traits::kStages, typename Writer = Rows>
struct QueryPass {
  using Tiles = Rows;
  using Job = typename Rows::Job;
  using QueryTile = typename Rows::QueryTile;

  static constexpr int kGroups = kGroupsOf<typename Rows::Traits>;
  // A tile's description is written before its queries' stage is free, and is still read during
  // the next two tiles.
  static constexpr int kDescriptions = 8;

  template <typename Data>
  struct SharedWith : Data {
    QueryTile tiles[kDescriptions];
    int steps[Rows::Traits::kStages];  // with each stage of keys, its first key plus its TileClass
    sm90::Pipeline<Rows::Traits::kQueryStages, sm90::Readers::kLanes> queries;
    sm90::Pipeline<Rows::Traits::kStages, sm90::Readers::kLanes> keys;
    sm90::Pipeline<kValueStages> values;
    SpoiltTiles<Rows, 4 * kGroups, 4> spoilt;

    JF_DEVICE void init() {
      queries.init(4 * kGroups);
      keys.init(4 * kGroups);
      values.init(4 * kGroups);
    }
  };

  template <typename Shared>
  static JF_DEVICE void use_spare_warp(const Job&, Shared&, int) {}

  static JF_DEVICE void write_if_empty(const Job& job, int turn) {
    const QueryTile tile = Rows::describe(job, turn);
    if (tile.steps.count == 0) Writer::write_empty(job, tile);
  }

  // The producer's loop. open(tile) and load(tile, is_first, key, tile_class) start the loads of a
  // tile and of each of its steps, and flush() any that they have held back.
  template <bool kBanded, typename Shared, typename Cursor, typename Open, typename Load,
            typename Flush>
  static JF_DEVICE void produce(const Job& job, Shared& shared, Cursor& query_at, Open open,
                                Load load, Flush flush) {
    PrologueBarrier prologue;
    TileFetcher fetcher(job.counter);
    uint32_t count = 0;
    for (int turn; (turn = fetcher.take()) < job.scheduler.tiles();) {
      if (!kBanded && !Rows::has_turn(job, turn)) break;
      const QueryTile& tile =
          keep_in(shared.tiles[count % kDescriptions], Rows::template describe<kBanded>(job, turn));
      prologue.pass();
      int left = tile.steps.count;
      if (left == 0) {
        fetcher.ask();
        continue;
      }
      ++count;
      open(tile);
      tile.steps.template for_each<kBanded>(Rows::class_at(job, tile), [&](int step, int kind) {
        const bool is_first = left == tile.steps.count;
        if (--left == 0) fetcher.ask();
        const int key = Rows::key_at(tile, step);
        typename Rows::Policy(job).prefetch(tile.constants, tile.sequence, tile.head,
                                            {tile.row, tile.row + Rows::kQueries},
                                            {key, key + Rows::kKeys}, kind);
        load(tile, is_first, key, kind);
      });
    }
    prologue.pass();
    flush();
    // A tile of no steps tells the consumers to end.
    keep_in(shared.tiles[count % kDescriptions], QueryTile{});
    shared.queries.wait_empty(query_at);
    if (sm90::elect_one()) shared.queries.expect(query_at, 0);
  }
};

}  // namespace jax_fused::hopper
