// The tensor memory accelerator: copies between global and shared memory, issued by one thread.
#pragma once

#include <cuda.h>

#include "kernels/sm90/mbarrier.cuh"

namespace jax_fused::sm90 {

// What a kernel's parameters hold. CUDA 12 and 13 align their own type differently, and a rule's
// kernel must lay its parameters out as the built ones do, whichever of the two built them.
struct alignas(128) TensorMap : CUtensorMap {};

JF_DEVICE void load_box(void* target, const CUtensorMap& map, int4 at, Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(target)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier.address())
      : "memory");
}

// For a map of five axes.
JF_DEVICE void load_box(void* target, const CUtensorMap& map, int first, int4 others,
                        Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(shared_address(target)),
      "l"(&map), "r"(first), "r"(others.x), "r"(others.y), "r"(others.z), "r"(others.w),
      "r"(barrier.address())
      : "memory");
}

JF_DEVICE void prefetch_box(const CUtensorMap& map, int4 at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w));
}

JF_DEVICE void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

JF_DEVICE void load_bytes(void* target, const void* source, int bytes, Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(target)),
      "l"(source), "r"(bytes), "r"(barrier.address())
      : "memory");
}

// Copies shared memory to another block, and counts the bytes on that block's copy of the barrier.
JF_DEVICE void send_bytes(void* target, const void* source, int bytes, Mbarrier& barrier,
                          int block) {
  asm volatile(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, "
      "[%3];" ::"r"(in_block(shared_address(target), block)),
      "r"(shared_address(source)), "r"(bytes), "r"(in_block(barrier.address(), block))
      : "memory");
}

JF_DEVICE void prefetch_bytes(const void* source, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes));
}

// Adds floats in shared memory to global memory, atomically for each one.
JF_DEVICE void start_adding(void* target, const void* source, int bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(target),
      "r"(shared_address(source)), "r"(bytes)
      : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

JF_DEVICE void wait_until_sources_are_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

JF_DEVICE void wait_until_added() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// Orders this thread's bulk accesses to global memory with its ordinary ones.
JF_DEVICE void order_global_copies() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// Orders this thread's ordinary loads and stores of shared memory before later accesses by the TMA
// and the tensor cores.
JF_DEVICE void fence_shared_proxies() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

}  // namespace jax_fused::sm90
