// Makes tensor maps, on the host.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/attention/hopper/bias_ring.cuh"
#include "kernels/attention/keys/tma_boxes.cuh"

namespace jax_fused::hopper {

cudaError_t describe_rows(TmaRows& rows, const HeadsOperand& array, int length, int heads, int size,
                          int tile_rows);

// Only for an array [batch, tokens, heads, size].
cudaError_t describe_boxes(TmaBoxes& rows, const BatchOperand& array, const Boxes& boxes, int heads,
                           int size);

struct ArrayShape {
  int batch;
  int rows;
  int heads;
  int size;
};

// What one load brings. Its rows land 128 bytes apart even if they are narrower, and the bytes
// between them stay as they were.
struct Box {
  int rows;
  int row_bytes = sm90::kSlabRowBytes;
};

// For an array as it lies, with the coordinates (column, token, slot, batch). Only the first
// `columns` of a head are read, if that is given.
cudaError_t describe_array(CUtensorMap& map, const HeadsOperand& array, const ArrayShape& shape,
                           Box box, int columns = INT32_MAX);

// For a BiasRing.
cudaError_t describe_bias(CUtensorMap& map, const BiasTable& bias);

}  // namespace jax_fused::hopper
