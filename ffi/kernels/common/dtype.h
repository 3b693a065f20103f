// Element types, as run-time values.
#pragma once

#include <cstdint>

namespace jax_fused {

enum class DType : uint8_t {
  kBool,
  kF16,
  kBF16,
  kF32,
  kF64,
  kS8,
  kU8,
  kS16,
  kU16,
  kS32,
  kU32,
  kS64,
  kF8E4M3,
};

inline bool is_aligned(const void* pointer, int bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

}  // namespace jax_fused
