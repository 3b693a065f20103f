#include "kernels/attention/hopper/backward.cuh"
#include "kernels/attention/variants.cuh"

namespace jax_fused {

cudaError_t launch_hopper_attention_backward(const AttentionBackwardParams& params,
                                             cudaStream_t stream) {
  return launch_variant<f16, bf16>(params.inputs, [&](auto type, auto size) {
    using T = decltype(type);
    constexpr int kSize = decltype(size)::value;
    return params.inputs.extras() != Extras::kNone
               ? Backward<T, kSize, true>::launch(params, stream)
               : Backward<T, kSize, false>::launch(params, stream);
  });
}

}  // namespace jax_fused
