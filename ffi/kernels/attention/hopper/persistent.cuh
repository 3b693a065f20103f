// What the persistent, warp-specialised kernels share: one block on each multiprocessor, in which
// warp 0 loads, the next three write the tiles that have nothing to compute and then do odd jobs,
// and two more warpgroups compute.
#pragma once

#include "kernels/attention/schedule.h"
#include "kernels/common/launch.cuh"
#include "kernels/sm90/mbarrier.cuh"
#include "kernels/sm90/warpgroup.cuh"

namespace jax_fused {

inline constexpr int kMaxSharedBytes = 227 * 1024;
inline constexpr int kConsumerGroups = 2;
inline constexpr int kConsumerWarps = 4 * kConsumerGroups;
inline constexpr int kSpareWarps = 3;
inline constexpr int kPersistentThreads = (1 + kConsumerGroups) * sm90::kWarpgroupSize;

// Gives the loading warp its block's turns in a Schedule: from a counter that all blocks share, or
// with none by going round.
class TurnTaker {
 public:
  JF_DEVICE explicit TurnTaker(int* counter) : counter_(counter) { ask(); }

  // Apart from `take`, so that loads can be issued while the answer is on its way.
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

// The barrier before which the other warps set up shared memory. The loading warp describes its
// first tile meanwhile, which a short kernel notices.
class Opening {
 public:
  JF_DEVICE void pass() {
    __syncwarp();
    if (!is_passed_) asm volatile("bar.sync 0, %0;" ::"n"(kPersistentThreads) : "memory");
    is_passed_ = true;
  }

 private:
  bool is_passed_ = false;
};

template <typename Kernel>
JF_DEVICE void do_odd_jobs(const typename Kernel::Job& job, typename Kernel::Shared& shared,
                           int spare) {
#pragma unroll 1
  for (int turn = spare * gridDim.x + blockIdx.x; !job.is_even && turn < job.schedule.tiles();
       turn += kSpareWarps * gridDim.x) {
    Kernel::write_if_empty(job, job.schedule.at(turn));
  }
  Kernel::use_spare_warp(job, shared, spare);
}

// `Kernel` has the types Job, Shared, Producer<kBanded> and Consumer, and the functions used here.
//
// A short kernel waits for instructions, above all for those beyond its first 64 KB. So banded
// problems have a producer without the others' branches, and what they need comes first: ptxas
// lays the roles out in the reverse of this order.
template <typename Kernel>
__global__ void __launch_bounds__(kPersistentThreads, 1)
    persistent(const __grid_constant__ typename Kernel::Job job) {
  auto& shared = shared_storage<typename Kernel::Shared>();
  const int warp = uniform(threadIdx.x / kWarpSize);
  if (warp < 4) sm90::shrink_registers<Kernel::kProducerRegisters>();
  if (warp == 0 && !job.is_banded)
    return typename Kernel::template Producer<false>(job, shared).run();
  if (warp > 0) {
    const int thread = threadIdx.x - kWarpSize;
    if (thread == 0) {
      Kernel::set_up(job, shared);
      sm90::Mbarrier::publish_inits();
    }
    Kernel::clear_tiles(job, shared, thread, kPersistentThreads - kWarpSize);
    Opening().pass();
    if (warp < 4) return do_odd_jobs<Kernel>(job, shared, warp - 1);
    // A block starts with 168 registers for each thread.
    sm90::grow_registers<(3 * 168 - Kernel::kProducerRegisters) / kConsumerGroups>();
    return typename Kernel::Consumer(job, shared, warp / 4 - 1).run();
  }
  typename Kernel::template Producer<true>(job, shared).run();
}

template <typename Kernel, Module kModule>
cudaError_t launch_persistent(const typename Kernel::Job& job, int blocks, cudaStream_t stream) {
  static_assert(sizeof(typename Kernel::Shared) <= kMaxSharedBytes);
  return launch_with<typename Kernel::Shared, kModule, persistent<Kernel>>(
      blocks, kPersistentThreads, stream, job);
}

}  // namespace jax_fused
