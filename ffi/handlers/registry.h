// Every XLA FFI handler. Each adds itself where it is defined, while the library is loaded.
#pragma once

#include <vector>

#include "xla/ffi/api/c_api.h"

namespace jax_fused {

struct Handler {
  const char* name;             // Exported programs hold it, and the handler's signature.
  XLA_FFI_Handler* initialize;  // loads the kernels
  XLA_FFI_Handler* execute;
  bool is_migration;
};

// The namespace `migrations` has its own.
inline constexpr bool kIsMigration = false;

inline std::vector<Handler>& handlers() {
  static std::vector<Handler> all;
  return all;
}

}  // namespace jax_fused
