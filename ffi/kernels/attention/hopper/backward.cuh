// The Hopper backward pass. A block keeps a tile of keys and values, with their dK and dV in
// registers, and passes the query tiles that see it, last first, for each head of the group:
//
//   S^T = K Q^T;  dP^T = V dO^T;  P, dS = the policy's weights and gradients
//   dV += P^T dO;  dK += dS^T Q;  dQ += dS K
//
// Scores are formed transposed, with keys for rows, so that P and dS feed dV and dK straight from
// registers. dS also goes through shared memory for dQ, which is added to a float32 workspace.
#pragma once

#include "kernels/attention/hopper/backward_block.cuh"
#include "kernels/attention/hopper/dq_adder.cuh"

namespace jax_fused::hopper {

template <typename T, typename Traits, typename Policy>
struct Backward : BackwardBlock<T, Traits, Policy> {
  using Block = BackwardBlock<T, Traits, Policy>;
  using Block::kExchanges;
  using Block::kIsPaired;
  using Block::kKeys;
  using Block::kOutputStages;
  using Block::kPairsColumns;
  using Block::kPairsKeys;
  using Block::kQueries;
  using Block::kQueryStages;
  using typename Block::Job;
  using typename Block::QueryStep;
  using typename Block::Shared;
  using typename Block::Tiles;

  class Consumer {
    static constexpr bool kSplitsKeys = Traits::kSplitsKeys;
    static constexpr bool kDelaysDq = Traits::kDelaysDq;
    static constexpr bool kTakesHalves = Traits::kTakesHalves;
    static constexpr int kOwnQueries = kSplitsKeys && !kTakesHalves ? kQueries : kQueries / 2;
    using Dk = sm90::Accumulator<Traits::kHeadSize / (kSplitsKeys ? 1 : 2)>;
    using Dv = sm90::Accumulator<Traits::kValueSize / (kSplitsKeys ? 1 : 2)>;
    using Dq = std::conditional_t<kPairsKeys, typename KeyPair<T, Traits>::Dq, DqSums<Traits>>;
    using Fragment = sm90::Accumulator<kOwnQueries>;

    // Where a step's dQ goes, and the buffer of its dS.
    struct DqStep {
      DqPlace dq;
      int after;
      sm90::Cursor<kExchanges> exchange;
    };

   public:
    JF_DEVICE Consumer(const Job& job, Shared& shared, int group)
        : job_(job),
          shared_(shared),
          group_(group),
          adder_(job.workspace, &shared.release_warps[group], job.params.reproducible) {}

    JF_DEVICE void run() {
      if (kIsPaired) BlockPair::wait_for_start();
      for (;; key_at_.advance()) {
        shared_.keys.wait_full(key_at_);
        steps_left_ = uniform(tile().steps.count);
        if (steps_left_ == 0) return finish();
        const Band band = tile().sequence.band.transposed();
        const Span whole = band.seen_by_all(first_key(), kGroupRows);
        // Queries beyond the length have a log-sum-exp of +inf, and so need no mask, unless their
        // logits can be NaN.
        const bool is_open = !Policy::Logits::kMayHide && whole.end == band.columns;
        inner_ = {uniform(whole.begin), uniform(is_open ? INT32_MAX : whole.end)};
        shared_.values.wait_full(key_at_);
        if constexpr (kPairsKeys) shared_.pair.wait_for_keys(key_at_);
        if constexpr (kTakesHalves) {
          take_tile_in_halves();
        } else {
          take_step<true>();
          while (steps_left_ > 0) take_step<false>();
          finish_tile();
        }
      }
    }

   private:
    JF_DEVICE const KeyTile& tile() const { return shared_.tile; }
    JF_DEVICE const AttentionInputs& inputs() const { return job_.params.inputs; }
    JF_DEVICE int own_row() const { return kSplitsKeys ? group_ * kGroupRows : 0; }
    JF_DEVICE int own_query() const { return kSplitsKeys ? 0 : group_ * kOwnQueries; }
    template <typename Gradient>
    JF_DEVICE int own_column(const Gradient&) const {
      return kSplitsKeys ? 0 : group_ * 4 * Gradient::kPerRow;
    }
    JF_DEVICE int own_key() const { return Block::own_keys() + own_row(); }
    JF_DEVICE int first_key() const { return tile().index * Tiles::kKeys + own_key(); }

