// The main serving kernel on Hopper: its shared memory and its producer. serving.cuh has the
// consumers.
//
// A whole warpgroup loads. The TMA takes the steps whose keys some row each sees, in boxes of up to
// a page. Other steps and small pages go row by row with cp.async. Float8 is then widened in place.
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
  enum Flag : int {
    kIsEdge = kClassBits + 1,
    kIsLast = 2 * kIsEdge,
    kIsPlain = 4 * kIsEdge,  // Its logits are its scaled scores, and none is hidden.
    kIsBoxed = 8 * kIsEdge,  // The TMA loads it.
  };

  int key;
  int flags;  // a TileClass and any Flags

  JF_DEVICE bool is_edge() const { return flags & kIsEdge; }
  JF_DEVICE bool is_last() const { return flags & kIsLast; }
  JF_DEVICE bool is_plain() const { return flags & kIsPlain; }
  JF_DEVICE bool is_boxed() const { return flags & kIsBoxed; }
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
  static constexpr int kDescriptions = Traits::kIsWide ? 4 : Traits::kSlots > 6 ? 16 : 8;
  static_assert(kDescriptions >= Traits::kSlots + 2);

  // Named barriers. Those before them are the block's and the ping-pong's.
  static constexpr int kProducerBarrier = 1 + kConsumerGroups;
  static constexpr int kMergeBarrier = kProducerBarrier + 1;
  static constexpr int kFirstQueryBarrier = kMergeBarrier + 1;

  // An item of few float8 rows is widened in registers, by all consumer warps.
  static constexpr bool kHasFewRows = Traits::kLargerSize <= 128;
  using Factors = Float8Factors<T, typename Rows::Types::Input, lesser(Traits::kLargerSize, 128)>;
  using Few = portable::FewRows<Rows, typename Factors::Output, kConsumerWarps, kWarpRows / 2>;

  // Float8 leaves a slot's second slab free until it is widened.
  static constexpr bool kHasSpareSlab = Traits::kLargerSize > sm90::kSlabColumns;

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
    alignas(8) float scales[kHasSpareSlab ? 1 : Traits::kSlots * kKeys];
    Item items[kDescriptions];
    KeyBlock steps[Traits::kSlots];  // with each slot
    sm90::Pipeline<Traits::kSlots, sm90::Readers::kLanes> ring;
    sm90::Mbarrier narrow[Traits::kSlots];  // Each tells that a slot's float8 has landed.
    SpoiltTiles<Rows, kConsumerWarps, 4> spoilt;
  };
  static_assert(sizeof(Shared) <= kMaxSharedBytes);

  // The scale of one of a slot's rows. It lies among the rows of the warp that widens it.
  static JF_DEVICE float* scale_of(Shared& shared, Cursor at, uint32_t row) {
    if constexpr (kHasSpareSlab) {
      const uint32_t within = row % Traits::kWarpKeys;
      return reinterpret_cast<float*>(shared.slots[at.stage()].slabs[1][row - within]) + within;
    }
    return shared.scales + at.stage() * kKeys + row;
  }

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
    static constexpr int kRunBoxRows = 16;  // the fewest that a box has in a run
    static constexpr int kRunBoxes = kOwnKeys / kRunBoxRows;
    static constexpr bool kHasRuns = Job::kStepsInOrder && !Rows::Policy::Mask::kHasRule;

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
      // The tensor cores keep shared memory busy, so what each step needs is read from it only
      // once.
      const KeySource keys = item.keys;
      const Span inner = item.inner;
      // Float8 asks for half the bytes, and tiles that share their keys mostly find them in L2.
      const bool is_throttled = !kIsFloat8 && item.is_only_tile;
      const bool takes_runs = !is_throttled && !is_for_few_rows_ && job_.box_rows >= kRunBoxRows &&
                              !Place::is_scaled(inputs());
      StepWalker walker = Rows::walk(item);
      const auto look_up = [&](int step) {
        const int key = (step & ~kClassBits) + own_row();
        return step == 0 ? Place() : Place(inputs(), keys, Rows::position(job_, item, key));
      };
      int next = Rows::next_step(job_, item, walker);
      Place next_place = look_up(next);
      do {
        if constexpr (kHasRuns) {
          // The last step asks for the next item, and so is no part of a run.
          const int first = next / kKeys, end = lesser(inner.end / kKeys, walker.end() - 1);
          if (takes_runs && end - first > 1 && first * kKeys >= inner.begin) {
            load_run<kIsFloat8>(item, keys, {first, end});
            walker.skip(end - first - 1);
            next_place = look_up(next = Rows::next_step(job_, item, walker));
            __syncwarp();  // Without it, ptxas gives up the uniform registers in the whole kernel.
          }
        }
        KeyBlock step = describe_step(next, keys.seen, inner);
        const Place place = next_place;
        if (place.is_missing(inputs())) item.misses_pages = true;
        if ((next = Rows::next_step(job_, item, walker)) == 0) {
          step.flags |= KeyBlock::kIsLast;
          ask();
        }
        start_loading<false, kIsFloat8>(place, keys, step, is_throttled);
        next_place = look_up(next);
        if (kIsFloat8) {
          pass_on([&] {
            // With no slot to spare, the next load can start only when it is needed.
            if (Traits::kWideningLag == 0)
              next_place.template rows<false>(inputs(), keys).prefetch();
          });
        }
        if (shares_slots(job_)) continue;
        start_loading<true, kIsFloat8>(place, keys, step, is_throttled);
        if (kIsFloat8) pass_on([] {});
      } while (next != 0);
    }

    // Steps that follow one another and that all rows see whole, which are most of a prefill's. A
    // lone warp takes long over every instruction, so these have few: the lanes look up the boxes
    // of many steps at once.
    template <bool kIsFloat8>
    JF_DEVICE void load_run(Item& item, const KeySource& keys, Span steps) {
      const int flags = describe_step(kVisible, {0, kKeys}, {0, kKeys}).flags;
      Place place;
#pragma unroll 1
      for (int step = steps.begin, lane = kWarpSize; step < steps.end; ++step, lane += kRunBoxes) {
        if (lane == kWarpSize) {
          const int own = lesser(step + lane_index() / kRunBoxes, steps.end - 1);
          place = {inputs(), keys,
                   own * kKeys + warp_ * kOwnKeys + lane_index() % kRunBoxes * kRunBoxRows};
          if (place.is_missing(inputs())) item.misses_pages = true;
          lane = 0;
        }
        load_in_run<false, kIsFloat8>(place, keys, {step * kKeys, flags}, lane);
        if (!shares_slots(job_))
          load_in_run<true, kIsFloat8>(place, keys, {step * kKeys, flags}, lane);
      }
    }

    // The step's boxes are those that the lanes from `lane` on have looked up.
    template <bool kValues, bool kIsFloat8>
    JF_DEVICE void load_in_run(const Place& place, const KeySource& keys, KeyBlock step, int lane) {
      constexpr int kColumns = kValues ? Traits::kValueSize : Traits::kHeadSize;
      const CUtensorMap& map = kValues ? job_.values : job_.keys;
      const int token = place.template token<kValues>(inputs(), keys);
      const int first = __shfl_sync(~0u, token, lane);
      const int second = __shfl_sync(~0u, token, lesser(lane + 1, kWarpSize - 1));
      shared_.ring.wait_empty(at_);
      if (sm90::elect_one()) {
        if (warp_ == 0) announce(step);
        sm90::Mbarrier& barrier = barrier_of<kIsFloat8>();
        expect_boxes<kColumns, kIsFloat8>(barrier);
        load_box<kColumns, kIsFloat8>(map, 0, first, keys.head, barrier);
        if (kRunBoxes > 1 && job_.box_rows < kOwnKeys)
          load_box<kColumns, kIsFloat8>(map, kRunBoxRows, second, keys.head, barrier);
        // With no slot to spare, the next step's load can start only when it is needed.
        if constexpr (kIsFloat8 && Traits::kWideningLag == 0) {
          static_assert(kRunBoxes == 1);
#pragma unroll
          for (int slab = 0; slab < kColumns / sm90::kSlabColumns; slab += 2)
            sm90::prefetch_box(map, {slab * sm90::kSlabColumns, second, keys.head, 0});
        }
      }
      __syncwarp();
      at_.advance();
      if (kIsFloat8 && ++narrow_slots_ > Traits::kWideningLag) widen_oldest<false>([] {});
    }

    JF_DEVICE int own_row() const { return warp_ * kOwnKeys + lane_index() % kOwnKeys; }

    JF_DEVICE KeyBlock describe_step(int step, Span seen, Span inner) const {
      const int key = step & ~kClassBits;
      const bool is_mixed = step == 0 || step & Rows::kMaps;
      const bool is_edge = is_mixed || !inner.holds(key, kKeys);
      const bool is_plain = !is_edge && Rows::is_plain(job_, step);
      // A box may bring keys that some rows don't see, but none that no row does.
      const bool is_boxed =
          job_.box_rows > 0 && (!is_edge || (!is_mixed && seen.holds(key, kKeys)));
      return {key, (step & kClassBits) | is_edge * KeyBlock::kIsEdge |
                       is_plain * KeyBlock::kIsPlain | is_boxed * KeyBlock::kIsBoxed};
    }

    JF_DEVICE void announce(KeyBlock step) {
      shared_.steps[at_.stage()] = step;
      shared_.ring.full(at_).arrive();
    }

    template <bool kIsFloat8>
    JF_DEVICE sm90::Mbarrier& barrier_of() {
      return kIsFloat8 ? shared_.narrow[at_.stage()] : shared_.ring.full(at_);
    }

    JF_DEVICE void claim_slot(KeyBlock step) {
      shared_.ring.wait_empty(at_);
      if (thread_index() == 0) announce(step);
      __syncwarp();
    }

    template <bool kValues, bool kIsFloat8>
    JF_DEVICE void start_loading(const Place& place, const KeySource& keys, KeyBlock step,
                                 bool is_throttled) {
      constexpr int kColumns = kValues ? Traits::kValueSize : Traits::kHeadSize;
      claim_slot(step);
      if (is_throttled) shared_.ring.wait_full(at_.behind(job_.slots_in_flight));
      sm90::Mbarrier& barrier = barrier_of<kIsFloat8>();
      if (kIsFloat8 && Place::is_scaled(inputs())) {
        const SourceRows rows = place.template rows<kValues>(inputs(), keys);
        float* const scale = scale_of(shared_, at_, own_row());
        if (lane_index() < kOwnKeys)
          sm80::start_copy(scale, rows.scales + greater(rows.own, 0), rows.own >= 0);
        barrier.await_copies();
        __syncwarp();
      }
      if (step.is_boxed()) {
        load_boxes<kColumns, kIsFloat8>(kValues ? job_.values : job_.keys,
                                        place.template token<kValues>(inputs(), keys), keys.head,
                                        barrier);
      } else {
        copy_to<kColumns>(at_).start(place.template rows<kValues>(inputs(), keys), kIsFloat8);
        barrier.arrive_after_copies();
      }
      at_.advance();
    }

    // After a load of float8. `meanwhile` runs between a slot's landing and its widening.
    template <typename Meanwhile>
    JF_DEVICE void pass_on(Meanwhile meanwhile) {
      if (is_for_few_rows_) {
        shared_.ring.full(at_.behind(1)).arrive();
      } else if (++narrow_slots_ > Traits::kWideningLag) {
        widen_oldest(meanwhile);
      }
    }

    // These two are for one lane, which stands for its warp.
    template <int kColumns, bool kIsFloat8>
    static JF_DEVICE void expect_boxes(sm90::Mbarrier& barrier) {
      constexpr int kSlabs = ceil_div(kColumns / sm90::kSlabColumns, kIsFloat8 ? 2 : 1);
      barrier.arrive_expecting(kSlabs * kOwnKeys * sm90::kSlabRowBytes);
      barrier.arrive(kWarpSize - 1);
    }

    // Columns beyond the head's size lie outside the map, and become zeros. Float8 lands where a
    // WarpCopy would put it.
    template <int kColumns, bool kIsFloat8>
    JF_DEVICE void load_box(const CUtensorMap& map, int row, int token, int head,
                            sm90::Mbarrier& barrier) {
#pragma unroll
      for (int slab = 0; slab < kColumns / sm90::kSlabColumns; slab += kIsFloat8 ? 2 : 1) {
        sm90::load_box(shared_.slots[at_.stage()].slabs[slab][warp_ * kOwnKeys + row], map,
                       {slab * sm90::kSlabColumns, token, head, 0}, barrier);
      }
    }

    template <int kColumns, bool kIsFloat8>
    JF_DEVICE void load_boxes(const CUtensorMap& map, int own_token, int head,
                              sm90::Mbarrier& barrier) {
      if (sm90::elect_one()) expect_boxes<kColumns, kIsFloat8>(barrier);
#pragma unroll 1
      for (int done = 0; done < kOwnKeys; done += job_.box_rows) {
        const int token = __shfl_sync(~0u, own_token, done);
        if (sm90::elect_one()) load_box<kColumns, kIsFloat8>(map, done, token, head, barrier);
      }
      __syncwarp();
    }

    template <bool kMayBeScaled = true, typename Meanwhile>
    JF_DEVICE void widen_oldest(Meanwhile meanwhile) {
      const Cursor oldest = at_.behind(narrow_slots_--);
      shared_.narrow[oldest.stage()].wait(oldest.parity());
      meanwhile();
      const auto copy = copy_to<Traits::kLargerSize>(oldest);
      const bool is_scaled = kMayBeScaled && Place::is_scaled(inputs());
      is_scaled ? copy.settle_scaled(*scale_of(shared_, oldest, own_row())) : copy.settle(true);
      shared_.ring.full(oldest).arrive();
    }

    JF_DEVICE void widen_all() {
#pragma unroll 1
      while (narrow_slots_ > 0) widen_oldest([] {});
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
