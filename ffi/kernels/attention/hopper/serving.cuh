// The main serving kernel on Hopper; serving/params.h has the outline. Each consumer warpgroup
// takes 64 of an item's rows past its keys:
//
//   S = Q K^T;  P = online softmax of the policy's logits of S;  O = O * correction + P V
//
// For wide heads each takes half of the same rows' columns of O, and the first makes P for both.
#pragma once

#include "kernels/attention/hopper/serving_block.cuh"
#include "kernels/attention/rows/group_rows.cuh"
#include "kernels/attention/serving/main_kernel.cuh"
#include "kernels/sm90/tma.cuh"

namespace jax_fused::hopper {

template <typename T, typename Traits, typename Policy>
struct Serving : ServingBlock<T, Traits, Policy> {
  using Block = ServingBlock<T, Traits, Policy>;
  using Block::kKeys;
  using typename Block::Cursor;
  using typename Block::Job;
  using typename Block::Shared;

  static constexpr int kThreads = hopper::kThreads;

  static JF_DEVICE void run(const Job& job) {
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
      for (uint32_t count = 0;; ++count) {
        // An item's description comes with its first slot.
        shared_.ring.wait_full(at_);
        const serving::Item& item = shared_.items[count % Block::kDescriptions];
        const int rows = uniform(item.rows);
        if (rows == 0) return;
        if (Block::has_few_rows(job_, rows)) {
          if constexpr (Block::kHasFewRows) take_few_rows(item);
          continue;
        }
        if (rows <= first_row()) {
          pass_over_item();
          continue;
        }
        takes_turns_ = rows > kGroupRows;
        load_queries(item);
        Rows own(job_, item, first_row());
        output_ = {};
        if constexpr (Traits::kIsWide) {
          group_ == 0 ? lead_steps(own) : follow_steps(own);
        } else {
          take_steps_overlapped(own);
        }
        own.template spoil_if_pages_miss<Traits, decltype(output_)>();
        own.write(output_, first_column());
        __syncwarp();
      }
    }

   private:
    using Rows = serving::ItemRows<T, Policy, Job>;

    JF_DEVICE int first_row() const { return Traits::kIsWide ? 0 : group_ * kGroupRows; }
    JF_DEVICE int first_column() const {
      return Traits::kIsWide ? group_ * Traits::kOwnColumns : 0;
    }

    JF_DEVICE Cursor take_slot() {
      const Cursor at = at_;
      at_.advance();
      shared_.ring.wait_full(at);
      return at;
    }

    JF_DEVICE serving::KeyBlock step_in(Cursor at) const {
      const serving::KeyBlock step = shared_.steps[at.stage()];
      return {uniform(step.key), uniform(step.flags)};
    }

