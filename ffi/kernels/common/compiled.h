// Kernels that are compiled at run time, which a program names by a digest.
#pragma once

#include <cuda_runtime_api.h>

#include <optional>
#include <string>
#include <string_view>

namespace jax_fused {

// A cubin or PTX, and what it takes to launch its kernel.
struct KernelImage {
  std::string code;
  std::string name;
  int shared_bytes;
  int parameter_bytes;
};

struct CompiledKernel {
  const void* function;
  int shared_bytes;
  int parameter_bytes;
};

// The kernel, if it has been loaded onto the current device.
std::optional<CompiledKernel> find_compiled(std::string_view digest);

// Loads a kernel onto the current device, where it stays.
cudaError_t load_compiled(std::string_view digest, const KernelImage& image);

}  // namespace jax_fused
