// The main serving kernel on Hopper: its shared memory and its producer. serving.cuh has the
// consumers.
//
// A whole warpgroup loads. The TMA takes the steps whose keys are all seen, in boxes of up to a
// page. Other steps and small pages go row by row with cp.async. Float8 is then widened in place.
// Keys and values take turns in one ring of slots, and in a wide latent cache one slot is both.
#pragma once

#include "kernels/attention/hopper/handoff.cuh"
#include "kernels/attention/hopper/traits.h"
#include "kernels/attention/keys/float8_factors.cuh"
#include "kernels/attention/portable/few_rows.cuh"
#include "kernels/attention/work/step_items.cuh"
#include "kernels/sm90/pipeline.cuh"
#include "kernels/sm90/tile.cuh"
#include "kernels/sm90/tma.cuh"

namespace jax_fused::hopper {

template <typename Work>
struct WithKeyMaps : Work {
  sm90::TensorMap keys;
  sm90::TensorMap values;
  int box_rows;         // 0 if the TMA isn't used
  int slots_in_flight;  // the most that a sequence's only tile of rows asks for at a time
};

// One step of an item. An item that sees no key gets one hidden step, so that no loop needs a case
// for it.
struct alignas(8) KeyBlock {
  enum Flag : int { kIsEdge = kClassBits + 1, kIsLast = 2 * kIsEdge };

  int key;
  int flags;  // a TileClass and any Flags

  JF_DEVICE bool is_edge() const { return flags & kIsEdge; }
  JF_DEVICE bool is_last() const { return flags & kIsLast; }
};

template <typename Rows>
struct ServingBlock {
  using Traits = typename Rows::Traits;
  using T = typename Rows::Types::Product;
  using Item = typename Rows::Tile;
  using Place = typename Rows::Place;
  using Job = typename Rows::Job;
  using Cursor = sm90::Cursor<Traits::kSlots>;

  static constexpr int kKeys = Traits::kKeys;
  // Each item takes a slot, so a description this far back is no longer read.
  static constexpr int kDescriptions = Traits::kIsWide ? 4 : 16;
  static_assert(kDescriptions >= Traits::kSlots + 2);

  // Named barriers. Those before them are the block's and the ping-pong's.
  static constexpr int kProducerBarrier = 1 + kConsumerGroups;
  static constexpr int kMergeBarrier = kProducerBarrier + 1;
  static constexpr int kFirstQueryBarrier = kMergeBarrier + 1;

  // An item of few float8 rows is widened in registers, by all consumer warps.
  static constexpr bool kHasFewRows = Traits::kLargerSize <= 128;
  using Factors = Float8Factors<T, lesser(Traits::kLargerSize, 128)>;
  using Few = portable::FewRows<Rows, typename Factors::Output, kConsumerWarps, kWarpRows / 2>;

  struct Weights {
    sm90::Rounded<T, kKeys> rounded;
    Correction correction;
  };

  struct Shared {
    union {
      sm90::SharedTile<T, Traits::kQueries, Traits::kHeadSize> query;
      typename Few::Outputs few_outputs;
    };
    sm90::SharedTile<T, kKeys, Traits::kLargerSize> slots[Traits::kSlots];
    Handoff<Traits::kIsWide ? sizeof(Weights) : 0> handoff;
    std::conditional_t<kHasFewRows, typename Few::Notes, char> few_notes;
    Item items[kDescriptions];
    KeyBlock steps[Traits::kSlots];  // with each slot
    sm90::Pipeline<Traits::kSlots, sm90::Readers::kLanes> ring;
    sm90::Mbarrier narrow[Traits::kSlots];  // Each tells that a slot's float8 has landed.
    SpoiltTiles<Rows, kConsumerWarps, 4> spoilt;
  };
  static_assert(sizeof(Shared) <= kMaxSharedBytes);

  static JF_DEVICE bool shares_slots(const Job& job) {
    return Traits::kIsWide && job.params.inputs.is_latent();
  }

  static JF_DEVICE bool has_few_rows(const Job& job, int rows) {
    return kHasFewRows && Place::is_float8(job.params.inputs) && rows <= kWarpRows;
  }

  // Every thread of the producer arrives for its copies, and the first again for the step.
  static JF_DEVICE void set_up(Shared& shared) {
    shared.ring.init(kConsumerWarps, sm90::kWarpgroupSize + 1);
    for (sm90::Mbarrier& barrier : shared.narrow) barrier.init(sm90::kWarpgroupSize);
    sm90::Mbarrier::publish_inits();
  }

  class Producer {
   public:
    JF_DEVICE Producer(const Job& job, Shared& shared, int warp)
        : job_(job), shared_(shared), warp_(warp) {}

    JF_DEVICE void run() {
      ask();
      for (uint32_t count = 0;; ++count) {
        Item& item = shared_.items[count % kDescriptions];
        if (warp_ == 0) {
          const auto next = Job::template describe<Rows>(job_, uniform(turn_));
          if (lane_index() == 0) item = next;
        }
        sm90::meet<sm90::kWarpgroupSize>(kProducerBarrier);
        if (item.rows == 0) break;
        prefetch_queries(item);
        Place::is_float8(inputs()) ? load_item<true>(item) : load_item<false>(item);
      }
      widen_all();
      // An empty slot wakes the consumers, who then find the item of no rows.
      claim_slot({});
      shared_.ring.full(at_).arrive();
      // A thread's copies must not outlive it.
      sm80::commit_copies();
      sm80::wait_copies<0>();
    }

   private:
    static constexpr int kOwnKeys = Traits::kWarpKeys;

