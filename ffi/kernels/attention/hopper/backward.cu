#include "kernels/attention/hopper/backward.cuh"
#include "kernels/reduce/dkv_chunks.h"

namespace jax_fused {
namespace {

template <typename T, bool kGeneral>
cudaError_t launch_typed(const AttentionBackwardParams& params, int size, cudaStream_t stream) {
  if (size <= 64) return Backward<T, 64, kGeneral>::launch(params, stream);
  if (size <= 128) return Backward<T, 128, kGeneral>::launch(params, stream);
  return Backward<T, 256, kGeneral>::launch(params, stream);
}

}  // namespace

cudaError_t launch_hopper_attention_backward(const AttentionBackwardParams& params,
                                             cudaStream_t stream) {
  const AttentionShape& shape = params.inputs.shape;
  const int size = greater(shape.head_size, shape.value_size);
  const DType dtype = params.inputs.query.dtype;
  for (const TiledTable& sum : {params.d_bias, TiledTable{params.d_slopes, 1}}) {
    if (sum.rows.data == nullptr) continue;
    const int64_t bytes = sum.rows.rows * sum.width * sizeof(float);
    JF_RETURN_IF_ERROR(cudaMemsetAsync(const_cast<void*>(sum.rows.data), 0, bytes, stream));
  }
  cudaError_t status = cudaErrorInvalidValue;
  dispatch<f16, bf16>(dtype, [&](auto type) {
    using T = decltype(type);
    status = params.inputs.is_general() ? launch_typed<T, true>(params, size, stream)
                                        : launch_typed<T, false>(params, size, stream);
  });
  if (status != cudaSuccess || params.chunks == nullptr) return status;
  DkvChunksParams sum = {};
  sum.rows = int64_t{shape.batch} * shape.keys;
  sum.parts = params.head_chunks * params.query_chunks;
  sum.hidden = sum.row_stride = int64_t{shape.key_heads} * size;
  sum.chunks = {params.chunks, {Divisor(1), Divisor(sum.rows)}, DType::kF32};
  sum.dk = params.d_key;
  sum.dv = params.d_value;
  sum.dtype = dtype;
  return launch_dkv_chunks(sum, stream);
}

}  // namespace jax_fused
