// The Hopper backward pass: its shared memory and its producer. backward.cuh has the consumers.
#pragma once

#include "kernels/attention/backward/key_tile.cuh"
#include "kernels/attention/hopper/column_pair.cuh"
#include "kernels/attention/hopper/key_pair.cuh"
#include "kernels/attention/hopper/late_planes.cuh"
#include "kernels/attention/hopper/persistent.cuh"
#include "kernels/attention/hopper/release_warp.cuh"
#include "kernels/attention/hopper/traits.h"
#include "kernels/attention/keys/tma_rows.cuh"
#include "kernels/common/loads.cuh"

namespace jax_fused::hopper {

template <typename Traits>
struct BackwardJob : BackwardWork<Traits> {
  TmaRows query;
  TmaRows key;
  TmaRows value;
  TmaRows d_output;
  int* counter;
};

// For a whole warp.
template <typename Tiles, typename Job>
JF_DEVICE void write_keys_if_empty(const Job& job, WorkTile work_tile) {
  const KeyTile tile = Tiles::describe(job, work_tile);
  if (tile.steps.count > 0) return;
#pragma unroll 1
  for (int is_dv = 0; is_dv < 2; ++is_dv) {
    Tiles::with_target(job, tile, is_dv, 0, 0,
                       [](const auto& target) { target.clear(Tiles::kKeys); });
  }
}

template <typename T, typename Traits, typename Policy>
struct BackwardBlock {
  using Whole = typename Traits::Whole;
  using Job = WithOperands<BackwardJob<Whole>, typename Policy::Operands>;
  using Tiles = KeyTiles<T, Whole, Policy, Job>;
  using QueryStep = typename Tiles::QueryStep;

  static constexpr int kGroups = kConsumerGroups;
  static constexpr int kKeys = Traits::kKeys;
  static constexpr int kQueries = Traits::kQueries;
  static constexpr int kQueryStages = Traits::kQueryStages;
  static constexpr int kOutputStages = Traits::kOutputStages;
  static constexpr int kExchanges = Traits::kExchanges;
  static constexpr bool kStagesDq = Traits::kStagesDq;
  static constexpr bool kPairsColumns = Traits::kPairing == Pairing::kColumns;
  static constexpr bool kPairsKeys = Traits::kPairing == Pairing::kKeys;
  static constexpr bool kIsPaired = kPairsColumns || kPairsKeys;
  static constexpr bool kMayBeBanded = !Policy::Mask::kHasRule && !kPairsColumns;
  static constexpr bool kHasLatePlanes = kMayBeBanded && !Traits::kStoresDq;
  static constexpr int kProducerRegisters = Traits::producer_registers(Policy::Mask::kHasRule);

  using Keys = sm90::SharedTile<T, kKeys, Traits::kHeadSize>;
  using Values = sm90::SharedTile<T, kKeys, Traits::kValueSize>;
  using Queries = sm90::SharedTile<T, kQueries, Traits::kHeadSize>;
  using Outputs = sm90::SharedTile<T, kQueries, Traits::kValueSize>;
  using Scores = sm90::SharedTile<T, kKeys, kQueries>;
  using Pair = std::conditional_t<kPairsKeys, KeyPair<T, Traits>, ColumnPair>;

  struct NoTiles {};
  struct Shared : std::conditional_t<kPairsKeys, typename KeyPair<T, Traits>::Tiles, NoTiles> {
    Keys key[1];
    Values value[1];
    Queries query[kQueryStages];
    Outputs d_output[kOutputStages];
    Scores exchanged[kExchanges]
                    [Traits::kSplitsKeys ? 1 : 2];  // dS, and P if both warpgroups need it
    float dq[kConsumerWarps][kStagesDq ? DqPart<Traits>::kFullBytes / sizeof(float) : 4];
    RowStats<kQueries> stats[kQueryStages];
    QueryStep steps[kQueryStages];
    KeyTile tile;
    KeyTile next_tile;
    sm90::Pipeline<1, sm90::Readers::kLanes> keys;
    sm90::Pipeline<1> values;
    sm90::Pipeline<kQueryStages, sm90::Readers::kLanes> queries;
    sm90::Pipeline<kOutputStages> d_outputs;
    sm90::Mbarrier exchanges[kExchanges];
    ReleaseWarp release_warps[kConsumerGroups];
    Pair pair;
  };

  // Which part of a head's columns the block has, and its first key within a tile.
  static JF_DEVICE int own_part() { return kPairsColumns ? BlockPair::own() : 0; }
  static JF_DEVICE int own_keys() { return kPairsKeys ? BlockPair::own() * kKeys : 0; }

  static JF_DEVICE void clear_tiles(const Job& job, Shared& shared, int thread, int threads) {
    job.query.clear(shared.query, thread, threads);
    job.key.clear(shared.key, thread, threads);
    job.value.clear(shared.value, thread, threads);
    job.d_output.clear(shared.d_output, thread, threads);
    if (kIsPaired) BlockPair::announce_start();
  }

  static JF_DEVICE void set_up(const Job& job, Shared& shared) {
    sm90::prefetch_map(job.query.map);
    sm90::prefetch_map(job.key.map);
    sm90::prefetch_map(job.value.map);
    sm90::prefetch_map(job.d_output.map);
    shared.keys.init(kConsumerWarps);
    shared.values.init(kConsumerWarps);
    shared.queries.init(kConsumerWarps);
    shared.d_outputs.init(kConsumerWarps);
    for (sm90::Mbarrier& exchange : shared.exchanges) exchange.init(kConsumerWarps);
    if (kIsPaired) shared.pair.init();
    if (kStagesDq && job.params.reproducible) {
      for (ReleaseWarp& warp : shared.release_warps) warp.init();
    }
  }

