#include "kernels/common/modules.h"

#include <atomic>
#include <utility>
#include <vector>

#include "kernels/common/per_device.h"

namespace jax_fused {
namespace {

struct ModuleState {
  std::vector<std::pair<const void*, int>> kernels;
  PerDevice is_loaded;
};

// A function, so that the states exist before other files' initialisers register their kernels.
ModuleState& state_of(Module module) {
  static ModuleState states[static_cast<int>(Module::kCount)];
  return states[static_cast<int>(module)];
}

std::atomic<int> loaded_kernels = 0;

}  // namespace

bool register_kernel(Module module, const void* kernel, int shared_bytes) {
  state_of(module).kernels.emplace_back(kernel, shared_bytes);
  return true;
}

cudaError_t load_module(Module module) {
  ModuleState& state = state_of(module);
  int is_loaded;
  return state.is_loaded.get(&is_loaded, [&](int, int* done) {
    for (const auto& [kernel, shared_bytes] : state.kernels) {
      // Asking about a kernel is the runtime's documented way to load it.
      cudaFuncAttributes attributes;
      JF_RETURN_IF_ERROR(cudaFuncGetAttributes(&attributes, kernel));
      if (shared_bytes > 0) {
        JF_RETURN_IF_ERROR(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                                shared_bytes));
      }
      ++loaded_kernels;
    }
    *done = 1;
    return cudaSuccess;
  });
}

int count_loaded_kernels() { return loaded_kernels; }

}  // namespace jax_fused
