// activation(alpha * sum of partials + beta * source), for a batch of problems.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/common/operand.h"

namespace jax_fused {

enum class Activation { kNone, kRelu, kGelu, kSilu };

struct SplitKParams {
  int64_t batch;
  int64_t parts;
  int64_t size;
  BatchOperand partials;  // [batch, parts, size]
  BatchOperand source;    // [batch, source_index.run]; may be null
  BroadcastIndex source_index;
  BatchOperand alpha;  // float32, or float64 for float64 partials
  BatchOperand beta;   // null without a source
  Activation activation;
  void* output;  // [batch, size]
  DType output_dtype;
};

cudaError_t launch_split_k(const SplitKParams& params, cudaStream_t stream);

}  // namespace jax_fused