    JF_DEVICE void finish() {
      if constexpr (kPairsColumns) shared_.pair.wait_until_other_is_free(pair_at_);
      if constexpr (kPairsKeys) shared_.pair.finish(step_.exchange);
      adder_.finish();
    }

    // The epilogue. The next keys load while dK and dV are stored. The last dQ is added after
    // those, which gives the addition before it time to free the staging buffer.
    JF_DEVICE void finish_tile() {
      Dq dq;
      if constexpr (kDelaysDq || kPairsKeys) {
        start_dq(dq, previous_);
        finish_dq(dq);
      }
      const KeyTile finished = write_tile();
      if constexpr (kDelaysDq || kPairsKeys) add_dq(dq, previous_, finished);
      adder_.end_tile(finished.index);
    }

    JF_DEVICE KeyTile write_tile() {
      const KeyTile finished = tile();
      shared_.keys.release(key_at_);
      write(finished, dv_, true, Policy::Logits::kLoadsOrDraws ? inputs().dropout.boost : 1);
      write(finished, dk_, false, finished.scale);
      return finished;
    }

    template <bool kFirst>
    JF_DEVICE void take_step() {
      const auto& query = shared_.query[query_at_.stage()];
      const auto& d_output = shared_.d_output[d_output_at_.stage()];
      auto& exchanged = shared_.exchanged[step_.exchange.stage()];
      Fragment p, ds;
      sm90::Rounded<T, kOwnQueries> rounded_p, rounded_ds;
      Dq dq;
      const auto send = [&] {
        rounded_ds.store(exchanged[0], own_row(), own_query());
        if constexpr (!kSplitsKeys) rounded_p.store(exchanged[1], own_row(), own_query());
        announce_exchange();
      };

      // The last step's dQ fills the time in which this step's dO loads into the only stage.
      if constexpr (kPairsKeys && !kFirst) start_dq(dq, previous_);
      shared_.queries.wait_full(query_at_);
      sm90::start_product<Traits::kHeadSize>(p, shared_.key[0].rows_from(own_row()),
                                             query.rows_from(own_query()));
      shared_.d_outputs.wait_full(d_output_at_);
      sm90::start_product<Traits::kValueSize>(ds, shared_.value[0].rows_from(own_row()),
                                              d_output.rows_from(own_query()));
      if constexpr (kPairsColumns) shared_.pair.add_up(p, ds, shared_.exchanged, pair_at_);
      make_gradients(p, rounded_p, ds, own_query(), true);
      rounded_ds.assign(ds);
      if constexpr (kPairsColumns) ColumnPair::wait_until_all_have_added();

      if constexpr (kDelaysDq) {
        sm90::start_product(dv_, rounded_p, d_output.columns_from(0), !kFirst);
        if constexpr (!kFirst) start_dq(dq, previous_);
        sm90::start_product(dk_, rounded_ds, query.columns_from(0), !kFirst);
        send();
        sm90::finish_products<1>(dv_, dq);
        release_d_output();
        if constexpr (!kFirst) add_dq(dq, previous_, tile());
        note_step();
      } else if constexpr (kPairsKeys) {
        if constexpr (!kFirst) finish_dq(dq);
        shared_.pair.wait_until_free(step_.exchange);
        send();
        wait_for_exchange(step_);
        shared_.pair.send(shared_, exchanged[0], step_.exchange);
        start_dv_and_dk(!kFirst);
        note_step();
        sm90::finish_products<1>(dv_);
        release_d_output();
        // The additions may stall, so they come after all that another warp waits for.
        if constexpr (!kFirst) add_dq(dq, previous_, tile());
      } else {
        send();
        start_dq(dq, step_);
        start_dv_and_dk(!kFirst);
        sm90::finish_products<2>(dq);
        note_step();
        add_dq(dq, step_, tile());
        sm90::finish_products<1>(dv_);
        release_d_output();
      }
      end_step();
    }

    // Where the warpgroups split the columns, and so take P and dS from shared memory.
    JF_DEVICE void start_dv_and_dk(bool accumulate) {
      const auto& exchanged = shared_.exchanged[step_.exchange.stage()];
      const auto& query = shared_.query[query_at_.stage()];
      const auto& d_output = shared_.d_output[d_output_at_.stage()];
      sm90::start_product<kQueries>(dv_, exchanged[1].rows_from(0),
                                    d_output.columns_from(own_column(dv_)), accumulate);
      sm90::start_product<kQueries>(dk_, exchanged[0].rows_from(0),
                                    query.columns_from(own_column(dk_)), accumulate);
    }

