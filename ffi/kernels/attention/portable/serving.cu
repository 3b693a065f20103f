#include "kernels/attention/portable/serving.cuh"
#include "kernels/attention/work/step_launch.cuh"

namespace jax_fused {

cudaError_t launch_portable_serving(const serving::Params& params, const RuleKernel* rule,
                                    cudaStream_t stream) {
  const AttentionShape& shape = params.inputs.shape;
  cudaError_t status = cudaErrorInvalidValue;
  dispatch<f16, bf16, float>(params.inputs.query.dtype, [&](auto type) {
    using T = decltype(type);
    status = with_wide_sizes(shape.head_size, shape.value_size, [&](auto sizes) {
      using Traits = portable::ServingTraits<decltype(sizes), sizeof(T)>;
      if constexpr (Traits::kIsWide && !kIsHalf<T>) {
        return cudaErrorInvalidValue;
      } else {
        return serving::launch_all<Module::kPortableServing, portable::Serving, T, Traits>(
            params, rule, stream);
      }
    });
  });
  return status;
}

}  // namespace jax_fused
