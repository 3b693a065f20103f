// Launching kernels, and facts about the device that cost a driver call to learn.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <cstdint>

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

}  // namespace jax_fused
