// Launching kernels, and facts about the device that cost a driver call to learn.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <cstdint>

#include "kernels/common/portable.h"

namespace jax_fused {

#define JF_RETURN_IF_ERROR(call)              \
  do {                                        \
    const cudaError_t status = (call);        \
    if (status != cudaSuccess) return status; \
  } while (false)

// A positive number that is looked up once for each device. Threads that race store the same.
class PerDevice {
 public:
  // look_up(device, &value) returns a cudaError_t.
  template <typename LookUp>
  cudaError_t get(int* value, LookUp look_up) {
    int device;
    JF_RETURN_IF_ERROR(cudaGetDevice(&device));
    if (device >= kCachedDevices) return look_up(device, value);
    *value = values_[device].load();
    if (*value != 0) return cudaSuccess;
    JF_RETURN_IF_ERROR(look_up(device, value));
    values_[device].store(*value);
    return cudaSuccess;
  }

 private:
  static constexpr int kCachedDevices = 64;
  std::atomic<int> values_[kCachedDevices] = {};
};

inline cudaError_t count_multiprocessors(int* count) {
  static PerDevice counts;
  return counts.get(count, [](int device, int* value) {
    return cudaDeviceGetAttribute(value, cudaDevAttrMultiProcessorCount, device);
  });
}

struct Grid {
  int64_t blocks;
  dim3 threads;
  int cluster = 1;
  int shared_bytes = 0;
};

// Returns this launch's own error, where cudaGetLastError could return someone else's.
template <typename... Parameters>
cudaError_t launch(void (*kernel)(Parameters...), const Grid& grid, cudaStream_t stream,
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
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

// The block's shared memory, in a kernel that `launch_with` started.
template <typename Shared>
JF_DEVICE Shared& shared_storage() {
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  return *reinterpret_cast<Shared*>(shared_bytes);
}

template <typename Shared, auto kKernel, typename Job>
cudaError_t launch_with(int64_t blocks, int threads, cudaStream_t stream, const Job& job) {
  static PerDevice allowed;
  int shared_bytes;
  JF_RETURN_IF_ERROR(allowed.get(&shared_bytes, [](int, int* bytes) {
    *bytes = sizeof(Shared);
    return cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, *bytes);
  }));
  return launch(kKernel, {blocks, dim3(threads), 1, shared_bytes}, stream, job);
}

}  // namespace jax_fused
