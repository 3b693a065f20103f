// The Hopper forward pass: its shared memory and its producer. forward.cuh has the consumers.
#pragma once

#include "kernels/attention/hopper/bias_ring.cuh"
#include "kernels/attention/keys/tma_rows.cuh"
#include "kernels/attention/hopper/persistent.cuh"
#include "kernels/attention/hopper/row_sum_columns.cuh"
#include "kernels/attention/rows/query_tile.cuh"

namespace jax_fused::hopper {

struct ForwardJob : ForwardWork {
  TmaRows query;
  TmaRows key;
  TmaRows value;
  int* counter;
  sm90::TensorMap bias;  // only for a kernel that streams it
};

// For a whole warp.
template <typename Tiles, typename Job>
JF_DEVICE void write_queries_if_empty(const Job& job, WorkTile work_tile) {
  const typename Tiles::QueryTile tile = Tiles::describe(job, work_tile);
  if (tile.steps.count == 0) Tiles::write_empty(job, tile);
}

template <typename T, typename Traits, typename Policy>
struct ForwardBlock {
  using Job = WithOperands<ForwardJob, typename Policy::Operands>;
  // Biases such as ALiBi favour the nearest keys, and the cap speculates only in whole steps.
  using Tiles =
      QueryTiles<T, Traits, Policy, Job,
                 !Policy::Logits::kMayHide && !Policy::Logits::kHasPolynomial, Traits::kRemainder>;
  using QueryTile = typename Tiles::QueryTile;

  static constexpr int kQueries = Traits::kQueries;
  static constexpr int kKeys = Traits::kKeys;
  static constexpr int kQueryStages = Traits::kQueryStages;
  static constexpr int kStages = Traits::kStages;
  static constexpr int kDescriptions = Traits::kDescriptions;
  static constexpr bool kStreamsBias = Policy::Logits::kStreamsBias;
  static constexpr bool kMayBeBanded = !Policy::Mask::kHasRule;
  static constexpr int kProducerRegisters = Traits::producer_registers(
      Policy::Logits::kPrefetches || kStreamsBias || Policy::Mask::kHasRule);

  // The row sums' columns must follow a whole slab, and need room in shared memory.
  static constexpr bool kHasRowSumColumns = Traits::kRemainder == Remainder::kAlways &&
                                            Traits::kValueColumns == Traits::kValueSize &&
                                            Traits::kLargerSize <= 128 && !kStreamsBias;

  using Queries = sm90::SharedTile<T, kQueries, Traits::kHeadSize>;
  using Values =
      std::conditional_t<kHasRowSumColumns, ValuesAndQuarters<T, kKeys, Traits::kValueSize>,
                         sm90::SharedTile<T, kKeys, Traits::kValueSize>>;

  using Bias = BiasRing<Traits::kBiasSlabs>;

  struct Shared : Bias {
    Queries query[kQueryStages];
    sm90::SharedTile<T, kKeys, Traits::kHeadSize> key[kStages];
    Values value[kStages];
    QueryTile tiles[kDescriptions];
    int steps[kStages];  // with each stage of keys, its first key plus its TileClass
    sm90::Pipeline<kQueryStages, sm90::Readers::kLanes> queries;
    sm90::Pipeline<kStages, sm90::Readers::kLanes> keys;
    sm90::Pipeline<kStages> values;
  };

  static JF_DEVICE void clear_tiles(const Job& job, Shared& shared, int thread, int threads) {
    job.query.clear(shared.query, thread, threads);
    job.key.clear(shared.key, thread, threads);
    job.value.clear(shared.value, thread, threads);
    if constexpr (kHasRowSumColumns) {
#pragma unroll 1
      for (Values& values : shared.value) values.quarters.fill(thread, threads);
    }
  }

