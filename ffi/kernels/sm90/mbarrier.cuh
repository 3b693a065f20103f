// Barriers in shared memory that count arrivals and bytes.
#pragma once

#include <cstdint>

#include "kernels/common/host_device.h"

namespace jax_fused::sm90 {

JF_DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// The same place in the shared memory of another block of the cluster.
JF_DEVICE uint32_t in_block(uint32_t address, int block) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
  return address;
}

// A phase ends when all its arrivals and expected bytes are in. Phases alternate in parity from 0.
class Mbarrier {
 public:
  JF_DEVICE uint32_t address() const { return shared_address(&state_); }

  JF_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  // Goes between the inits and the barrier after which other threads, or the TMA, may use them.
  static JF_DEVICE void publish_inits() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  JF_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  JF_DEVICE void arrive(int times) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(times)
                 : "memory");
  }

  // Arrives once all cp.async copies that this thread has started have ended.
  JF_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  // Keeps the phase open until those copies have ended, and counts as no arrival.
  JF_DEVICE void await_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  JF_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  JF_DEVICE void wait(uint32_t parity) {
#ifdef JAX_FUSED_TRAP_ON_HANG
    if (has_ended(parity)) return;
    for (const uint32_t start = clock(); !has_ended(parity);) {
      if (static_cast<uint32_t>(clock()) - start > 1u << 31) __trap();
    }
#else
    while (!has_ended(parity)) {
    }
#endif
  }

  // Whether `wait` would return at once. If so, this has the same effect.
  JF_DEVICE bool test(uint32_t parity) {
    uint32_t ended;
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, "
        "p; }"
        : "=r"(ended)
        : "r"(address()), "r"(parity)
        : "memory");
    return ended;
  }

  // Writes a word to another block, and counts its bytes on that block's copy of this barrier.
  JF_DEVICE void send(uint32_t word, void* slot, int block) {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                     in_block(shared_address(slot), block)),
                 "r"(word), "r"(in_block(address(), block))
                 : "memory");
  }

  JF_DEVICE void send(float4 values, void* slot, int block) {
    asm volatile(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
        "[%5];" ::"r"(in_block(shared_address(slot), block)),
        "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w), "r"(in_block(address(), block))
        : "memory");
  }

  // Arrives at another block's copy of this barrier.
  JF_DEVICE void arrive_in(int block) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(address(), block))
                 : "memory");
  }

 private:
  JF_DEVICE bool has_ended(uint32_t parity) {
    uint32_t ended;
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, "
        "p; }"
        : "=r"(ended)
        : "r"(address()), "r"(parity)
        : "memory");
    return ended;
  }

  uint64_t state_;
};

}  // namespace jax_fused::sm90
