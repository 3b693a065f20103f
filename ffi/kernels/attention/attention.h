// Fused attention and its gradient.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/common/logits.h"
#include "kernels/common/operand.h"

namespace jax_fused {

// Head sizes are multiples of 8, up to 256.
struct AttentionShape {
  // Keep indices within int32. jax_fused/_attention/fused.py sends larger problems elsewhere.
  static constexpr int64_t kMaxLength = 1 << 28;
  static constexpr int64_t kMaxRows = 1 << 30;  // batch x heads x length

  int batch;
  int queries;
  int keys;
  int heads;
  int key_heads;
  int head_size;
  int value_size;
};

struct AttentionInputs {
  AttentionShape shape;
  Window window;
  BatchOperand query;          // [batch, queries, heads, head_size]
  BatchOperand key;            // [batch, keys, key_heads, head_size]
  BatchOperand value;          // [batch, keys, key_heads, value_size]
  BatchOperand scale;          // [batch] of float32
  BatchOperand offset;         // [batch] of int32, like the lengths
  BatchOperand query_lengths;  // may be null
  BatchOperand key_lengths;    // may be null
};

struct AttentionParams {
  AttentionInputs inputs;
  void* output;  // [batch, queries, heads, value_size]
  float* lse;    // [batch, queries, heads]; may be null
  int* counter;  // workspace
};

struct AttentionBackwardParams {
  AttentionInputs inputs;
  BatchOperand output;
  BatchOperand lse;
  BatchOperand d_output;
  BatchOperand d_lse;  // may be null
  void* d_query;
  void* d_key;  // with chunks, it and d_value both have the larger head size
  void* d_value;
  bool unscaled_d_query;  // float32, and not multiplied by the scale
  bool reproducible;
  // A key tile's work is split so many ways over its group's heads, and over the queries.
  int head_chunks;
  int query_chunks;
  float* chunks;  // workspace, [batch, keys, chunks, 2, key_heads, larger head size]; or null
  void* workspace;
  int64_t workspace_bytes;
};

cudaError_t launch_hopper_attention(const AttentionParams& params, cudaStream_t stream);
cudaError_t launch_hopper_attention_backward(const AttentionBackwardParams& params,
                                             cudaStream_t stream);

}  // namespace jax_fused
