// Adds one warp's part of dQ to the workspace.
#pragma once

#include "kernels/attention/hopper/backward_job.cuh"

namespace jax_fused {

// Additions are atomic, so their order only decides the rounding. To fix that order, a key tile
// waits until those before it have added to the same part. That tile was taken earlier, by a block
// that is running, so the wait ends.
template <typename Tiles, bool kStaged>
class DqAdder {
  using Part = typename Tiles::DqPart;

 public:
  JF_DEVICE DqAdder(const typename Tiles::Workspace& workspace, bool is_ordered)
      : workspace_(workspace), is_ordered_(is_ordered) {}

  // `after` is one more than the last earlier key tile that adds to this part, or 0.
  JF_DEVICE void add(const typename Tiles::Dq& dq, Part* stage, int part, int key_tile, int after) {
    const int lane = sm90::lane_index();
    const auto vector = [&](int i) {
      return float4{dq.values[4 * i], dq.values[4 * i + 1], dq.values[4 * i + 2],
                    dq.values[4 * i + 3]};
    };
    settle(key_tile);
    if constexpr (kStaged) {
#pragma unroll
      for (int i = 0; i < Part::kVectors; ++i) stage->vectors[i][lane] = vector(i);
      sm90::publish_shared_stores();
    }
    if (is_ordered_) {
      while (after > 0 && sm90::uniform(acquire(part)) != after) {
      }
      unsettled_ = part;
    }
    __syncwarp();
    if constexpr (kStaged) {
      if (sm90::elect_one()) sm90::start_adding(workspace_.dq + part, stage, sizeof(Part));
    } else {
#pragma unroll
      for (int i = 0; i < Part::kVectors; ++i) {
        const float4 v = vector(i);
        asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(
                         &workspace_.dq[part].vectors[i][lane]),
                     "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w)
                     : "memory");
      }
    }
  }

  // Frees the stage, and lets the next key tile follow the last addition.
  JF_DEVICE void settle(int key_tile) {
    if (unsettled_ >= 0) {
      kStaged ? sm90::wait_until_added() : __threadfence();
      __syncwarp();
      if (sm90::elect_one()) release(unsettled_, key_tile + 1);
      unsettled_ = -1;
    } else if (kStaged) {
      sm90::wait_until_sources_are_read();
    }
    __syncwarp();
  }

 private:
  // Relaxed accesses are not enough: an addition can then be overtaken on its way to the L2 cache.
  JF_DEVICE int acquire(int part) const {
    int progress;
    asm volatile("ld.acquire.gpu.global.b32 %0, [%1];"
                 : "=r"(progress)
                 : "l"(workspace_.progress + part)
                 : "memory");
    if (kStaged) sm90::order_global_copies();
    return progress;
  }

  JF_DEVICE void release(int part, int progress) const {
    if (kStaged) sm90::order_global_copies();
    asm volatile("st.release.gpu.global.b32 [%0], %1;" ::"l"(workspace_.progress + part),
                 "r"(progress)
                 : "memory");
  }

  const typename Tiles::Workspace& workspace_;
  const bool is_ordered_;
  int unsettled_ = -1;
};

}  // namespace jax_fused
