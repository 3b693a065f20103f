// The Hopper forward pass for plain and causal attention that is short, or has small heads.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/attention/core/params.h"

namespace jax_fused::hopper {

// Whether the kernel takes the problem, and is faster at it than the persistent one.
bool is_light(const AttentionParams& params, int multiprocessors);

cudaError_t launch_light_forward(const AttentionParams& params, cudaStream_t stream);

}  // namespace jax_fused::hopper
