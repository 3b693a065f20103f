#include "kernels/attention/hopper/forward.cuh"

namespace jax_fused {
namespace {

template <typename T, bool kGeneral>
cudaError_t launch_typed(const AttentionParams& params, cudaStream_t stream) {
  const AttentionShape& shape = params.inputs.shape;
  const int size = greater(shape.head_size, shape.value_size);
  if (size <= 64) return Forward<T, 64, kGeneral>::launch(params, stream);
  if (size <= 128) return Forward<T, 128, kGeneral>::launch(params, stream);
  return Forward<T, 256, kGeneral>::launch(params, stream);
}

}  // namespace

cudaError_t launch_hopper_attention(const AttentionParams& params, cudaStream_t stream) {
  cudaError_t status = cudaErrorInvalidValue;
  dispatch<f16, bf16>(params.inputs.query.dtype, [&](auto type) {
    using T = decltype(type);
    status = params.inputs.is_general() ? launch_typed<T, true>(params, stream)
                                        : launch_typed<T, false>(params, stream);
  });
  return status;
}

}  // namespace jax_fused
