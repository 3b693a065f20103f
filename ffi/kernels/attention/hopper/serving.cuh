// The main serving kernel on Hopper; work/step.h has the outline. Each consumer warpgroup
// takes 64 of an item's rows past its keys:
//
//   S = Q K^T;  P = online softmax of the policy's logits of S;  O = O * correction + P V
//
// For wide heads each takes half of the same rows' columns of O, and the first makes P for both.
#pragma once

#include "kernels/attention/hopper/serving_block.cuh"

namespace jax_fused::hopper {

template <typename Rows>
struct ServingLoop : ServingBlock<Rows> {
  using Block = ServingBlock<Rows>;
  using Policy = typename Rows::Policy;
  using Block::kKeys;
  using typename Block::Cursor;
  using typename Block::Item;
  using typename Block::Job;
  using typename Block::Shared;
  using typename Block::Traits;

  static constexpr int kWarps = kThreads / kWarpSize;

  const Job& job;

  JF_DEVICE explicit ServingLoop(const Job& job) : job(job) {}

  JF_DEVICE void run() const {
    Shared& shared = shared_storage<Shared>();
    const int warp = uniform(threadIdx.x / kWarpSize);
    if (threadIdx.x == 0) Block::set_up(shared);
    __syncthreads();
    if (warp < 4) {
      sm90::shrink_registers<Traits::kProducerRegisters>();
      return typename Block::Producer(job, shared, warp).run();
    }
    // A block starts with 168 registers for each thread.
    sm90::grow_registers<(3 * 168 - Traits::kProducerRegisters) / kConsumerGroups>();
    Consumer(job, shared, warp / 4 - 1).run();
  }

  class Consumer {
   public:
    JF_DEVICE Consumer(const Job& job, Shared& shared, int group)
        : job_(job), shared_(shared), group_(group), ping_pong_(group) {}

    JF_DEVICE void run() {
      shared_.spoilt.clear();
      ask_for_queries(0);
      for (uint32_t count = 0;; ++count) {
        const Item& item = shared_.items[count % Block::kDescriptions];
        const int rows = uniform(item.rows);
        if (rows == 0) break;
        if (!has_own_rows(rows)) {
          if constexpr (Block::kHasFewRows) {
            Block::has_few_rows(job_, rows) ? take_few_rows(item) : pass_over_item();
          } else {
            pass_over_item();
          }
          ask_for_queries(count + 1);
          continue;
        }
        takes_turns_ = rows > kGroupRows;
        factor_ = item.factor;
        softmax_.clear();
        speculates_ = false;
        output_ = {};
        wait_for_queries();
        if constexpr (Traits::kIsWide) {
          group_ == 0 ? lead_steps(item) : follow_steps();
        } else {
          take_steps_overlapped(item);
        }
        // The next queries come while the results leave.
        ask_for_queries(count + 1);
        if (uniform(item.misses_pages))
          spoil_missing<Rows, Output::kWarps>(job_, item, first_row(), softmax_);
        const bool needs_redo = is_spoilt(checksum(softmax_, output_)) || is_blurred(item);
        Rows::write(job_, item, first_row(), first_column(), softmax_, output_);
        shared_.spoilt.add_if(needs_redo, job_, item, first_row(), first_column());
        __syncwarp();
      }
      shared_.spoilt.redo(job_, first_row(), first_column(), Traits::kOwnColumns,
                          [&](int turn) { return Job::template describe<Rows>(job_, turn); });
    }

   private:
    using Output = sm90::Accumulator<Traits::kOwnColumns>;

    using Weights = typename Block::Weights;
    using Input = typename Rows::Types::Input;

    // Widening float8 crowds shared memory, so its instance holds a part of the queries in
    // registers. A rule would need those.
    static constexpr bool kHoldsQueries = std::is_same_v<typename Block::T, f16> &&
                                          Traits::kLargerSize == 128 && !Policy::Mask::kHasRule &&
                                          !Policy::Logits::kHasRule && Job::kStepsInOrder;
    static constexpr int kHeldColumns = kHoldsQueries ? 96 : 0;

