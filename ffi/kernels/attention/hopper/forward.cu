#include "kernels/attention/hopper/forward.cuh"
#include "kernels/attention/variants.cuh"

namespace jax_fused {

cudaError_t launch_hopper_attention(const AttentionParams& params, cudaStream_t stream) {
  if (params.inputs.pages.tables.data != nullptr) return cudaErrorInvalidValue;
  return launch_variant<f16, bf16>(params.inputs, [&](auto type, auto size) {
    using T = decltype(type);
    constexpr int kSize = decltype(size)::value;
    switch (params.inputs.extras()) {
      case Extras::kNone:
        return Forward<T, kSize, Extras::kNone>::launch(params, stream);
      case Extras::kCap:
        return Forward<T, kSize, Extras::kCap>::launch(params, stream);
      case Extras::kDropout:
        return Forward<T, kSize, Extras::kDropout>::launch(params, stream);
      default:
        return Forward<T, kSize, Extras::kAny>::launch(params, stream);
    }
  });
}

}  // namespace jax_fused
