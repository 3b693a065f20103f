// A ring of buffers that one producer fills and several warps read.
#pragma once

#include "kernels/sm90/mbarrier.cuh"
#include "kernels/sm90/tma.cuh"
#include "kernels/sm90/warpgroup.cuh"

namespace jax_fused::sm90 {

// One thread's place in a ring.
template <int kStages>
struct Cursor {
  uint32_t count = 0;  // modulo two laps

  JF_DEVICE int stage() const {
    return kStages & (kStages - 1) ? (count < kStages ? count : count - kStages) : count % kStages;
  }
  JF_DEVICE uint32_t parity() const {
    return kStages & (kStages - 1) ? count >= kStages : count / kStages % 2;
  }
  JF_DEVICE void advance() {
    ++count;
    if (kStages & (kStages - 1) && count == 2 * kStages) count = 0;
  }

  // Up to a lap back. Before the start, this gives a parity that a new barrier counts as ended.
  JF_DEVICE Cursor behind(uint32_t stages) const {
    return {count - stages + (count < stages ? 2 * kStages : 0)};
  }
};

// Who reads a stage. The tensor cores read for a whole warp, so one lane can say that they have.
enum class Readers { kTensorCores, kLanes };

template <int kStages, Readers kReaders = Readers::kTensorCores>
class Pipeline {
 public:
  using Place = Cursor<kStages>;

  JF_DEVICE void init(int reading_warps, int writing_arrivals = 1) {
    for (int stage = 0; stage < kStages; ++stage) {
      full_[stage].init(writing_arrivals);
      empty_[stage].init(reading_warps * (kReaders == Readers::kLanes ? kWarpSize : 1));
    }
  }

  // For the producer. On the first lap, the phase "before the first" counts as ended.
  JF_DEVICE void wait_empty(Place at) { empty_[at.stage()].wait(at.parity() ^ 1); }

  // For one thread of the producer. Returns the barrier on which the copies count their bytes.
  JF_DEVICE Mbarrier& expect(Place at, int bytes) {
    full_[at.stage()].arrive_expecting(bytes);
    return full_[at.stage()];
  }

  // For a producer that arrives by itself.
  JF_DEVICE Mbarrier& full(Place at) { return full_[at.stage()]; }

  JF_DEVICE void wait_full(Place at) { full_[at.stage()].wait(at.parity()); }

  JF_DEVICE bool is_full(Place at) { return full_[at.stage()].test(at.parity()); }

  // For each reading warp, once it has finished with the stage.
  JF_DEVICE void release(Place at) {
    if (kReaders == Readers::kLanes || elect_one()) empty_[at.stage()].arrive();
  }

  // The same for a stage that another block of the cluster fills.
  JF_DEVICE void release_in(int block, Place at) {
    static_assert(kReaders == Readers::kTensorCores);
    if (elect_one()) empty_[at.stage()].arrive_in(block);
  }

  // Releases a stage that the lanes have read themselves, and that the TMA will overwrite. A
  // barrier alone doesn't order ordinary loads before the TMA's stores.
  JF_DEVICE void release_after_loads(Place at) {
    fence_shared_proxies();
    __syncwarp();
    release(at);
  }

 private:
  Mbarrier full_[kStages];
  Mbarrier empty_[kStages];
};

}  // namespace jax_fused::sm90
