// Facts about a device that cost a driver call to learn.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>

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

}  // namespace jax_fused