    // For heads of 192. dQ has three slabs: one for each warpgroup, and one that they make in
    // turns. It is made in the middle of the next step, so a warpgroup that has sent a step's dS
    // has also finished with the one before, and two buffers are enough.
    JF_DEVICE void take_tile_in_halves() {
      dk_ = {};
      dv_ = {};
      for (bool is_first = true; steps_left_ > 0; is_first = false) {
        shared_.queries.wait_full(query_at_);
        shared_.d_outputs.wait_full(d_output_at_);
        take_half<0>([&] {
          if (!is_first) wait_for_exchange(previous_);
        });
        sm90::finish_products<0>(dk_, dv_);
        if (!is_first) add_dq_by_slabs();
        take_half<1>([] {});
        announce_exchange();
        note_step();
        sm90::finish_products<1>(dv_);
        release_d_output();
        end_step();
      }
      wait_for_exchange(previous_);
      add_dq_by_slabs();
      adder_.end_tile(write_tile().index);
    }

    template <int kHalf, typename WaitForBuffer>
    JF_DEVICE void take_half(WaitForBuffer wait_for_buffer) {
      constexpr int kFirst = kHalf * kOwnQueries;
      const auto& query = shared_.query[query_at_.stage()];
      const auto& d_output = shared_.d_output[d_output_at_.stage()];
      Fragment p, ds;
      sm90::Rounded<T, kOwnQueries> rounded_p, rounded_ds;
      sm90::start_product<Traits::kHeadSize>(p, shared_.key[0].rows_from(own_row()),
                                             query.rows_from(kFirst));
      sm90::start_product<Traits::kValueSize>(ds, shared_.value[0].rows_from(own_row()),
                                              d_output.rows_from(kFirst));
      make_gradients(p, rounded_p, ds, kFirst, kHalf == 1);
      rounded_ds.assign(ds);
      sm90::start_product(dv_, rounded_p, d_output.columns_from(0, kFirst), true);
      sm90::start_product(dk_, rounded_ds, query.columns_from(0, kFirst), true);
      wait_for_buffer();
      rounded_ds.store(shared_.exchanged[step_.exchange.stage()][0], own_row(), kFirst);
    }

    JF_DEVICE void add_dq_by_slabs() {
      const int stage = previous_.exchange.stage(), own_warp = uniform(threadIdx.x / kWarpSize - 4);
#pragma unroll 1
      for (int slab = group_;; slab = kConsumerGroups) {
        Dq dq;
        sm90::start_product<kKeys>(dq, shared_.exchanged[stage][0].columns_from(0),
                                   shared_.key[0].columns_from(Traits::dq_column(slab)));
        sm90::finish_products<0>(dq);
        adder_.add(dq, shared_.dq[own_warp], previous_.dq, 4 * slab + own_warp % 4, tile().index,
                   previous_.after);
        if (slab != stage) break;
      }
    }

    // The fence also lets the TMA overwrite the step's statistics, which have been read by now.
    JF_DEVICE void announce_exchange() {
      sm90::fence_shared_proxies();
      __syncwarp();
      if (sm90::elect_one()) shared_.exchanges[step_.exchange.stage()].arrive();
    }

    JF_DEVICE void wait_for_exchange(const DqStep& step) const {
      shared_.exchanges[step.exchange.stage()].wait(step.exchange.parity());
    }

    JF_DEVICE void release_d_output() {
      shared_.d_outputs.release(d_output_at_);
      d_output_at_.advance();
    }

    JF_DEVICE void note_step() {
      const DqPlace place = shared_.steps[query_at_.stage()].dq;
      step_.dq = {uniform(place.strip), uniform(place.rows)};
      step_.after = uniform(shared_.steps[query_at_.stage()].after);
    }

    JF_DEVICE void end_step() {
      sm90::finish_products<0>(dk_);
      shared_.queries.release(query_at_);
      query_at_.advance();
      if constexpr (kPairsColumns) {
        shared_.pair.release();
        pair_at_.advance();
      }
      previous_ = step_;
      step_.exchange.advance();
    }

    // The two products that a step starts with, for the policy to wait for.
    struct Products {
      Consumer& consumer;
      Fragment& scores;
      Fragment& dp;
      bool end_the_step;