    // Each warp loads so many of an item's queries.
    static constexpr int kOwnRows = Traits::kQueries / kConsumerWarps;
    JF_DEVICE int first_own_row() const { return (4 * group_ + sm90::warp_in_group()) * kOwnRows; }

    // Queries that become float16 may be off by 2^-25, which only a huge scale shows in a logit.
    // Those that overflow spoil their rows by themselves.
    static JF_DEVICE bool is_blurred(const Item& item) {
      return !std::is_same_v<Input, typename Block::T> && fabsf(item.scale) > 4;
    }

    JF_DEVICE int first_row() const { return Traits::kIsWide ? 0 : group_ * kGroupRows; }
    JF_DEVICE int first_column() const {
      return Traits::kIsWide ? group_ * Traits::kOwnColumns : 0;
    }

    // Whether this warpgroup takes an item's rows through its own products.
    JF_DEVICE bool has_own_rows(int rows) const {
      return rows > first_row() && !Block::has_few_rows(job_, rows);
    }

    JF_DEVICE Cursor pass_slot() {
      const Cursor at = at_;
      at_.advance();
      return at;
    }

    JF_DEVICE Cursor take_slot() {
      const Cursor at = pass_slot();
      shared_.ring.wait_full(at);
      return at;
    }

    JF_DEVICE KeyBlock step_in(Cursor at) const {
      const KeyBlock step = shared_.steps[at.stage()];
      return {uniform(step.key), uniform(step.flags)};
    }

    JF_DEVICE void take_few_rows(const Item& item) {
      const auto take_narrow_slot = [&] {
        const Cursor at = take_slot();
        shared_.narrow[at.stage()].wait(at.parity());
        return at;
      };
      const int warp = uniform(4 * group_ + sm90::warp_in_group());
      const auto own_rows = [&](Cursor at) {
        return shared_.slots[at.stage()].slabs[0][warp * kWarpRows];
      };
      const auto meet = [] { sm90::meet<kConsumerWarps * kWarpSize>(Block::kMergeBarrier); };
      const typename Block::Factors factors(Rows::queries(job_, item, 0));
      // This lane's keys are two among the warp's first 8, and two among its last.
      const auto scales_in = [&](Cursor at, int half) {
        const int row = warp * kWarpRows + 8 * half + lane_index() % 4 * 2;
        return *reinterpret_cast<const float2*>(Block::scale_of(shared_, at, row));
      };
      const bool is_scaled = Block::Place::is_scaled(job_.params.inputs);
      typename Block::Few few(job_, item, warp);
      for (bool is_last = false; !is_last;) {
        const Cursor keys = take_narrow_slot();
        const KeyBlock step = step_in(keys);
        is_last = step.is_last();
        float2 scales[2] = {{1, 1}, {1, 1}};
        if (is_scaled) scales[0] = scales_in(keys, 0), scales[1] = scales_in(keys, 1);
        Sums<kWarpRows> scores = {};
        factors.add_scores(scores, own_rows(keys), [&] { shared_.ring.release_after_loads(keys); });
        scores.for_each(
            [&](float& score, int, int c) { score *= c % 2 ? scales[c / 2].y : scales[c / 2].x; });
        few.weigh(scores, step.key, step.flags, step.is_edge());
        const Cursor values = take_narrow_slot();
        const auto add_output = [&](auto... scales) {
          factors.add_output(
              few.output, sm80::rounded<typename Block::T>(&scores)(0, 0), own_rows(values),
              [&] { shared_.ring.release_after_loads(values); }, scales...);
        };
        is_scaled ? add_output(scales_in(values, 0), scales_in(values, 1)) : add_output();
      }
      const bool is_spoilt =
          few.write(uniform(item.misses_pages), shared_.few_outputs, shared_.few_notes, meet);
      // The parts lie where the next item's queries will.
      meet();
      shared_.spoilt.add_if(is_spoilt || is_blurred(item), job_, item, first_row(), 0);
      __syncwarp();
    }

