// Reads of global memory that C++ can't express.
#pragma once

#include "kernels/common/host_device.h"

namespace jax_fused {

JF_DEVICE void prefetch_to_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

JF_DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Gives 0 unless the entry exists. Behind a branch, each such load would wait for the one before.
JF_DEVICE int load_if(bool exists, const int* entry) {
  int value = 0;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc.b32 %0, [%1]; }"
               : "+r"(value)
               : "l"(entry), "r"(int{exists}));
  return value;
}

}  // namespace jax_fused
