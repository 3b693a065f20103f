#include "kernels/attention/hopper/backward.cuh"
#include "kernels/attention/variants.cuh"

namespace jax_fused {

cudaError_t launch_hopper_attention_backward(const AttentionBackwardParams& params,
                                             cudaStream_t stream) {
  return launch_variant<f16, bf16>(params.inputs, [&](auto type, auto size) {
    using T = decltype(type);
    constexpr int kSize = decltype(size)::value;
    switch (params.inputs.extras()) {
      case Extras::kNone:
        return Backward<T, kSize, Extras::kNone>::launch(params, stream);
      case Extras::kCap:
        return Backward<T, kSize, Extras::kCap>::launch(params, stream);
      default:
        return Backward<T, kSize, Extras::kAny>::launch(params, stream);
    }
  });
}

}  // namespace jax_fused
