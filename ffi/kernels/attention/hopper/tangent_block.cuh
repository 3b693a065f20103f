// The Hopper tangent pass: its shared memory and its producer. tangent.cuh has the consumers.
#pragma once

#include "kernels/attention/core/tangent_sums.cuh"
#include "kernels/attention/hopper/query_pass.cuh"
#include "kernels/attention/hopper/traits.h"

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
};

template <typename T, typename Traits, typename Policy,
          typename Sums =
              TangentSums<T, Traits, Policy, TangentJob, sm90::Accumulator<Traits::kColumns>>,
          typename Base = QueryPass<typename Sums::Tiles, Traits::kStages, Sums>>
struct TangentBlock : Base {
  using Accumulators = Sums;
  using typename Base::Job, typename Base::QueryTile;

  static constexpr int kKeys = Traits::kKeys;
  static constexpr int kQueryStages = Traits::kQueryStages;
  static constexpr int kStages = Traits::kStages;
  static constexpr bool kMayBeBanded = false;  // A second producer isn't worth its time to build.
  static constexpr int kProducerRegisters =
      Policy::Logits::kPrefetches || Policy::Mask::kHasRule ? 56 : 40;

  using Queries = sm90::SharedTile<T, Traits::kQueries, Traits::kHeadSize>;

  struct Data {
    DualTiles<Queries, kQueryStages> query;
    DualTiles<sm90::SharedTile<T, kKeys, Traits::kHeadSize>, kStages> key;
    DualTiles<sm90::SharedTile<T, kKeys, Traits::kValueSize>, kStages> value;
  };
  using Shared = typename Base::template SharedWith<Data>;

  static JF_DEVICE void clear_tiles(const Job& job, Shared& shared, int thread, int threads) {
    job.query.clear(shared.query, thread, threads);
    job.key.clear(shared.key, thread, threads);
    job.value.clear(shared.value, thread, threads);
  }

  static JF_DEVICE void set_up(const Job& job, Shared& shared) {
    job.query.prefetch_maps();
    job.key.prefetch_maps();
    job.value.prefetch_maps();
    shared.init();
  }

  template <bool kBanded>
  class Producer {
   public:
    JF_DEVICE Producer(const Job& job, Shared& shared) : job_(job), shared_(shared) {}

    JF_DEVICE void run() {
      const auto open = [&](const QueryTile& tile) {
        const RowsPlace queries = RowsPlace::of_queries(tile.sequence, tile.head, tile.row);
        if (kQueryStages == 1) job_.query.template prefetch<Queries>(queries);
        job_.query.feed(shared_.queries, query_at_, shared_.query, queries, [](int) {});
      };
      const auto load = [&](const QueryTile& tile, bool, int key, int tile_class) {
        const RowsPlace keys = RowsPlace::of_keys(tile.sequence, tile.key_head, key);
        sm90::Cursor<kStages> value_at = key_at_;
        job_.key.feed(shared_.keys, key_at_, shared_.key, keys,
                      [&](int stage) { shared_.steps[stage] = key + tile_class; });
        job_.value.feed(shared_.values, value_at, shared_.value, keys, [](int) {});
      };
      Base::template produce<false>(job_, shared_, query_at_, open, load, [] {});
    }

   private:
    const Job& job_;
    Shared& shared_;
    sm90::Cursor<kQueryStages> query_at_;
    sm90::Cursor<kStages> key_at_;
  };
};

}  // namespace jax_fused::hopper