    // For the warpgroup that has none of an item's rows.
    JF_DEVICE void pass_over_item() {
      for (bool is_last = false; !is_last;) {
        const Cursor keys = take_slot();
        is_last = step_in(keys).is_last();
        shared_.ring.release(keys);
        shared_.ring.release(take_slot());
      }
    }

    JF_DEVICE void meet_readers_of_queries() const {
      sm90::meet<Traits::kColumnParts * sm90::kWarpgroupSize>(Block::kFirstQueryBarrier +
                                                              (Traits::kIsWide ? 0 : group_));
    }

    // Waits for an item's description, which comes with its first slot.
    JF_DEVICE void ask_for_queries(uint32_t count) {
      shared_.ring.wait_full(at_);
      const Item& item = shared_.items[count % Block::kDescriptions];
      if (!has_own_rows(uniform(item.rows))) return;
      const int first = first_own_row();
      const SourceRows rows = Rows::queries(job_, item, first);
      meet_readers_of_queries();
      gather<kOwnRows>(shared_.query, first).start(rows);
      sm80::commit_copies();
    }

    JF_DEVICE void wait_for_queries() {
      sm80::wait_copies<0>();
      gather<kOwnRows>(shared_.query, first_own_row()).template settle_from<Input>();
      sm90::fence_shared_proxies();
      meet_readers_of_queries();
      if constexpr (kHeldColumns > 0) held_.load(shared_.query, first_row());
    }

    // The fence for the producer's stores is here, as there it could wait for later copies.
    JF_DEVICE void fence_stores(bool is_boxed) const {
      if (!is_boxed || Block::Place::is_float8(job_.params.inputs)) sm90::fence_shared_proxies();
    }

    // The warpgroups start their products in turns, so that one's softmax overlaps the other's.
    template <typename Start>
    JF_DEVICE void in_turn(Start start) {
      if (takes_turns_) ping_pong_.wait();
      start();
      if (takes_turns_) ping_pong_.pass();
    }

    JF_DEVICE void start_scores(Cursor keys) {
      sm90::start_product<Traits::kHeadSize>(scores_, held_, shared_.query.rows_from(first_row()),
                                             shared_.slots[keys.stage()].rows_from(0));
    }

    JF_DEVICE void start_output(Weights& weights, Cursor values) {
      sm90::start_product(output_, weights.rounded,
                          shared_.slots[values.stage()].columns_from(first_column()), true);
    }

    JF_DEVICE void make_logits(const Item& item, KeyBlock step) {
      if (!step.is_plain())
        Rows::make_logits(job_, item, first_row(), step.key, step.flags, step.is_edge(), scores_);
    }

    JF_DEVICE void weigh(Weights& weights) {
      weights.correction =
          Policy(job_).weigh(softmax_, scores_, factor_, weights.rounded, speculates_);
      if (Rows::kMayKeepRemainder && Rows::Epilogue::sums_rounded_weights(job_.params))
        softmax_.add_rounded(weights.rounded.row_sums());
    }

    JF_DEVICE void correct_output(const Weights& weights) {
      if (weights.correction.is_needed) weights.correction.apply(output_);
    }

    JF_DEVICE void add_output(Weights& weights, Cursor values) {
      sm90::fence_shared_proxies();
      start_output(weights, values);
      sm90::finish_products<0>(output_);
      shared_.ring.release(values);
    }

