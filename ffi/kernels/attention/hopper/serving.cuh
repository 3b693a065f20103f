// The main serving kernel on Hopper; serving/params.h has the outline. Each consumer warpgroup
// takes 64 of an item's rows past its keys, or for wide heads half of the same rows' columns:
//
//   S = Q K^T;  P = online softmax of the policy's logits of S;  O = O * correction + P V
#pragma once

#include "kernels/attention/hopper/serving_block.cuh"
#include "kernels/attention/serving/item_rows.cuh"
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
        if (rows <= first_row()) {
          pass_over_item();
          continue;
        }
        takes_turns_ = Traits::kIsWide || rows > kGroupRows;
        load_queries(item);
        Rows own(job_, item, first_row());
        output_ = {};
        if constexpr (Traits::kIsWide) {
          take_steps_in_order(own);
        } else {
          take_steps_overlapped(own);
        }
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

    JF_DEVICE serving::Step step_in(Cursor at) const {
      const serving::Step step = shared_.steps[at.stage()];
      return {uniform(step.key), uniform(step.flags)};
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
      sm90::publish_shared_stores();
      meet_readers();
    }

    // The warpgroups start their products in turns, so that one's softmax overlaps the other's.
    // The fence for the producer's stores is here, as there it could wait for later copies.
    template <typename Start>
    JF_DEVICE void in_turn(Start start) {
      sm90::publish_shared_stores();
      if (takes_turns_) ping_pong_.wait();
      start();
      if (takes_turns_) ping_pong_.pass();
    }

    JF_DEVICE void start_scores(Cursor keys) {
      sm90::start_product<Traits::kHeadSize>(scores_, shared_.query.rows_from(first_row()),
                                             shared_.slots[keys.stage()].rows_from(0));
    }

    JF_DEVICE void start_output(Cursor values) {
      sm90::start_product(output_, weights_,
                          shared_.slots[values.stage()].columns_from(first_column()), true);
    }

    JF_DEVICE void add_output(Cursor values) {
      sm90::publish_shared_stores();
      start_output(values);
      sm90::finish_products<0>(output_);
      shared_.ring.release(values);
    }

    // With only two slots, holding one step's values during the next step's scores would leave
    // none to load into.
    JF_DEVICE void take_steps_in_order(Rows& rows) {
      const bool shares_slots = Block::shares_slots(job_);
      for (bool is_last = false; !is_last;) {
        const Cursor keys = take_slot();
        in_turn([&] { start_scores(keys); });
        const serving::Step step = step_in(keys);
        is_last = step.is_last();
        sm90::finish_products<0>(scores_);
        if (!shares_slots) shared_.ring.release(keys);
        const auto correction = rows.absorb(scores_, step);
        if (correction.is_needed) correction.apply(output_);
        weights_.assign(scores_);
        add_output(shares_slots ? keys : take_slot());
      }
    }

    // A step's softmax overlaps the previous step's output.
    JF_DEVICE void take_steps_overlapped(Rows& rows) {
      const Cursor first = take_slot();
      in_turn([&] { start_scores(first); });
      serving::Step step = step_in(first);
      sm90::finish_products<0>(scores_);
      shared_.ring.release(first);
      rows.absorb(scores_, step);
      weights_.assign(scores_);
      while (!step.is_last()) {
        const Cursor values = take_slot(), keys = take_slot();
        in_turn([&] {
          start_scores(keys);
          start_output(values);
        });
        step = step_in(keys);
        sm90::finish_products<1>(scores_);
        shared_.ring.release(keys);
        const auto correction = rows.absorb(scores_, step);
        scores_.pin();
        // This wait returns at once. Its loop keeps ptxas from moving the next ahead of the
        // softmax.
        shared_.ring.wait_full(values);
        sm90::finish_products<0>(output_, scores_);
        shared_.ring.release(values);
        if (correction.is_needed) correction.apply(output_);
        weights_.assign(scores_);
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
    sm90::Rounded<T, kKeys> weights_;
    sm90::Accumulator<Traits::kOwnColumns> output_;
  };
};

}  // namespace jax_fused::hopper
