// The entry point of the kernels that give each tile a block of its own.
#pragma once

#include "kernels/common/host_device.h"

namespace jax_fused {

template <typename Kernel>
__global__ void __launch_bounds__(Kernel::kWarps* kWarpSize, 1)
    block_per_tile(const __grid_constant__ typename Kernel::Job job) {
  Kernel(job).run();
}

}  // namespace jax_fused