    // With only two slots, holding one step's values during the next step's scores would leave
    // none to load into. set_weights(keys, step, release_keys) makes the weights.
    template <typename SetWeights>
    JF_DEVICE void take_steps_in_order(SetWeights set_weights) {
      const bool shares_slots = Block::shares_slots(job_);
      for (bool is_last = false; !is_last;) {
        const Cursor keys = take_slot();
        const KeyBlock step = step_in(keys);
        is_last = step.is_last();
        set_weights(keys, step, [&] {
          if (!shares_slots) shared_.ring.release(keys);
        });
        correct_output(weights_);
        add_output(weights_, shares_slots ? keys : take_slot());
      }
    }

    JF_DEVICE void lead_steps(const Item& item) {
      take_steps_in_order([&](Cursor keys, KeyBlock step, auto release_keys) {
        sm90::fence_shared_proxies();
        start_scores(keys);
        sm90::finish_products<0>(scores_);
        release_keys();
        make_logits(item, step);
        weigh(weights_);
        shared_.handoff.give(weights_, ping_pong_);
      });
      shared_.handoff.give(softmax_, ping_pong_);
    }

    JF_DEVICE void follow_steps() {
      take_steps_in_order([&](Cursor, KeyBlock, auto release_keys) {
        release_keys();
        shared_.handoff.take(weights_, ping_pong_);
        weights_.correction.is_needed = uniform(weights_.correction.is_needed);
      });
      shared_.handoff.take(softmax_, ping_pong_);
    }

    // A step's scores start together with the previous step's output.
    JF_DEVICE void take_steps_overlapped(const Item& item) {
      const Cursor first = take_slot();
      KeyBlock step = step_in(first), next;
      fence_stores(step.is_boxed());
      in_turn([&] { start_scores(first); });
      sm90::finish_products<0>(scores_);
      shared_.ring.release(first);
      make_logits(item, step);
      weigh(weights_);
      bool is_ready = false;
      const auto open_next = [&](Cursor keys) {
        next = step_in(keys);
        fence_stores(step.is_boxed() && next.is_boxed());
      };
      const auto take_step = [&](Weights& last_weights, Weights& weights) {
        const Cursor values = pass_slot(), keys = pass_slot();
        if (!is_ready) {
          shared_.ring.wait_full(values);
          shared_.ring.wait_full(keys);
          open_next(keys);
        }
        in_turn([&] {
          start_scores(keys);
          start_output(last_weights, values);
        });
        step = next;
        // The wait for the scores hides a look at the next two slots.
        Cursor later_keys = at_;
        later_keys.advance();
        is_ready = __all_sync(~0u, shared_.ring.is_full(at_) & shared_.ring.is_full(later_keys));
        if (is_ready) open_next(later_keys);
        sm90::finish_products<1>(scores_);
        shared_.ring.release(keys);
        make_logits(item, step);
        if (Traits::kHoldsTwoWeights) weigh(weights);
        sm90::finish_products<0>(output_, scores_);
        shared_.ring.release(values);
        if (!Traits::kHoldsTwoWeights) weigh(weights);
        correct_output(weights);
      };
      while (!step.is_last()) {
        if constexpr (Traits::kHoldsTwoWeights) {
          Weights others;
          take_step(weights_, others);
          if (step.is_last()) return add_output(others, take_slot());
          take_step(others, weights_);
        } else {
          take_step(weights_, weights_);
        }
      }
      add_output(weights_, take_slot());
    }

    const Job& job_;
    Shared& shared_;
    const int group_;
    const sm90::PingPong<kConsumerGroups> ping_pong_;
    Cursor at_;
    bool takes_turns_;
    bool speculates_;
    float factor_;
    typename Rows::Softmax softmax_;
    sm90::Accumulator<kKeys> scores_;
    Weights weights_;
    Output output_;
    sm90::HeldColumns<typename Block::T, kHeldColumns> held_;
  };
};

template <typename Types, typename Traits, typename Policy>
using Serving = ServingLoop<GroupRows<Types, Traits, Policy, WithKeyMaps<serving::StepWork>>>;

}  // namespace jax_fused::hopper