    JF_DEVICE const AttentionInputs& inputs() const { return job_.params.inputs; }

    template <int kColumns>
    JF_DEVICE auto copy_to(Cursor at) const {
      return gather<kOwnKeys, kColumns>(shared_.slots[at.stage()], warp_ * kOwnKeys);
    }

    JF_DEVICE void ask() {
      if (thread_index() == 0) turn_ = atomicAdd(job_.counter, 1);
    }

    // The consumers load them only once they have finished the item before.
    JF_DEVICE void prefetch_queries(const Item& item) const {
      if (const int first = warp_ * kWarpSize; first < item.rows)
        Rows::queries(job_, item, first).prefetch();
    }

    // Each type of page has its own loop, as every instruction here takes a turn from a consumer.
    template <bool kIsFloat8>
    JF_DEVICE void load_item(Item& item) {
      is_for_few_rows_ = kIsFloat8 && has_few_rows(job_, uniform(item.rows));
      if (is_for_few_rows_) widen_all();
      StepWalker walker = Rows::walk(item);
      const auto look_up = [&](int step) {
        const int key = (step & ~kClassBits) + warp_ * kOwnKeys + lane_index() % kOwnKeys;
        return step == 0 ? Place() : Place(inputs(), item.keys, Rows::position(job_, item, key));
      };
      int next = Rows::next_step(job_, item, walker);
      Place next_place = look_up(next);
      do {
        KeyBlock step = {next & ~kClassBits, next & kClassBits};
        if (next == 0 || next & Rows::kMaps || !item.inner.holds(step.key, kKeys))
          step.flags |= KeyBlock::kIsEdge;
        const Place place = next_place;
        if (place.is_missing(inputs())) item.misses_pages = true;
        next_place = look_up(next = Rows::next_step(job_, item, walker));
        if (next == 0) {
          step.flags |= KeyBlock::kIsLast;
          ask();
        }
        feed<false, kIsFloat8>(place, item, step);
        if (!shares_slots(job_)) feed<true, kIsFloat8>(place, item, step);
      } while (next != 0);
    }

    JF_DEVICE void claim_slot(KeyBlock step) {
      shared_.ring.wait_empty(at_);
      if (thread_index() == 0) {
        shared_.steps[at_.stage()] = step;
        shared_.ring.full(at_).arrive();
      }
      __syncwarp();
    }

    template <bool kValues, bool kIsFloat8>
    JF_DEVICE void feed(const Place& place, const Item& item, KeyBlock step) {
      constexpr int kColumns = kValues ? Traits::kValueSize : Traits::kHeadSize;
      claim_slot(step);
      // Float8 asks for half the bytes, and tiles that share their keys mostly find them in L2.
      if (!kIsFloat8 && item.is_only_tile) shared_.ring.wait_full(at_.behind(job_.slots_in_flight));
      sm90::Mbarrier& barrier = kIsFloat8 ? shared_.narrow[at_.stage()] : shared_.ring.full(at_);
      if (job_.box_rows > 0 && !step.is_edge()) {
        load_boxes<kColumns, kIsFloat8>(kValues ? job_.values : job_.keys,
                                        place.template row<kValues>(inputs(), item.keys),
                                        item.keys.head, barrier);
      } else {
        copy_to<kColumns>(at_).start(place.template rows<kValues>(inputs(), item.keys), kIsFloat8);
        barrier.arrive_after_copies();
      }
      at_.advance();
      if (!kIsFloat8) return;
      if (is_for_few_rows_) {
        shared_.ring.full(at_.behind(1)).arrive();
      } else if (++narrow_slots_ > Traits::kWideningLag) {
        widen_oldest();
      }
    }

    // Columns beyond the head's size lie outside the map, and become zeros. Float8 lands where a
    // WarpCopy would put it.
    template <int kColumns, bool kIsFloat8>
    JF_DEVICE void load_boxes(const CUtensorMap& map, int own_row, int head,
                              sm90::Mbarrier& barrier) {
      constexpr int kSlabs = kColumns / sm90::kSlabColumns;
      if (sm90::elect_one()) {
        const int slabs = kIsFloat8 ? ceil_div(kSlabs, 2) : kSlabs;
        barrier.arrive_expecting(slabs * kOwnKeys * sm90::kSlabRowBytes);
        barrier.arrive(kWarpSize - 1);
      }
#pragma unroll 1
      for (int done = 0; done < kOwnKeys; done += job_.box_rows) {
        const int row = __shfl_sync(~0u, own_row, done);
        if (!sm90::elect_one()) continue;
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          if (kIsFloat8 && slab % 2 == 1) continue;
          sm90::load_box(shared_.slots[at_.stage()].slabs[slab][warp_ * kOwnKeys + done], map,
                         {slab * sm90::kSlabColumns, row, head, 0}, barrier);
        }
      }
      __syncwarp();
    }

    JF_DEVICE void widen_oldest() {
      const Cursor oldest = at_.behind(narrow_slots_--);
      shared_.narrow[oldest.stage()].wait(oldest.parity());
      copy_to<Traits::kLargerSize>(oldest).settle(true);
      shared_.ring.full(oldest).arrive();
    }

    JF_DEVICE void widen_all() {
#pragma unroll 1
      while (narrow_slots_ > 0) widen_oldest();
    }

    const Job& job_;
    Shared& shared_;
    const int warp_;
    int turn_ = 0;
    Cursor at_;
    int narrow_slots_ = 0;  // The last so many still hold float8.
    bool is_for_few_rows_;
  };
};

}  // namespace jax_fused::hopper
