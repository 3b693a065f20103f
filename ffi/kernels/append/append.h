// Writes new tokens into several pools of pages.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/common/row_layout.h"

namespace jax_fused::append {

inline constexpr int kMaxPools = 8;

struct Pool {
  void* pages;  // [batch, layers, pages, ...], in `layout`
  DType dtype;
  RowLayout layout;
  int heads;
  int size;
  BatchOperand rows;  // [batch, tokens, heads, size]
  // Float32, or null. Its strides count entries, and are 0 where it is shared.
  BatchOperand scale;
  int scale_entries;
  int scale_token_stride;
  int scale_head_stride;
};

// A batch entry has pools of its own. Its tokens are those of all its sequences: equally many for
// each, or as `starts` says.
struct Params {
  int batch;
  int sequences;
  int tokens;
  int layers;
  int pages;
  int page_size;
  int width;
  // All int32. Their values may be anything.
  BatchOperand tables;       // [batch, sequences, width]
  BatchOperand lengths;      // [batch, sequences]
  BatchOperand new_lengths;  // likewise; may be null, like the next two
  BatchOperand starts;       // [batch, sequences + 2], rising from 0
  BatchOperand layer;        // [batch]
  int count;
  Pool pools[kMaxPools];
};

cudaError_t launch_append(const Params& params, cudaStream_t stream);

}  // namespace jax_fused::append
