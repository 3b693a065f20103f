// The entry points of the attention kernels.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/attention/params.h"

namespace jax_fused {

cudaError_t launch_tile_map(const TileMapParams& params, cudaStream_t stream);

// Half precision on sm_90, without pages.
cudaError_t launch_hopper_forward(const AttentionParams& params, cudaStream_t stream);
cudaError_t launch_hopper_backward(const AttentionBackwardParams& params, cudaStream_t stream);

// Also float32, on sm_80 and newer. The forward pass takes pages.
cudaError_t launch_portable_forward(const AttentionParams& params, cudaStream_t stream);
cudaError_t launch_portable_backward(const AttentionBackwardParams& params, cudaStream_t stream);

// A forward pass for up to kMapTile queries, without dropout or packed sequences.
cudaError_t launch_decode(const AttentionParams& params, cudaStream_t stream);

}  // namespace jax_fused
