// Warpgroups: four warps that share a tensor-core product and a register budget.
#pragma once

#include "kernels/common/fragment.cuh"

namespace jax_fused::sm90 {

inline constexpr int kWarpgroupSize = 128;

JF_DEVICE int warp_in_group() { return thread_index() / kWarpSize % 4; }

// True in one lane of a converged warp, and always the same one.
JF_DEVICE bool elect_one() {
  int elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

template <int kRegisters>
JF_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
JF_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Waits at a named barrier until so many threads are there.
template <int kThreads>
JF_DEVICE void meet(int barrier) {
  __syncwarp();
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

// Lets warpgroups take turns at the tensor cores, on the named barriers from 1 up.
template <int kGroups>
class PingPong {
 public:
  JF_DEVICE explicit PingPong(int group) : group_(group) {
    if (group == kGroups - 1) pass();
  }

  JF_DEVICE void wait() const {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + group_), "n"(2 * kWarpgroupSize) : "memory");
  }

  JF_DEVICE void pass() const {
    const int next = group_ == kGroups - 1 ? 0 : group_ + 1;
    asm volatile("bar.arrive %0, %1;" ::"r"(1 + next), "n"(2 * kWarpgroupSize) : "memory");
  }

 private:
  int group_;
};

}  // namespace jax_fused::sm90
