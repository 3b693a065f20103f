// Adds one warp's part of dQ to the workspace.
#pragma once

#include "kernels/attention/backward/workspace.cuh"
#include "kernels/attention/hopper/release_warp.cuh"
#include "kernels/attention/hopper/traits.h"
#include "kernels/sm90/tma.cuh"

namespace jax_fused::hopper {

template <typename Traits>
class DqAdder {
  static constexpr bool kStaged = Traits::kStagesDq;  // in shared memory, for a bulk addition
  using Part = DqPart<Traits>;

 public:
  // Only staged additions need a `release_warp`.
  JF_DEVICE DqAdder(const BackwardWorkspace<Traits>& workspace, ReleaseWarp* release_warp,
                    bool is_ordered)
      : workspace_(workspace), release_warp_(release_warp), is_ordered_(is_ordered) {}

  // `after` is one more than the last earlier key tile that adds to this part, or 0.
  JF_DEVICE void add(const DqSums<Traits>& dq, float* stage, DqPlace place, int warp, int key_tile,
                     int after) {
    const Part part = workspace_.part(place, warp);
    settle(key_tile);
    if (part.is_empty()) {
      if (kStaged && is_ordered_) unsettled_ = ReleaseWarp::kNoSemaphore;
      return;
    }
    if constexpr (kStaged) {
      Part{stage, part.rows}.write(dq);
      sm90::fence_shared_proxies();
    }
    if (is_ordered_) {
      unsettled_ = workspace_.semaphore_index(place, warp);
      workspace_.semaphores[unsettled_].wait_for(after);
      if (kStaged) sm90::order_global_copies();
    }
    __syncwarp();
    if constexpr (kStaged) {
      if (sm90::elect_one()) sm90::start_adding(part.data, stage, part.bytes());
    } else {
      part.add(dq);
    }
  }

  // Another block may be waiting for this tile's last addition.
  JF_DEVICE void end_tile(int key_tile) {
    if (is_ordered_) settle(key_tile);
  }

  // After the last tile. Shared memory must outlive the copies that read it.
  JF_DEVICE void finish() {
    if (kStaged) sm90::wait_until_sources_are_read();
    if (kStaged && is_ordered_) release_warp_->request(message_at_, -1, 0);
  }

 private:
  // Frees the stage, and lets the next key tile follow the last addition.
  JF_DEVICE void settle(int key_tile) {
    if (unsettled_ >= 0) {
      if constexpr (kStaged) {
        sm90::wait_until_added();
        sm90::order_global_copies();
        release_warp_->request(message_at_, unsettled_, key_tile);
      } else {
        // After additions from registers, the warp's own fence is faster than the spare warp's.
        __threadfence();
        __syncwarp();
        if (sm90::elect_one()) workspace_.semaphores[unsettled_].release(key_tile);
      }
      unsettled_ = -1;
    } else if (kStaged) {
      sm90::wait_until_sources_are_read();
    }
    __syncwarp();
  }

  const BackwardWorkspace<Traits>& workspace_;
  ReleaseWarp* const release_warp_;
  ReleaseWarp::Place message_at_;
  const bool is_ordered_;
  int unsettled_ = -1;
};

}  // namespace jax_fused::hopper