  static JF_DEVICE void set_up(const Job& job, Shared& shared) {
    sm90::prefetch_map(job.query.map);
    sm90::prefetch_map(job.key.map);
    sm90::prefetch_map(job.value.map);
    shared.queries.init(kConsumerWarps);
    shared.keys.init(kConsumerWarps);
    shared.values.init(kConsumerWarps);
    if constexpr (kStreamsBias) shared.set_up_bias();
  }

  static JF_DEVICE void use_spare_warp(const Job&, Shared&, int) {}

  static JF_DEVICE void write_if_empty(const Job& job, WorkTile work_tile) {
    write_queries_if_empty<Tiles>(job, work_tile);
  }

  template <bool kBanded>
  class Producer {
   public:
    JF_DEVICE Producer(const Job& job, Shared& shared) : job_(job), shared_(shared) {}

    // Values follow their keys by one step, in the order in which the consumers need them.
    JF_DEVICE void run() {
      PrologueBarrier prologue;
      TileFetcher fetcher(job_.counter);
      for (int turn; (turn = fetcher.take()) < job_.scheduler.tiles();) {
        const QueryTile& tile =
            keep(Tiles::template describe<kBanded>(job_, job_.scheduler.at(turn)));
        prologue.pass();
        int left = tile.steps.count;
        if (left == 0) {
          fetcher.ask();
          continue;
        }
        if (kQueryStages > 1) load_queries(tile);
        if (kQueryStages == 1)
          job_.query.template prefetch<Queries>(
              RowsPlace::of_queries(tile.sequence, tile.head, tile.row));
        tile.steps.template for_each<kBanded>(
            Tiles::class_at(job_, tile), [&](int step, int tile_class) {
              const bool is_first = left == tile.steps.count;
              if (--left == 0) fetcher.ask();
              load_keys(tile, Tiles::key_at(tile, step), tile_class);
              if (kQueryStages == 1 && is_first) load_queries(tile);
            });
      }
      prologue.pass();
      load_pending_values();
      keep(QueryTile{});  // a tile of no steps tells the consumers to end
      shared_.queries.wait_empty(query_at_);
      if (sm90::elect_one()) shared_.queries.expect(query_at_, 0);
    }

   private:
    JF_DEVICE const QueryTile& keep(const QueryTile& tile) {
      return keep_in(shared_.tiles[published_ % kDescriptions], tile);
    }

    JF_DEVICE void load_queries(const QueryTile& tile) {
      job_.query.template feed<kBanded>(shared_.queries, query_at_, shared_.query,
                                        RowsPlace::of_queries(tile.sequence, tile.head, tile.row));
      ++published_;
    }

    JF_DEVICE void load_keys(const QueryTile& tile, int key, int tile_class) {
      const Sequence& sequence = tile.sequence;
      const RowsPlace place = RowsPlace::of_keys(sequence, tile.key_head, key);
      Policy(job_).prefetch(tile.constants, sequence, tile.head, {tile.row, tile.row + kQueries},
                            {key, key + kKeys}, tile_class);
      job_.key.template feed<kBanded>(shared_.keys, key_at_, shared_.key, place,
                                      [&](int stage) { shared_.steps[stage] = key + tile_class; });
      load_pending_values();
      pending_ = place;
      if constexpr (kStreamsBias)
        shared_.feed_bias(bias_at_, job_.bias, job_.params.inputs.bias,
                          {sequence, tile.head, tile.row, key});
    }

    JF_DEVICE void load_pending_values() {
      if (pending_.length > 0)
        job_.value.template feed<kBanded>(shared_.values, value_at_, shared_.value, pending_);
    }

    const Job& job_;
    Shared& shared_;
    sm90::Cursor<kQueryStages> query_at_;
    sm90::Cursor<kStages> key_at_;
    sm90::Cursor<kStages> value_at_;
    typename Bias::Cursor bias_at_;
    uint32_t published_ = 0;
    RowsPlace pending_ = {};
  };
};

}  // namespace jax_fused::hopper