  static JF_DEVICE void use_spare_warp(const Job& job, Shared& shared, int warp) {
    if (kStagesDq && job.params.reproducible && warp < kConsumerGroups) {
      shared.release_warps[warp].serve(job.workspace.semaphores);
    } else if constexpr (kHasLatePlanes) {
      clear_late_planes(job);
    }
  }

  static JF_DEVICE void write_if_empty(const Job& job, int turn) {
    write_keys_if_empty<Tiles>(job, job.scheduler.at(turn));
  }

  template <bool kBanded>
  class Producer {
   public:
    JF_DEVICE Producer(const Job& job, Shared& shared) : job_(job), shared_(shared) {}

    JF_DEVICE void run() {
      if (kIsPaired) BlockPair::announce_start();
      PrologueBarrier prologue;
      TileFetcher fetcher(own_keys() == 0 ? job_.counter : nullptr);
      if (kPairsKeys) prologue.pass(), BlockPair::wait_for_start();
      for (int turn; (turn = take_turn(fetcher)) < job_.scheduler.tiles();) {
        if (!kBanded && !Tiles::has_turn(job_, turn)) break;
        const KeyTile described = Tiles::template describe<kBanded>(job_, job_.scheduler.at(turn));
        prologue.pass();
        int left = described.steps.count;
        if (left == 0) {
          fetcher.ask();
          continue;
        }
        keep_in(shared_.next_tile, described);
        job_.key.template prefetch<Keys>(keys_place());
        job_.value.template prefetch<Values>(keys_place());
        if (kHasLatePlanes && kBanded) wait_for_zeros(job_, next());
        bool is_first = true;
        next().steps.template for_each<kBanded>(
            Tiles::class_at(job_, next()), [&](int step, int tile_class) {
              if (--left == 0) fetcher.ask();
              const int head = Tiles::take_head(job_, next(), step);
              load_queries(head, step, tile_class);
              if (is_first) load_keys();
              is_first = false;
            });
      }
      prologue.pass();
      shared_.keys.wait_empty(key_at_);
      if (sm90::elect_one()) {
        shared_.tile.steps.count = 0;  // tells the consumers to end
        shared_.keys.expect(key_at_, 0);
      }
    }

   private:
    JF_DEVICE const KeyTile& next() const { return shared_.next_tile; }

    JF_DEVICE int take_turn(const TileFetcher& fetcher) {
      if constexpr (kPairsKeys) return shared_.pair.share_turn(fetcher.take(), turn_at_);
      return fetcher.take() / (kPairsColumns ? 2 : 1);
    }

    static JF_DEVICE RowsPlace in_own_part(RowsPlace place) {
      place.first_slab = own_part() * Keys::kSlabs;
      return place;
    }

    JF_DEVICE RowsPlace keys_place(int first = own_keys()) const {
      return in_own_part(RowsPlace::of_keys(next().sequence, next().key_head,
                                            next().index * Whole::kKeys + first));
    }

    JF_DEVICE void load_keys() {
      sm90::Cursor<1> value_at = key_at_;
      job_.value.template feed<kBanded>(shared_.values, value_at, shared_.value, keys_place());
      job_.key.template feed<kBanded>(shared_.keys, key_at_, shared_.key, keys_place(),
                                      [&](int) { shared_.tile = next(); });
      if constexpr (kPairsKeys)
        shared_.pair.template load_keys<kBanded>(shared_, job_.key, keys_place(kKeys - own_keys()));
    }

    JF_DEVICE void load_queries(int head, int query, int tile_class) {
      const Sequence& sequence = next().sequence;
      const QueryStep step = Tiles::describe_step(job_, next(), head, query, tile_class);
      const int key = next().index * Whole::kKeys + own_keys();
      Policy(job_).prefetch(step.constants, sequence, head, {query, query + kQueries},
                            {key, key + kKeys}, tile_class);
      if (Policy::Logits::kHasRule && lane_index() < kQueries / 8) {
        const float* row_maxes =
            job_.workspace.row_maxes + int64_t{step.index} * kQueries + 8 * lane_index();
        prefetch_to_l1(row_maxes);
      }
      const RowsPlace place = in_own_part(RowsPlace::of_queries(sequence, head, query));
      shared_.queries.wait_empty(query_at_);
      const int stage = query_at_.stage();
      const int left = job_.query.template copy_or_count<kBanded>(shared_.query[stage], place);
      if (sm90::elect_one()) {
        constexpr int kStatsBytes = sizeof(RowStats<kQueries>);
        shared_.steps[stage] = step;
        sm90::Mbarrier& barrier = shared_.queries.expect(query_at_, left + kStatsBytes);
        if (kBanded || left > 0) job_.query.load(shared_.query[stage], place, barrier);
        sm90::load_bytes(&shared_.stats[stage], job_.workspace.stats + step.index, kStatsBytes,
                         barrier);
      }
      query_at_.advance();
      if (kOutputStages == 1) job_.d_output.template prefetch<Outputs>(place);
      job_.d_output.template feed<kBanded>(shared_.d_outputs, d_output_at_, shared_.d_output,
                                           place);
      // The first addition to a part of dQ would wait for its zeros to come from memory.
      if (next().index == 0 && lane_index() < kDqParts<Traits>) {
        const auto part =
            job_.workspace.part(step.dq, own_part() * kDqParts<Traits> + lane_index());
        if (!part.is_empty()) sm90::prefetch_bytes(part.data, part.bytes());
      }
      __syncwarp();
    }

    const Job& job_;
    Shared& shared_;
    sm90::Cursor<1> turn_at_;
    sm90::Cursor<1> key_at_;
    sm90::Cursor<kQueryStages> query_at_;
    sm90::Cursor<kOutputStages> d_output_at_;
  };
};

}  // namespace jax_fused::hopper
