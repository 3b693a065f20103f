// Joins attention over disjoint sets of keys, each part weighted by its log-sum-exp.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/common/logits.h"
#include "kernels/common/operand.h"

namespace jax_fused {

struct MergeParams {
  int64_t batch;
  int64_t parts;
  int64_t rows;
  int64_t size;
  BatchOperand outputs;    // [batch, parts, rows, size]
  BatchOperand residuals;  // [batch, parts, rows]: float64 beside float64, else float32
  bool are_split;          // whether the residuals are of type SplitLse instead
  void* output;            // [batch, rows, size]
  void* residual;          // [batch, rows]; may be null
  SplitLse* split_lse;     // likewise, and only from split residuals
  // These lie as `outputs` and `output` do, and may be null. See common/remainder.cuh.
  const void* remainders;
  void* remainder;
};

cudaError_t launch_merge(const MergeParams& params, cudaStream_t stream);

}  // namespace jax_fused
