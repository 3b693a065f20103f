#include "kernels/attention/hopper/forward.cuh"
#include "kernels/attention/variants.cuh"

namespace jax_fused {

cudaError_t launch_hopper_attention(const AttentionParams& params, cudaStream_t stream) {
  if (params.inputs.pages.tables.data != nullptr) return cudaErrorInvalidValue;
  return launch_variant<f16, bf16>(params.inputs, [&](auto type, auto size) {
    using T = decltype(type);
    constexpr int kSize = decltype(size)::value;
    return params.inputs.is_general() ? Forward<T, kSize, true>::launch(params, stream)
                                      : Forward<T, kSize, false>::launch(params, stream);
  });
}

}  // namespace jax_fused