    JF_DEVICE void take_few_rows(const serving::Item& item) {
      const auto take_narrow_slot = [&] {
        const Cursor at = take_slot();
        shared_.narrow[at.stage()].wait(at.parity());
        return at;
      };
      typename Block::Few few(job_, item, uniform(4 * group_ + sm90::warp_in_group()));
      for (bool is_last = false; !is_last;) {
        const Cursor keys = take_narrow_slot();
        const serving::KeyBlock step = step_in(keys);
        is_last = step.is_last();
        few.take_keys(shared_.slots[keys.stage()], step,
                      [&] { shared_.ring.release_after_loads(keys); });
        const Cursor values = take_narrow_slot();
        few.take_values(shared_.slots[values.stage()],
                        [&] { shared_.ring.release_after_loads(values); });
      }
      few.template spoil_if_pages_miss<Traits>();
      few.write(shared_.few_outputs, shared_.few_residuals,
                [] { sm90::meet<kConsumerWarps * kWarpSize>(Block::kMergeBarrier); });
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

    JF_DEVICE void load_queries(const serving::Item& item) {
      constexpr int kOwnRows = Traits::kRows / kConsumerWarps;
      const auto meet_readers = [&] {
        sm90::meet<Traits::kColumnParts * sm90::kWarpgroupSize>(Block::kFirstQueryBarrier +
                                                                (Traits::kIsWide ? 0 : group_));
      };
      const int first = (4 * group_ + sm90::warp_in_group()) * kOwnRows;
      meet_readers();
      serving::WarpCopy<T, Traits::kRows, Traits::kHeadSize, kOwnRows>(&shared_.query, first)
          .start(serving::query_rows<T>(job_, item, first), false);
      sm80::commit_copies();
      sm80::wait_copies<0>();
      sm90::fence_shared_proxies();
      meet_readers();
    }

    // The warpgroups start their products in turns, so that one's softmax overlaps the other's.
    // The fence for the producer's stores is here, as there it could wait for later copies.
    template <typename Start>
    JF_DEVICE void in_turn(Start start) {
      sm90::fence_shared_proxies();
      if (takes_turns_) ping_pong_.wait();
      start();
      if (takes_turns_) ping_pong_.pass();
    }

    JF_DEVICE void start_scores(Cursor keys) {
      sm90::start_product<Traits::kHeadSize>(scores_, shared_.query.rows_from(first_row()),
                                             shared_.slots[keys.stage()].rows_from(0));
    }

    JF_DEVICE void start_output(Cursor values) {
      sm90::start_product(output_, weights_.rounded,
                          shared_.slots[values.stage()].columns_from(first_column()), true);
    }

    JF_DEVICE void correct_output() {
      if (weights_.correction.is_needed) weights_.correction.apply(output_);
    }

    JF_DEVICE void add_output(Cursor values) {
      sm90::fence_shared_proxies();
      start_output(values);
      sm90::finish_products<0>(output_);
      shared_.ring.release(values);
    }

    // With only two slots, holding one step's values during the next step's scores would leave
    // none to load into. weigh(keys, step, release_keys) sets the weights.
    template <typename Weigh>
    JF_DEVICE void take_steps_in_order(Weigh weigh) {
      const bool shares_slots = Block::shares_slots(job_);
      for (bool is_last = false; !is_last;) {
        const Cursor keys = take_slot();
        const serving::KeyBlock step = step_in(keys);
        is_last = step.is_last();
        weigh(keys, step, [&] {
          if (!shares_slots) shared_.ring.release(keys);
        });
        correct_output();
        add_output(shares_slots ? keys : take_slot());
      }
    }

    JF_DEVICE void lead_steps(Rows& rows) {
      take_steps_in_order([&](Cursor keys, serving::KeyBlock step, auto release_keys) {
        sm90::fence_shared_proxies();
        start_scores(keys);
        sm90::finish_products<0>(scores_);
        release_keys();
        rows.make_logits(scores_, step);
        weights_.correction = rows.weigh(scores_, weights_.rounded);
        shared_.handoff.give(weights_, ping_pong_);
      });
      shared_.handoff.give(rows.softmax(), ping_pong_);
    }

    JF_DEVICE void follow_steps(Rows& rows) {
      take_steps_in_order([&](Cursor, serving::KeyBlock, auto release_keys) {
        release_keys();
        shared_.handoff.take(weights_, ping_pong_);
        weights_.correction.is_needed = uniform(weights_.correction.is_needed);
      });
      shared_.handoff.take(rows.softmax(), ping_pong_);
    }

    // A step's scores start together with the previous step's output.
    JF_DEVICE void take_steps_overlapped(Rows& rows) {
      const Cursor first = take_slot();
      in_turn([&] { start_scores(first); });
      serving::KeyBlock step = step_in(first);
      sm90::finish_products<0>(scores_);
      shared_.ring.release(first);
      rows.make_logits(scores_, step);
      rows.weigh(scores_, weights_.rounded);
      while (!step.is_last()) {
        const Cursor values = take_slot(), keys = take_slot();
        in_turn([&] {
          start_scores(keys);
          start_output(values);
        });
        step = step_in(keys);
        sm90::finish_products<1>(scores_);
        shared_.ring.release(keys);
        rows.make_logits(scores_, step);
        sm90::finish_products<0>(output_, scores_);
        shared_.ring.release(values);
        weights_.correction = rows.weigh(scores_, weights_.rounded);
        correct_output();
      }
      add_output(take_slot());
    }

    const Job& job_;
    Shared& shared_;
    const int group_;
    const sm90::PingPong<kConsumerGroups> ping_pong_;
    Cursor at_;
    bool takes_turns_;
    sm90::Accumulator<kKeys> scores_;
    typename Block::Weights weights_;
    sm90::Accumulator<Traits::kOwnColumns> output_;
  };
};

}  // namespace jax_fused::hopper
