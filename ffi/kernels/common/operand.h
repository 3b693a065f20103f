// How kernels find their inputs.
#pragma once

#include "kernels/common/dtype.h"
#include "kernels/common/index.h"

namespace jax_fused {

// An input whose batch may be broadcast.
struct BatchOperand {
  const void* data = nullptr;
  BroadcastIndex batch;
  DType dtype = DType::kF32;
};

}  // namespace jax_fused
