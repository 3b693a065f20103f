#include "kernels/common/compiled.h"

#include <map>
#include <mutex>
#include <shared_mutex>

#include "kernels/common/per_device.h"

namespace jax_fused {
namespace {

std::shared_mutex mutex;
std::map<std::string, std::map<int, CompiledKernel>, std::less<>> by_digest_and_device;

}  // namespace

std::optional<CompiledKernel> find_compiled(std::string_view digest) {
  int device;
  if (cudaGetDevice(&device) != cudaSuccess) return std::nullopt;
  const std::shared_lock lock(mutex);
  const auto devices = by_digest_and_device.find(digest);
  if (devices == by_digest_and_device.end()) return std::nullopt;
  const auto kernel = devices->second.find(device);
  if (kernel == devices->second.end()) return std::nullopt;
  return kernel->second;
}

cudaError_t load_compiled(std::string_view digest, const KernelImage& image) {
  int device;
  JF_RETURN_IF_ERROR(cudaGetDevice(&device));
  cudaLibrary_t library;
  JF_RETURN_IF_ERROR(
      cudaLibraryLoadData(&library, image.code.c_str(), nullptr, nullptr, 0, nullptr, nullptr, 0));
  cudaKernel_t kernel;
  JF_RETURN_IF_ERROR(cudaLibraryGetKernel(&kernel, library, image.name.c_str()));
  JF_RETURN_IF_ERROR(cudaKernelSetAttributeForDevice(
      kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, image.shared_bytes, device));
  // Asking about the kernel loads it now, and not at its first launch.
  cudaFuncAttributes attributes;
  JF_RETURN_IF_ERROR(cudaFuncGetAttributes(&attributes, kernel));
  const std::unique_lock lock(mutex);
  by_digest_and_device[std::string(digest)].insert(
      {device, {kernel, image.shared_bytes, image.parameter_bytes}});
  return cudaSuccess;
}

}  // namespace jax_fused
