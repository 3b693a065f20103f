// The Hopper forward pass for heads above 256. A launch makes 256 columns of the output. Each
// consumer warpgroup takes 64 queries past the key tiles that they see, last first:
//
//   S = Q K^T;  P = online softmax of the policy's logits of S;  O = O * correction + P V
//
// The queries fill most of shared memory, so the keys and values pass through it slab by slab.
#pragma once

#include "kernels/attention/hopper/forward_block.cuh"
#include "kernels/attention/hopper/slab_ring.cuh"

namespace jax_fused::hopper {

inline constexpr int kWideSlots = 10;

// The keys' pipeline carries only a step's place, and that of the values all slabs.
template <typename Types, typename Traits, typename Policy,
          typename Base = QueryPass<HeadRows<Types, Traits, Policy, ForwardJob>, kWideSlots>>
struct WideForward : Base {
  using T = typename Types::Product;
  using typename Base::Job, typename Base::QueryTile, typename Base::Tiles;
  using Ring = SlabRing<T, kWideSlots>;

  static constexpr int kKeys = Traits::kKeys;
  static constexpr bool kMayBeBanded = false;
  static constexpr int kProducerRegisters = 56;

  struct Data {
    sm90::SharedTile<T, Traits::kQueries, Traits::kHeadSize> query[1];
    typename Ring::Slots slots;
  };
  using Shared = typename Base::template SharedWith<Data>;

  // Products take only the slabs that a head has, so there are none to clear.
  static JF_DEVICE void clear_tiles(const Job&, Shared&, int, int) {}

  static JF_DEVICE void set_up(const Job&, Shared& shared) { shared.init(); }

  template <bool>
  class Producer {
   public:
    JF_DEVICE Producer(const Job& job, Shared& shared)
        : job_(job), shared_(shared), ring_{shared.slots, shared.values} {}

    JF_DEVICE void run() {
      sm90::Cursor<1> query_at;
      const auto open = [&](const QueryTile& tile) {
        job_.query.template feed<false>(shared_.queries, query_at, shared_.query,
                                        RowsPlace::of_queries(tile.sequence, tile.head, tile.row));
      };
      Base::template produce<false>(
          job_, shared_, query_at, open, [&](auto&&... step) { load_step(step...); }, [] {});
    }

   private:
    JF_DEVICE void load_step(const QueryTile& tile, bool, int key, int tile_class) {
      shared_.keys.wait_empty(step_at_);
      if (sm90::elect_one()) {
        shared_.steps[step_at_.stage()] = key + tile_class;
        shared_.keys.expect(step_at_, 0);
      }
      step_at_.advance();
      const RowsPlace place = RowsPlace::of_keys(tile.sequence, tile.key_head, key);
#pragma unroll 1
      for (int slab = 0; slab < job_.key.slabs; ++slab) ring_.feed(job_.key, place, slab);
      // Beyond the values' last slab that one is repeated, for columns that aren't stored.
#pragma unroll 1
      for (int i = 0; i < kPartSlabs; ++i) {
        const int slab = job_.first_column / sm90::kSlabColumns + i;
        ring_.feed(job_.value, place, lesser(slab, job_.value.slabs - 1));
      }
    }

    const Job& job_;
    Shared& shared_;
    Ring ring_;
    sm90::Cursor<Traits::kStages> step_at_;
  };

  class Consumer {
   public:
    JF_DEVICE Consumer(const Job& job, Shared& shared, int group)
        : job_(job),
          shared_(shared),
          ring_{shared.slots, shared.values},
          row_(group * kGroupRows) {}

    JF_DEVICE void run() {
      shared_.spoilt.clear();
      for (sm90::Cursor<1> query_at;; query_at.advance()) {
        shared_.queries.wait_full(query_at);
        const QueryTile& tile = shared_.tiles[query_at.count % Base::kDescriptions];
        int steps_left = uniform(tile.steps.count);
        if (steps_left == 0) break;
        softmax_.clear();
        output_ = {};
        do {
          Scores scores[1] = {};
          ring_.template add_products<false>(
              scores[0], [&](int slab) { return shared_.query[0].rows_from(row_, slab); }, 0,
              job_.key.slabs);
          if (--steps_left == 0) shared_.queries.release(query_at);
          take_softmax(scores, tile);
          add_output(scores[0]);
        } while (steps_left > 0);
        Tiles::write(job_, tile, row_, job_.first_column, softmax_, output_);
        shared_.spoilt.add_if(is_spoilt(checksum(softmax_, output_)), job_, tile, row_,
                              job_.first_column);
        __syncwarp();
      }
      shared_.spoilt.redo(job_, row_, job_.first_column, kPartColumns,
                          [&](int turn) { return Tiles::describe(job_, turn); });
    }

   private:
    using Scores = sm90::Accumulator<kKeys>;

    JF_DEVICE void take_softmax(Scores (&scores)[1], const QueryTile& tile) {
      shared_.keys.wait_full(step_at_);
      const int where = uniform(shared_.steps[step_at_.stage()]);
      shared_.keys.release(step_at_);
      step_at_.advance();
      const Policy policy(job_);
      Tiles::make_logits(job_, tile, row_, where, scores);
      const Correction correction =
          policy.template absorb<false>(softmax_, scores[0], Tiles::factor(job_, tile));
      if (correction.is_needed) correction.apply(output_);
      if (policy.logits.has_dropout()) {
        Tiles::Epilogue::drop_weights(
            job_.params, softmax_, scores[0],
            Tiles::template draw<Scores>(job_, tile, row_, where & ~kClassBits));
      }
    }

    JF_DEVICE void add_output(const Scores& scores) {
      sm90::Rounded<T, kKeys> weights;
      weights.assign(scores);
      if (Tiles::Epilogue::sums_rounded_weights(job_.params))
        softmax_.add_rounded(weights.row_sums());
      typename Ring::Cursor oldest = ring_.at;
      weights.pin();
      output_.pin();
#pragma unroll
      for (int slab = 0; slab < kPartSlabs; ++slab) {
        sm90::start_slab_product(output_, slab, weights, ring_.take().columns_from(0));
        if (slab == 0) continue;
        sm90::finish_products<1>();
        ring_.release(oldest, 1);
      }
      sm90::finish_products<0>(output_, weights);
      ring_.release(oldest, 1);
    }

    const Job& job_;
    Shared& shared_;
    Ring ring_;
    const int row_;  // the warpgroup's first, within a tile
    sm90::Cursor<Traits::kStages> step_at_;
    OnlineSoftmax<T> softmax_;
    sm90::Accumulator<kPartColumns> output_;
  };
};

}  // namespace jax_fused::hopper
