// What the Hopper kernels share. They are persistent, with one block on each multiprocessor, and
// warp-specialised:
//
//   warp 0      the producer: takes tiles from the scheduler, and loads their data with the TMA
//   warps 1-3   spare warps: write the results of tiles that have nothing to compute
//   warps 4-    two or three consumer warpgroups: compute with wgmma
#pragma once

#include "kernels/attention/hopper/traits.h"
#include "kernels/attention/work/tile_scheduler.h"
#include "kernels/sm90/mbarrier.cuh"
#include "kernels/sm90/warpgroup.cuh"

namespace jax_fused::hopper {

// Gives the producer its block's turns in the TileScheduler's order. They come from a counter that
// all blocks share or, where there is none, the blocks take them in rotation.
class TileFetcher {
 public:
  JF_DEVICE explicit TileFetcher(int* counter) : counter_(counter) { ask(); }

  // This is apart from `take` so that loads can be issued while the answer is on its way.
  JF_DEVICE void ask() {
    if (counter_ == nullptr) {
      turn_ = round_++ * gridDim.x + blockIdx.x;
    } else if (lane_index() == 0) {
      turn_ = atomicAdd(counter_, 1);
    }
  }

  JF_DEVICE int take() const { return uniform(turn_); }

 private:
  int* counter_;
  int round_ = 0;
  int turn_ = 0;
};

// The barrier before which the other warps set up shared memory. The producer describes its first
// tile meanwhile, which saves a short kernel a noticeable part of its time.
class PrologueBarrier {
 public:
  JF_DEVICE void pass() {
    __syncwarp();
    if (!is_passed_) asm volatile("bar.sync 0;" ::: "memory");
    is_passed_ = true;
  }

 private:
  bool is_passed_ = false;
};

// For a whole warp: moves a description to shared memory at once, as a producer has few registers.
template <typename Description>
JF_DEVICE const Description& keep_in(Description& slot, const Description& described) {
  __syncwarp();
  if (sm90::elect_one()) slot = described;
  __syncwarp();
  return slot;
}

template <typename Kernel>
JF_DEVICE void run_spare_warp(const typename Kernel::Job& job, typename Kernel::Shared& shared,
                              int spare) {
#pragma unroll 1
  for (int turn = spare * gridDim.x + blockIdx.x;
       !job.is_even && Kernel::Tiles::has_turn(job, turn); turn += kSpareWarps * gridDim.x) {
    Kernel::write_if_empty(job, turn);
  }
  Kernel::use_spare_warp(job, shared, spare);
}

// `Kernel` has the types Job, Shared, Producer<kBanded> and Consumer, and the functions used here.
//
// A short kernel spends much of its time waiting for its instructions, above all for those beyond
// the first 64 KB. So banded problems have a second, shorter producer, which is written last
// because ptxas lays the branches out in reverse.
template <typename Kernel>
__global__ void __launch_bounds__(threads_for(Kernel::kGroups), 1)
    persistent(const __grid_constant__ typename Kernel::Job job) {
  static_assert(sizeof(typename Kernel::Shared) <= kMaxSharedBytes);
  constexpr int kOwnThreads = threads_for(Kernel::kGroups);
  auto& shared = shared_storage<typename Kernel::Shared>();
  const int warp = uniform(threadIdx.x / kWarpSize);
  if (warp < 4) sm90::shrink_registers<Kernel::kProducerRegisters>();
  if (warp == 0 && (!Kernel::kMayBeBanded || !job.is_banded))
    return typename Kernel::template Producer<false>(job, shared).run();
  if (warp > 0) {
    const int thread = threadIdx.x - kWarpSize;
    if (thread == 0) {
      Kernel::set_up(job, shared);
      sm90::Mbarrier::publish_inits();
    }
    Kernel::clear_tiles(job, shared, thread, kOwnThreads - kWarpSize);
    PrologueBarrier().pass();
    if (warp < 4) return run_spare_warp<Kernel>(job, shared, warp - 1);
    // A block starts with an equal share of the registers for each thread, in multiples of 8.
    constexpr int kOfAllGroups = 65536 / kOwnThreads / 8 * 8 * (1 + Kernel::kGroups);
    sm90::grow_registers<(kOfAllGroups - Kernel::kProducerRegisters) / Kernel::kGroups>();
    return typename Kernel::Consumer(job, shared, warp / 4 - 1).run();
  }
  if constexpr (Kernel::kMayBeBanded) typename Kernel::template Producer<true>(job, shared).run();
}

}  // namespace jax_fused::hopper
