#include "kernels/attention/portable/decode.cuh"
#include "kernels/attention/variants.cuh"

namespace jax_fused {

cudaError_t launch_decode(const AttentionParams& params, cudaStream_t stream) {
  return launch_variant<f16, bf16, float>(params.inputs, [&](auto type, auto size) {
    return portable::Decode<decltype(type), decltype(size)::value>::launch(params, stream);
  });
}

}  // namespace jax_fused
