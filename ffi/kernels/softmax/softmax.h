// The masked softmax over the last axis of [batch, heads, queries, keys], and its gradient.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/common/dtype.h"
#include "kernels/common/index.h"
#include "kernels/common/logits.h"

namespace jax_fused {

struct RowsShape {
  int64_t batch;
  int64_t heads;
  int64_t queries;
  int64_t keys;

  int64_t rows() const { return batch * heads * queries; }
};

// An input that broadcasts to a RowsShape. Strides are 0 on a broadcast axis. That of the keys
// counts elements, and the others count the operand's own rows.
struct RowsOperand {
  const void* data = nullptr;  // null for one that wasn't given
  int64_t rows = 0;
  BroadcastIndex batch;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t query_stride = 0;
  int key_stride = 0;
  DType dtype = DType::kF32;
};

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
