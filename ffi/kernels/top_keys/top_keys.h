// An indexer's choice of keys, for a slab of the queries at a time, in two launches:
//
//   rank    scores every key that a query reaches, into the workspace   rank_keys.cu
//   select  finds each query's best by a radix select                   select_keys.cu
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/attention/core/params.h"

namespace jax_fused::top_keys {

struct Params {
  static constexpr int kMaxRowBytes = 512;

  // Of these it reads the shape, the query and the key, the keys' starts, and the pages.
  AttentionInputs inputs;
  BatchOperand weights;         // [batch, queries, heads] of float32; may be null
  BatchOperand sequences;       // [batch, queries] of int32, like the next
  BatchOperand reach;           // how many of its sequence's first keys a query may see
  BatchOperand query_segments;  // may be null, together with the next
  BatchOperand key_segments;
  int count;
  int block_keys;
  int* positions;  // [batch, queries, key_heads, count]: of each chosen block's best key
  float* scores;   // likewise
  void* workspace;
  int64_t workspace_bytes;
};

// A row of the workspace has a rank for each key, and then one for each block of several keys.
inline int64_t key_width(int64_t keys) { return round_up(keys, 4); }
inline int64_t row_width(int64_t keys, int64_t block_keys) {
  return key_width(keys) + (block_keys > 1 ? key_width(ceil_div(keys, block_keys)) : 0);
}

// Some of the queries of every batch entry, and their ranks as [batch, queries, key_heads, width].
struct Slab {
  Params params;
  int first_query;
  int queries;
  int width;
  int blocks_at;  // within a row
};

cudaError_t launch_rank_keys(const Slab& slab, cudaStream_t stream);
cudaError_t launch(const Params& params, cudaStream_t stream);

}  // namespace jax_fused::top_keys
