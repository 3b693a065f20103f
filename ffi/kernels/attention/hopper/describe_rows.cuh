// Makes the tensor map of a HeadRows, on the host.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/attention/hopper/bias_ring.cuh"
#include "kernels/attention/hopper/head_rows.cuh"

namespace jax_fused::hopper {

cudaError_t describe_rows(HeadRows& rows, const BatchOperand& array, int length, int heads,
                          int size, int tile_rows);

// For a BiasRing.
cudaError_t describe_bias(CUtensorMap& map, const BiasTable& bias);

}  // namespace jax_fused::hopper
