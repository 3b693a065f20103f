// Moves a bias from rows into the order of bias_fragments.cuh, or its gradient back.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/common/dtype.h"
#include "kernels/common/logits.h"

namespace jax_fused {

struct BiasOrderParams {
  const void* from;
  void* to;
  DType dtype;  // of the rows. A gradient's fragments are float32.
  bool is_gradient;
  int64_t planes;
  int queries;  // a multiple of 16, like the next
  int keys;
  Window window;  // for an offset of 0. No kernel visits the tiles that it hides.
};

cudaError_t launch_bias_order(const BiasOrderParams& params, cudaStream_t stream);

}  // namespace jax_fused