      JF_DEVICE void wait_for_scores() const { sm90::finish_products<1>(scores); }
      JF_DEVICE void wait_early() const { sm90::finish_products<0>(scores, dp); }
      JF_DEVICE void wait_for_both() const {
        wait_early();
        if (end_the_step && --consumer.steps_left_ == 0)
          consumer.shared_.values.release(consumer.key_at_);
      }
    };

    // Turns the scores and dP, which are on their way, into the weights for dV, and dS. They are
    // those of the step's queries from `first` on.
    JF_DEVICE void make_gradients(Fragment& p, sm90::Rounded<T, kOwnQueries>& rounded_p,
                                  Fragment& ds, int first, bool end_the_step) {
      const RowStats<kQueries>& stats = shared_.stats[query_at_.stage()];
      const QueryStep& step = shared_.steps[query_at_.stage()];
      const int where = uniform(step.query_and_class);
      const bool is_edge =
          where & kMixedArrays || !inner_.holds((where & ~kClassBits) + first, kOwnQueries);
      const auto describe = [&] {
        return Tiles::gradient_tile(job_, tile(), step, stats, where, first_key(), first, is_edge,
                                    true);
      };
      Policy(job_).make_gradients(p, ds, step.constants, describe,
                                  Products{*this, p, ds, end_the_step}, [&] {
                                    rounded_p.assign(p);
                                    if (Policy::Logits::kMayHide) rounded_p.pin();
                                  });
    }

    JF_DEVICE void start_dq(Dq& dq, const DqStep& step) const {
      const auto& d_scores = shared_.exchanged[step.exchange.stage()][0];
      if constexpr (kPairsKeys) {
        shared_.pair.start_dq(dq, shared_, d_scores, shared_.key[0], group_, step.exchange);
      } else {
        wait_for_exchange(step);
        sm90::start_product<kKeys>(dq, d_scores.columns_from(Traits::dq_row(group_)),
                                   shared_.key[0].columns_from(Traits::dq_column(group_)));
      }
    }

    // Waits for the previous step's dQ, which frees the other block's dS.
    JF_DEVICE void finish_dq(Dq& dq) const {
      sm90::finish_products<0>(dq);
      if constexpr (kPairsKeys) shared_.pair.release(previous_.exchange);
    }

    JF_DEVICE void add_dq(const Dq& dq, const DqStep& step, const KeyTile& tile) {
      if constexpr (Traits::kStoresDq) {
        store_dq(dq, step.dq, tile.scale);
      } else if constexpr (kPairsKeys) {
        shared_.pair.add(dq, job_.workspace, step.dq, group_);
      } else {
        const int warp = uniform(threadIdx.x / kWarpSize - 4);
        adder_.add(dq, shared_.dq[warp], step.dq, Block::own_part() * kConsumerWarps + warp,
                   tile.index, step.after);
      }
    }

    JF_DEVICE void store_dq(const Dq& dq, DqPlace place, float scale) const {
      const AttentionShape& shape = inputs().shape;
      const int row = Traits::dq_row(group_), column = Traits::dq_column(group_);
      T* const first = job_.workspace.template d_query_at<T>(job_.params, place, row) + column;
      store_rows<T>(
          dq, {scale, scale},
          {first, job_.params.d_query_stride(), place.rows - row, shape.head_size - column});
      __syncwarp();
    }

    template <typename Gradient>
    JF_DEVICE void write(const KeyTile& tile, const Gradient& sums, bool is_dv,
                         float factor) const {
      const int column = Block::own_part() * kPartColumns + own_column(sums);
      Tiles::with_target(job_, tile, is_dv, own_key(), column,
                         [&](const auto& target) { store_rows(sums, {factor, factor}, target); });
    }

    const Job& job_;
    Shared& shared_;
    const int group_;
    DqAdder<typename Block::Whole> adder_;
    sm90::Cursor<1> key_at_;
    sm90::Cursor<kQueryStages> query_at_;
    sm90::Cursor<kOutputStages> d_output_at_;
    ColumnPair::Place pair_at_;
    int steps_left_;
    DqStep step_;
    DqStep previous_;
    Span inner_;  // the queries that need no mask, for all of the warpgroup's keys
    Dk dk_;
    Dv dv_;
  };
};

}  // namespace jax_fused::hopper
