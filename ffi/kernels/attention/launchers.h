// The entry points of the attention kernels.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/attention/core/boxes.h"
#include "kernels/attention/core/codes.h"
#include "kernels/attention/core/list_params.h"
#include "kernels/attention/policy/rule_map.h"
#include "kernels/attention/policy/rule_operands.h"
#include "kernels/attention/work/step.h"
#include "kernels/common/compiled.h"

namespace jax_fused {

cudaError_t launch_tile_map(const TileMapParams& params, cudaStream_t stream);
cudaError_t launch_list_map(const ListMapParams& params, cudaStream_t stream);
cudaError_t launch_light_decode(const AttentionParams& params, cudaStream_t stream);
cudaError_t launch_encoding(const QuantizedParams& params, cudaStream_t stream);

// A main kernel that was compiled with a generated policy, and what that policy reads.
struct RuleKernel {
  CompiledKernel compiled;
  RuleOperands operands;
};

// It runs `rule` in place of a built kernel, unless that is null.
template <typename Params>
using Launcher = cudaError_t(const Params& params, const RuleKernel* rule, cudaStream_t stream);

// Each back end in jax_fused/_attention/backends says what its kernels take.
Launcher<AttentionParams> launch_hopper_forward, launch_light_forward, launch_portable_forward,
    launch_short_forward, launch_decode;
Launcher<AttentionBackwardParams> launch_hopper_backward, launch_portable_backward,
    launch_short_backward;
Launcher<AttentionTangentParams> launch_hopper_tangent, launch_portable_tangent;
Launcher<serving::Params> launch_hopper_serving, launch_portable_serving;
// These have no built kernel, so they need `rule`.
Launcher<ListParams> launch_hopper_lists, launch_portable_lists, launch_decode_lists;
Launcher<ListBackwardParams> launch_hopper_lists_backward, launch_portable_lists_backward;
Launcher<GridParams> launch_hopper_grid_forward;
Launcher<QuantizedParams> launch_hopper_quantized;
Launcher<RuleMapParams> launch_rule_map;

}  // namespace jax_fused
