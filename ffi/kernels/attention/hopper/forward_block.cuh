// The Hopper forward pass: its shared memory and its producer. forward.cuh has the consumers.
#pragma once

#include "kernels/attention/hopper/bias_ring.cuh"
#include "kernels/attention/hopper/query_pass.cuh"
#include "kernels/attention/hopper/row_sum_columns.cuh"
#include "kernels/attention/keys/tma_boxes.cuh"
#include "kernels/attention/keys/tma_codes.cuh"
#include "kernels/attention/rows/box_rows.cuh"

namespace jax_fused::hopper {

template <typename Loader>
struct ForwardJobOf : ForwardWork {
  Loader query;
  Loader key;
  Loader value;
  sm90::TensorMap bias;  // only for a kernel that streams it
};

using ForwardJob = ForwardJobOf<TmaRows>;

struct QuantizedJob : ForwardWork {
  TmaQueryCodes query;
  TmaCodes<KeyCodes> key;
  TmaCodes<CodeRows> value;
  const float* value_means;
  const float* value_units;
};

// Biases such as ALiBi favour the nearest keys, and the cap speculates only in whole steps.
template <typename Types, typename Traits, typename Policy, typename Job>
using ForwardRows =
    HeadRows<Types, Traits, Policy, Job,
             !Policy::Logits::kMayHide && !Policy::Logits::kHasPolynomial, Traits::kRemainder>;

template <typename Types, typename Traits, typename Policy,
          typename Base = QueryPass<std::conditional_t<
              Traits::kInBoxes, BoxRows<ForwardRows<Types, Traits, Policy, ForwardJobOf<TmaBoxes>>>,
              ForwardRows<Types, Traits, Policy,
                          std::conditional_t<Traits::kIsQuantized, QuantizedJob, ForwardJob>>>>>
struct ForwardBlock : Base {
  using T = typename Types::Product;
  using typename Base::Job, typename Base::QueryTile;

  static constexpr int kQueries = Traits::kQueries;
  static constexpr int kKeys = Traits::kKeys;
  static constexpr int kQueryStages = Traits::kQueryStages;
  static constexpr int kStages = Traits::kStages;
  static constexpr bool kStreamsBias = Policy::Logits::kStreamsBias;
  static constexpr bool kMayBeBanded = !Policy::Mask::kHasRule;
  static constexpr int kProducerRegisters = Traits::producer_registers(
      Policy::Logits::kPrefetches || kStreamsBias || Policy::Mask::kHasRule);

  // The row sums' columns must follow a whole slab, and need room in shared memory.
  static constexpr bool kHasRowSumColumns = Traits::kRemainder == Remainder::kAlways &&
                                            Traits::kValueColumns == Traits::kValueSize &&
                                            Traits::kLargerSize <= 128 && !kStreamsBias;

  template <typename Codes, typename Otherwise>
  using Stored = std::conditional_t<Traits::kIsQuantized, Codes, Otherwise>;
  using Queries = Stored<QueryCodes<kQueries>, sm90::SharedTile<T, kQueries, Traits::kHeadSize>>;
  using Keys = Stored<SharedCodes<KeyCodes>, sm90::SharedTile<T, kKeys, Traits::kHeadSize>>;
  using Values =
      Stored<ValueCodes,
             std::conditional_t<kHasRowSumColumns, ValuesAndQuarters<T, kKeys, Traits::kValueSize>,
                                sm90::SharedTile<T, kKeys, Traits::kValueSize>>>;

  using Bias = BiasRing<Traits::kBiasSlabs>;

  struct Data : Bias {
    Queries query[kQueryStages];
    Keys key[kStages];
    Values value[kStages];
  };
  using Shared = typename Base::template SharedWith<Data>;

  static JF_DEVICE void clear_tiles(const Job& job, Shared& shared, int thread, int threads) {
    job.query.clear(shared.query, thread, threads);
    job.key.clear(shared.key, thread, threads);
    job.value.clear(shared.value, thread, threads);
#pragma unroll 1
    for (Values& values : shared.value) {
      if constexpr (kHasRowSumColumns) values.quarters.fill(thread, threads);
      if constexpr (Traits::kIsQuantized) values.fill_summing(thread, threads);
    }
  }

  static JF_DEVICE void set_up(const Job& job, Shared& shared) {
    sm90::prefetch_map(job.query.map);
    if constexpr (!Traits::kIsQuantized) {
      sm90::prefetch_map(job.key.map);
      sm90::prefetch_map(job.value.map);
    }
    shared.init();
    if constexpr (kStreamsBias) shared.set_up_bias();
  }

  template <bool kBanded>
  class Producer {
   public:
    JF_DEVICE Producer(const Job& job, Shared& shared) : job_(job), shared_(shared) {}

    // Values follow their keys by one step, in the order in which the consumers need them.
    JF_DEVICE void run() {
      const auto open = [&](const QueryTile& tile) {
        if (kQueryStages > 1) return load_queries(tile);
        job_.query.template prefetch<Queries>(
            RowsPlace::of_queries(tile.sequence, tile.head, tile.row));
      };
      const auto load = [&](const QueryTile& tile, bool is_first, int key, int tile_class) {
        load_keys(tile, key, tile_class);
        if (kQueryStages == 1 && is_first) load_queries(tile);
      };
      Base::template produce<kBanded>(job_, shared_, query_at_, open, load,
                                      [&] { load_pending_values(); });
    }

   private:
    JF_DEVICE void load_queries(const QueryTile& tile) {
      job_.query.template feed<kBanded>(shared_.queries, query_at_, shared_.query,
                                        RowsPlace::of_queries(tile.sequence, tile.head, tile.row));
    }

    JF_DEVICE void load_keys(const QueryTile& tile, int key, int tile_class) {
      const Sequence& sequence = tile.sequence;
      const RowsPlace place = RowsPlace::of_keys(sequence, tile.key_head, key);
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
    RowsPlace pending_ = {};
  };
};

}  // namespace jax_fused::hopper
