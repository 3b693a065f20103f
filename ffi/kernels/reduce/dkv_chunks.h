// Sums chunks of partial dK and dV, which may lie side by side in a packed dQKV.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/common/row_layout.h"

namespace jax_fused {

struct DkvChunksParams {
  int64_t rows;
  int64_t parts;
  int64_t hidden;
  BatchOperand chunks;  // [rows, parts, 2, hidden]
  BatchOperand live;    // [rows] of bool, or null if all are. The others' dQ, dK and dV are zeroed
  void* dq;             // needed only with `live`
  void* dk;
  void* dv;
  // Those three have so many `tokens` in an entry, and heads of this `size`, which divides
  // `hidden`. There are several heads only if all sizes are whole vectors.
  RowLayout layout;
  Divisor tokens;
  Divisor size;
  DType dtype;
};

cudaError_t launch_dkv_chunks(const DkvChunksParams& params, cudaStream_t stream);

}  // namespace jax_fused
