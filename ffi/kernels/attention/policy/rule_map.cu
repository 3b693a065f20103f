#include "kernels/attention/instances.cuh"
#include "kernels/attention/policy/rule_map.cuh"

namespace jax_fused {

cudaError_t launch_rule_map(const RuleMapParams& params, const RuleKernel* rule,
                            cudaStream_t stream) {
  if (rule == nullptr) return cudaErrorInvalidValue;
  const AttentionShape& shape = params.inputs.shape;
  const RuleMapWork work = {params, Divisor(ceil_div(shape.keys, kWarpSize * kMapTile))};
  return MainKernel().launch(rule, ceil_div(shape.queries, kMapTile) * work.runs.value(),
                             RuleMapWork::kWarps * kWarpSize, stream, work);
}

}  // namespace jax_fused
