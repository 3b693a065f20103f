// The entry point of the serving kernels that take items.
#pragma once

#include "kernels/attention/work/step.h"

namespace jax_fused::serving {

template <typename Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, 1)
    main_kernel(const __grid_constant__ typename Kernel::Job job) {
  Kernel::run(job);
}

}  // namespace jax_fused::serving
