// Releases the semaphores of a warpgroup's ordered additions to dQ, from a spare warp. The fence
// that goes before a release takes hundreds of cycles, which a consumer can't spare.
#pragma once

#include "kernels/attention/backward/workspace.cuh"
#include "kernels/sm90/pipeline.cuh"

namespace jax_fused::hopper {

class ReleaseWarp {
  static constexpr int kStages = 2;
  static constexpr int kWarps = sm90::kWarpgroupSize / kWarpSize;

 public:
  using Place = sm90::Cursor<kStages>;

  // The spare warp waits for all of the group's warps, so one whose rows lie beyond the sequence's
  // length must make its request too.
  static constexpr int kNoSemaphore = INT32_MAX;

  JF_DEVICE void init() {
    for (int stage = 0; stage < kStages; ++stage) {
      full_[stage].init(sm90::kWarpgroupSize);
      empty_[stage].init(kWarpSize);
    }
  }

  // For each warp of the group, once its addition has ended. A negative part ends the spare warp.
  JF_DEVICE void request(Place& at, int part, int key_tile) {
    empty_[at.stage()].wait(at.parity() ^ 1);
    if (sm90::elect_one()) message_[at.stage()][sm90::warp_in_group()] = {part, key_tile};
    full_[at.stage()].arrive();
    at.advance();
  }

  // For the spare warp.
  JF_DEVICE void serve(Semaphore* semaphores) {
    for (Place at;; at.advance()) {
      full_[at.stage()].wait(at.parity());
      const int2 message = message_[at.stage()][lane_index() % kWarps];
      empty_[at.stage()].arrive();
      if (message.x < 0) return;
      if (lane_index() < kWarps && message.x != kNoSemaphore)
        semaphores[message.x].release(message.y);
      __syncwarp();
    }
  }

 private:
  int2 message_[kStages][kWarps];
  sm90::Mbarrier full_[kStages];
  sm90::Mbarrier empty_[kStages];
};

}  // namespace jax_fused::hopper
