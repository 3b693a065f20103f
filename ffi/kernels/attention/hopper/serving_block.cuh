// The main serving kernel on Hopper: its shared memory and its producer. serving.cuh has the
// consumers.
//
// The TMA can't follow a page table row by row, so a whole warpgroup loads with cp.async. Keys and
// values take turns in one ring of slots, and in a wide latent cache one slot is both.
#pragma once

#include "kernels/attention/hopper/traits.h"
#include "kernels/attention/serving/loader.cuh"
#include "kernels/attention/serving/traits.h"
#include "kernels/sm90/pipeline.cuh"
#include "kernels/sm90/tile.cuh"

namespace jax_fused::hopper {

template <typename T, typename Traits, typename Policy>
struct ServingBlock {
  using Job = WithOperands<serving::Work, typename Policy::Operands>;
  using Cursor = sm90::Cursor<Traits::kSlots>;

  static constexpr int kKeys = Traits::kKeys;
  // Each item takes a slot, so a description this far back is no longer read.
  static constexpr int kDescriptions = 16;
  static_assert(kDescriptions >= Traits::kSlots + 2);

  // Named barriers. Those before them are the block's and the ping-pong's.
  static constexpr int kProducerBarrier = 1 + kConsumerGroups;
  static constexpr int kFirstQueryBarrier = kProducerBarrier + 1;

  struct Shared {
    sm90::SharedTile<T, Traits::kRows, Traits::kHeadSize> query;
    sm90::SharedTile<T, kKeys, Traits::kLargerSize> slots[Traits::kSlots];
    serving::Item items[kDescriptions];
    serving::Step steps[Traits::kSlots];  // with each slot
    sm90::Pipeline<Traits::kSlots, sm90::Readers::kLanes> ring;
  };
  static_assert(sizeof(Shared) <= kMaxSharedBytes);

  static JF_DEVICE bool shares_slots(const Job& job) {
    return Traits::kIsWide && job.params.is_latent;
  }

  // Every thread of the producer arrives for its copies, and the first again for the step.
  static JF_DEVICE void set_up(Shared& shared) {
    shared.ring.init(kConsumerWarps, sm90::kWarpgroupSize + 1);
  }

  class Producer {
   public:
    JF_DEVICE Producer(const Job& job, Shared& shared, int warp)
        : job_(job), shared_(shared), warp_(warp) {}

    JF_DEVICE void run() {
      ask();
      for (uint32_t count = 0;; ++count) {
        serving::Item& item = shared_.items[count % kDescriptions];
        if (warp_ == 0) {
          const auto next = serving::describe_item<T, Traits, Policy>(job_, uniform(turn_));
          if (lane_index() == 0) item = next;
        }
        sm90::meet<sm90::kWarpgroupSize>(kProducerBarrier);
        if (item.rows == 0) break;
        load_item(item);
      }
      sm80::commit_copies();
      sm80::wait_copies<0>();
      for (; narrow_slots_ > 0; --narrow_slots_) widen_oldest();
      // An empty slot wakes the consumers, who then find the item of no rows.
      claim_slot({});
      shared_.ring.full(at_).arrive();
    }

   private:
    static constexpr int kOwnKeys = kKeys / 4;

    template <int kColumns>
    JF_DEVICE serving::WarpCopy<T, kKeys, kColumns, kOwnKeys> copy_to(Cursor at) const {
      return {&shared_.slots[at.stage()], warp_ * kOwnKeys};
    }

    JF_DEVICE void ask() {
      if (thread_index() == 0) turn_ = atomicAdd(job_.counter, 1);
    }

    JF_DEVICE void load_item(const serving::Item& item) {
      serving::ItemSteps<Traits, Policy, Job> steps(job_, item);
      const auto look_up = [&](serving::Step step) {
        return serving::PagedKey(job_, item, step, warp_ * kOwnKeys + lane_index() % kOwnKeys);
      };
      serving::Step next = steps.take();
      serving::PagedKey next_place = look_up(next);
      for (bool is_last = false; !is_last;) {
        const serving::Step step = next;
        const serving::PagedKey place = next_place;
        is_last = step.is_last();
        if (is_last) {
          ask();
        } else {
          next_place = look_up(next = steps.take());
        }
        feed<Traits::kHeadSize>(place.keys<T>(job_.params, item), step);
        if (!shares_slots(job_)) feed<Traits::kValueSize>(place.values<T>(job_.params, item), step);
      }
    }

    JF_DEVICE void claim_slot(serving::Step step) {
      shared_.ring.wait_empty(at_);
      if (thread_index() == 0) {
        shared_.steps[at_.stage()] = step;
        shared_.ring.full(at_).arrive();
      }
      __syncwarp();
    }

    template <int kColumns>
    JF_DEVICE void feed(const serving::SourceRows& rows, serving::Step step) {
      claim_slot(step);
      const bool is_float8 = job_.params.is_float8();
      copy_to<kColumns>(at_).start(rows, is_float8);
      if (!is_float8) {
        shared_.ring.full(at_).arrive_after_copies();
      } else {
        sm80::commit_copies();
        if (narrow_slots_ < Traits::kWideningLag) {
          ++narrow_slots_;
        } else {
          sm80::wait_copies<Traits::kWideningLag>();
          widen_oldest();
        }
      }
      at_.advance();
    }

    JF_DEVICE void widen_oldest() {
      copy_to<Traits::kLargerSize>(narrow_at_).settle(true);
      shared_.ring.full(narrow_at_).arrive();
      narrow_at_.advance();
    }

    const Job& job_;
    Shared& shared_;
    const int warp_;
    int turn_ = 0;
    Cursor at_;
    Cursor narrow_at_;  // the oldest slot that still holds float8
    int narrow_slots_ = 0;
  };
};

}  // namespace jax_fused::hopper
