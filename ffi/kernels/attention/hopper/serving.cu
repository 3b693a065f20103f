#include "kernels/attention/hopper/serving.cuh"
#include "kernels/attention/serving/launch.cuh"

namespace jax_fused {

cudaError_t launch_hopper_serving(const serving::Params& params, const RuleKernel* rule,
                                  cudaStream_t stream) {
  const AttentionShape& shape = params.inputs.shape;
  cudaError_t status = cudaErrorInvalidValue;
  dispatch<f16, bf16>(params.inputs.query.dtype, [&](auto type) {
    status = with_wide_sizes(shape.head_size, shape.value_size, [&](auto sizes) {
      return serving::launch_all<Module::kHopperServing, hopper::Serving, decltype(type),
                                 hopper::ServingTraits<decltype(sizes)>>(params, rule, stream);
    });
  });
  return status;
}

}  // namespace jax_fused
