// An unrolled loop that holds few loads in flight.
#pragma once

#include "kernels/common/host_device.h"

namespace jax_fused {

// Calls visit(i) for each i below kCount, in runs of kRun. Each run is under a condition that holds
// in any block of a warp or more, but that the compiler can't see through. It would otherwise start
// the loads of all runs at once, and spill.
template <int kCount, int kRun, typename Visit>
JF_DEVICE void in_runs(Visit visit) {
  static_assert(kCount < kRun * kWarpSize);
#pragma unroll
  for (int from = 0; from < kCount; from += kRun) {
    if (kCount > kRun && blockDim.x == from / kRun + 1) continue;
#pragma unroll
    for (int i = from; i < lesser(from + kRun, kCount); ++i) visit(i);
  }
}

}  // namespace jax_fused
