#include "kernels/common/modules.h"

#include <atomic>
#include <vector>

#include "kernels/common/per_device.h"

namespace jax_fused {
namespace {

struct ModuleState {
  std::vector<const void*> kernels;
  PerDevice is_loaded;
};

// A function, so that the states exist before other files' initialisers register their kernels.
ModuleState& state_of(Module module) {
  static ModuleState states[static_cast<int>(Module::kCount)];
  return states[static_cast<int>(module)];
}

std::atomic<int> loaded_kernels = 0;

}  // namespace

bool register_kernel(Module module, const void* kernel) {
  state_of(module).kernels.push_back(kernel);
  return true;
}

cudaError_t load_module(Module module) {
  ModuleState& state = state_of(module);
  int is_loaded;
  return state.is_loaded.get(&is_loaded, [&](int, int* done) {
    for (const void* kernel : state.kernels) {
      // Asking about a kernel is the runtime's documented way to load it.
      cudaFuncAttributes attributes;
      JF_RETURN_IF_ERROR(cudaFuncGetAttributes(&attributes, kernel));
      ++loaded_kernels;
    }
    *done = 1;
    return cudaSuccess;
  });
}

int count_loaded_kernels() { return loaded_kernels; }

}  // namespace jax_fused
