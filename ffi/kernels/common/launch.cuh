// Launching kernels.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

#include "kernels/common/modules.h"
#include "kernels/common/per_device.h"
#include "kernels/common/portable.h"

namespace jax_fused {

// A kernel that `load_module` knows of. `launch` takes no other, so none can be forgotten.
template <typename Function>
struct Registered {
  Function* function;
};

template <Module kModule, auto kKernel>
inline const bool kIsRegistered = register_kernel(kModule, reinterpret_cast<const void*>(kKernel));

template <Module kModule, auto kKernel>
auto registered() {
  static_cast<void>(&kIsRegistered<kModule, kKernel>);  // Naming it makes its initialiser run.
  return Registered<std::remove_pointer_t<decltype(kKernel)>>{kKernel};
}

struct Grid {
  int64_t blocks;
  dim3 threads;
  int cluster = 1;
  int shared_bytes = 0;
};

// Returns this launch's own error, where cudaGetLastError could return someone else's.
template <typename... Parameters>
cudaError_t launch(Registered<void(Parameters...)> kernel, const Grid& grid, cudaStream_t stream,
                   const Parameters&... arguments) {
  if (grid.blocks == 0) return cudaSuccess;
  if (grid.blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  cudaLaunchAttribute cluster = {};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  cudaLaunchConfig_t config = {};
  config.gridDim = static_cast<unsigned>(grid.blocks);
  config.blockDim = grid.threads;
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = stream;
  config.attrs = &cluster;
  config.numAttrs = grid.cluster > 1;
  return cudaLaunchKernelEx(&config, kernel.function, arguments...);
}

// The block's shared memory, in a kernel that `launch_with` started.
template <typename Shared>
JF_DEVICE Shared& shared_storage() {
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  return *reinterpret_cast<Shared*>(shared_bytes);
}

template <typename Shared, Module kModule, auto kKernel, typename Job>
cudaError_t launch_with(int64_t blocks, int threads, cudaStream_t stream, const Job& job) {
  static PerDevice allowed;
  int shared_bytes;
  JF_RETURN_IF_ERROR(allowed.get(&shared_bytes, [](int, int* bytes) {
    *bytes = sizeof(Shared);
    return cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, *bytes);
  }));
  return launch(registered<kModule, kKernel>(), {blocks, dim3(threads), 1, shared_bytes}, stream,
                job);
}

}  // namespace jax_fused
