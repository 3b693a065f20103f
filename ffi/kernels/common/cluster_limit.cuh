// How large a cluster of blocks a GPU can run.
#pragma once

#include <cuda_runtime.h>

#include "kernels/common/host_device.h"
#include "kernels/common/per_device.h"

namespace jax_fused {

// The most blocks that a cluster of `kernel` can have. It has the code for clusters only if it was
// compiled for sm_90 or newer, and a small GPU, or a small share of one, holds only small clusters.
inline cudaError_t find_cluster_limit(const void* kernel, int threads, int wanted, int* blocks) {
  cudaFuncAttributes attributes = {};
  JF_RETURN_IF_ERROR(cudaFuncGetAttributes(&attributes, kernel));
  int most = 1;
  if (attributes.ptxVersion >= 90) {
    cudaLaunchConfig_t config = {};
    config.gridDim = wanted;
    config.blockDim = threads;
    JF_RETURN_IF_ERROR(cudaOccupancyMaxPotentialClusterSize(&most, kernel, &config));
  }
  *blocks = clamped(most, 1, wanted);
  return cudaSuccess;
}

}  // namespace jax_fused
