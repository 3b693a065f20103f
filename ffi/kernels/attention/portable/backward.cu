#include "kernels/attention/portable/backward.cuh"
#include "kernels/attention/variants.cuh"

namespace jax_fused {

cudaError_t launch_portable_attention_backward(const AttentionBackwardParams& params,
                                               cudaStream_t stream) {
  return launch_variant<f16, bf16, float>(params.inputs, [&](auto type, auto size) {
    return portable::Backward<decltype(type), decltype(size)::value>::launch(params, stream);
  });
}

}  // namespace jax_fused
