// The masked softmax over the last axis of [batch, heads, queries, keys], and its gradient.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/common/logits.h"
#include "kernels/common/operand.h"

namespace jax_fused {

// Operands with one value a row are float32, or float64 for float64 rows; positions are int32.
struct SoftmaxParams {
  static constexpr int kTables = 4;

  RowsShape shape;
  Window window;
  RowsOperand scores;
  RowsOperand tables[kTables];  // the biases, then the masks
  int biases;
  int masks;
  RowsOperand slopes;
  RowsOperand positions;
  RowsOperand scale;
  void* weights;  // may be the buffer of the scores
  void* lse;      // may be null
};

struct SoftmaxBackwardParams {
  RowsShape shape;
  Window window;
  RowsOperand weights;
  RowsOperand d_weights;
  RowsOperand d_lse;
  RowsOperand positions;
  RowsOperand scale;
  void* d_scores;
  void* delta;  // sum(weights * d_weights) - d_lse; may be null
};

cudaError_t launch_softmax(const SoftmaxParams& params, cudaStream_t stream);
cudaError_t launch_softmax_backward(const SoftmaxBackwardParams& params, cudaStream_t stream);

}  // namespace jax_fused
