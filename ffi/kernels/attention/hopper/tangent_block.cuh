// The Hopper tangent pass: its shared memory and its producer. tangent.cuh has the consumers.
#pragma once

#include "kernels/attention/keys/tma_rows.cuh"
#include "kernels/attention/hopper/persistent.cuh"
#include "kernels/attention/hopper/tangent_traits.h"
#include "kernels/attention/tangent/sums.cuh"

namespace jax_fused::hopper {

// Stages that each hold a tile and its tangent.
template <typename Tile, int kStages>
struct DualTiles {
  Tile tiles[2][kStages];
};

// An array and its tangent, whose tiles arrive together.
struct DualRows {
  TmaRows primal;
  TmaRows tangent;
  bool moves;  // If it doesn't, the tangent is neither described nor loaded.

  JF_DEVICE void prefetch_maps() const {
    sm90::prefetch_map(primal.map);
    if (moves) sm90::prefetch_map(tangent.map);
  }

  template <typename Tiles>
  JF_DEVICE void clear(Tiles& tiles, int thread, int threads) const {
    primal.clear(tiles.tiles[0], thread, threads);
    if (moves) tangent.clear(tiles.tiles[1], thread, threads);
  }

  template <typename Tile>
  JF_DEVICE void prefetch(const RowsPlace& place) const {
    primal.prefetch<Tile>(place);
    if (moves) tangent.prefetch<Tile>(place);
  }

  // As TmaRows::feed.
  template <typename Pipeline, typename Tile, int kStages, typename Note>
  JF_DEVICE void feed(Pipeline& pipeline, sm90::Cursor<kStages>& at,
                      DualTiles<Tile, kStages>& tiles, const RowsPlace& place, Note note) const {
    pipeline.wait_empty(at);
    Tile &own = tiles.tiles[0][at.stage()], &d_own = tiles.tiles[1][at.stage()];
    const int of_primal = primal.copy_or_count<false>(own, place);
    const int of_tangent = moves ? tangent.copy_or_count<false>(d_own, place) : 0;
    if (sm90::elect_one()) {
      note(at.stage());
      sm90::Mbarrier& barrier = pipeline.expect(at, of_primal + of_tangent);
      if (of_primal > 0) primal.load(own, place, barrier);
      if (of_tangent > 0) tangent.load(d_own, place, barrier);
    }
    at.advance();
  }
};

struct TangentJob : TangentWork {
  DualRows query;
  DualRows key;
  DualRows value;
  int* counter;
};

template <typename T, typename Traits, typename Policy>
struct TangentBlock {
  using Job = WithOperands<TangentJob, typename Policy::Operands>;
  using Accumulators = TangentSums<T, Traits, Policy, Job, sm90::Accumulator<Traits::kColumns>>;
  using Tiles = typename Accumulators::Tiles;
  using QueryTile = typename Tiles::QueryTile;

  static constexpr int kKeys = Traits::kKeys;
  static constexpr int kQueryStages = Traits::kQueryStages;
  static constexpr int kStages = Traits::kStages;
  static constexpr bool kMayBeBanded = false;  // A second producer isn't worth its time to build.
  static constexpr int kProducerRegisters =
      Policy::Logits::kPrefetches || Policy::Mask::kHasRule ? 56 : 40;

  using Queries = sm90::SharedTile<T, Traits::kQueries, Traits::kHeadSize>;

  struct Shared {
    DualTiles<Queries, kQueryStages> query;
    DualTiles<sm90::SharedTile<T, kKeys, Traits::kHeadSize>, kStages> key;
    DualTiles<sm90::SharedTile<T, kKeys, Traits::kValueSize>, kStages> value;
    QueryTile tiles[Traits::kDescriptions];
    int steps[kStages];  // with each stage of keys, its first key plus its TileClass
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
    job.query.prefetch_maps();
    job.key.prefetch_maps();
    job.value.prefetch_maps();
    shared.queries.init(kConsumerWarps);
    shared.keys.init(kConsumerWarps);
    shared.values.init(kConsumerWarps);
  }

  static JF_DEVICE void use_spare_warp(const Job&, Shared&, int) {}

  // For a whole warp.
  static JF_DEVICE void write_if_empty(const Job& job, WorkTile work_tile) {
    const QueryTile tile = Tiles::describe(job, work_tile);
    if (tile.steps.count == 0) Accumulators::write_empty(job, tile);
  }

  template <bool kBanded>
  class Producer {
   public:
    JF_DEVICE Producer(const Job& job, Shared& shared) : job_(job), shared_(shared) {}

    JF_DEVICE void run() {
      PrologueBarrier prologue;
      TileFetcher fetcher(job_.counter);
      for (int turn; (turn = fetcher.take()) < job_.scheduler.tiles();) {
        const QueryTile& tile = keep(Tiles::describe(job_, job_.scheduler.at(turn)));
        prologue.pass();
        if (tile.steps.count > 0) load(tile);
        fetcher.ask();
      }
      prologue.pass();
      keep(QueryTile{});  // A tile of no steps tells the consumers to end.
      shared_.queries.wait_empty(query_at_);
      if (sm90::elect_one()) shared_.queries.expect(query_at_, 0);
    }

   private:
    JF_DEVICE const QueryTile& keep(const QueryTile& tile) {
      return keep_in(shared_.tiles[query_at_.count % Traits::kDescriptions], tile);
    }

    JF_DEVICE void load(const QueryTile& tile) {
      const Sequence& sequence = tile.sequence;
      const RowsPlace queries = RowsPlace::of_queries(sequence, tile.head, tile.row);
      if (kQueryStages == 1) job_.query.template prefetch<Queries>(queries);
      job_.query.feed(shared_.queries, query_at_, shared_.query, queries, [](int) {});
      tile.steps.template for_each<false>(Tiles::class_at(job_, tile), [&](int step, int kind) {
        const int key = Tiles::key_at(tile, step);
        const RowsPlace keys = RowsPlace::of_keys(sequence, tile.key_head, key);
        Policy(job_).prefetch(tile.constants, sequence, tile.head,
                              {tile.row, tile.row + Traits::kQueries}, {key, key + kKeys}, kind);
        sm90::Cursor<kStages> value_at = key_at_;
        job_.key.feed(shared_.keys, key_at_, shared_.key, keys,
                      [&](int stage) { shared_.steps[stage] = key + kind; });
        job_.value.feed(shared_.values, value_at, shared_.value, keys, [](int) {});
      });
    }

    const Job& job_;
    Shared& shared_;
    sm90::Cursor<kQueryStages> query_at_;  // Its count is that of the tiles so far.
    sm90::Cursor<kStages> key_at_;
  };
};

}  // namespace jax_fused::hopper
