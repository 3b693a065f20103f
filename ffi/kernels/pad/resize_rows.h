// Copies rows of bytes to rows of another length, cutting them or filling them up with zeros.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace jax_fused {

struct ResizeRowsParams {
  const void* input;
  void* output;
  int64_t rows;
  int64_t input_row_bytes;
  int64_t output_row_bytes;
};

cudaError_t launch_resize_rows(const ResizeRowsParams& params, cudaStream_t stream);

}  // namespace jax_fused
