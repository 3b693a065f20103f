// Blocks that run together, and read each other's shared memory. Earlier GPUs have no such thing.
#pragma once

#include <cstdint>

#include "kernels/common/host_device.h"

namespace jax_fused::sm90 {

// What a block writes before its threads arrive, the others see once they have waited.
JF_DEVICE void arrive_in_cluster() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
JF_DEVICE void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// The same for a warp whose lanes all run the instruction together.
JF_DEVICE void arrive_in_cluster_as_warp() {
  asm volatile("barrier.cluster.arrive.aligned;" ::: "memory");
}
JF_DEVICE void wait_for_cluster_as_warp() {
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

// An arrival that tells of nothing but barriers whose inits are published, and so needs no fence.
JF_DEVICE void announce_start_in_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

JF_DEVICE int block_in_cluster() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// The same place in the shared memory of another block.
template <typename Value>
JF_DEVICE Value& of_block(Value& own, int block) {
  Value* other;
  asm("mapa.u64 %0, %1, %2;" : "=l"(other) : "l"(&own), "r"(block));
  return *other;
}

}  // namespace jax_fused::sm90
