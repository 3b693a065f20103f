// The entry points of the attention kernels.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/attention/core/params.h"
#include "kernels/attention/policy/rule_operands.h"
#include "kernels/attention/work/step.h"
#include "kernels/attention/tangent/params.h"
#include "kernels/common/compiled.h"

namespace jax_fused {

cudaError_t launch_tile_map(const TileMapParams& params, cudaStream_t stream);

// A main kernel that was compiled with a generated policy, and what that policy reads.
struct RuleKernel {
  CompiledKernel compiled;
  RuleOperands operands;
};

// Each of these runs `rule` in place of a built kernel, unless that is null.

// Half precision on sm_90, without pages.
cudaError_t launch_hopper_forward(const AttentionParams& params, const RuleKernel* rule,
                                  cudaStream_t stream);
cudaError_t launch_hopper_backward(const AttentionBackwardParams& params, const RuleKernel* rule,
                                   cudaStream_t stream);

// Also float32, on sm_80 and newer. The forward pass takes pages.
cudaError_t launch_portable_forward(const AttentionParams& params, const RuleKernel* rule,
                                    cudaStream_t stream);
cudaError_t launch_portable_backward(const AttentionBackwardParams& params, const RuleKernel* rule,
                                     cudaStream_t stream);

// A forward pass that also gives the tangents of its results, without pages.
cudaError_t launch_hopper_tangent(const AttentionTangentParams& params, const RuleKernel* rule,
                                  cudaStream_t stream);
cudaError_t launch_portable_tangent(const AttentionTangentParams& params, const RuleKernel* rule,
                                    cudaStream_t stream);

// For what `short_sequences::takes`, without pages or packed sequences. They need no workspace.
cudaError_t launch_short_forward(const AttentionParams& params, const RuleKernel* rule,
                                 cudaStream_t stream);
cudaError_t launch_short_backward(const AttentionBackwardParams& params, const RuleKernel* rule,
                                  cudaStream_t stream);

// A forward pass for up to kMapTile queries, without dropout or packed sequences.
cudaError_t launch_decode(const AttentionParams& params, const RuleKernel* rule,
                          cudaStream_t stream);

// A forward pass over pages. Float32 needs the portable kernel, and heads of up to 256.
cudaError_t launch_hopper_serving(const serving::Params& params, const RuleKernel* rule,
                                  cudaStream_t stream);
cudaError_t launch_portable_serving(const serving::Params& params, const RuleKernel* rule,
                                    cudaStream_t stream);

}  // namespace jax_fused
