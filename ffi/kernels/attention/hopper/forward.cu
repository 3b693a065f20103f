#include "kernels/attention/hopper/forward.cuh"

namespace jax_fused {
namespace {

template <typename T>
cudaError_t launch_typed(const AttentionParams& params, cudaStream_t stream) {
  const AttentionShape& shape = params.inputs.shape;
  const int size = greater(shape.head_size, shape.value_size);
  if (size <= 64) return Forward<T, 64>::launch(params, stream);
  if (size <= 128) return Forward<T, 128>::launch(params, stream);
  return Forward<T, 256>::launch(params, stream);
}

}  // namespace

cudaError_t launch_hopper_attention(const AttentionParams& params, cudaStream_t stream) {
  const bool is_f16 = params.inputs.query.dtype == DType::kF16;
  return is_f16 ? launch_typed<f16>(params, stream) : launch_typed<bf16>(params, stream);
}

}  // namespace jax_fused
