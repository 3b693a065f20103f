#include "kernels/attention/backward/rows.cuh"
#include "kernels/attention/short/backward.cuh"
#include "kernels/attention/short/launch.cuh"

namespace jax_fused {

cudaError_t launch_short_backward(const AttentionBackwardParams& params, const RuleKernel* rule,
                                  cudaStream_t stream) {
  using namespace short_sequences;
  if (params.chunks != nullptr) return cudaErrorInvalidValue;
  JF_RETURN_IF_ERROR(zero_bias_gradients(params, stream));
  const bool sums_bias = params.d_bias.rows.data && !params.inputs.options.has_score_rule;
  const Direction direction =
      params.output_remainder.data ? Direction::kBackwardWithRemainder : Direction::kBackward;
  return launch_pass<Backward, Module::kShortBackward>(
      params, direction, sums_bias ? &params.d_bias.rows : nullptr, rule, stream);
}

}  // namespace jax_fused
