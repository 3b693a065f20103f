#include "kernels/reduce/dkv_chunks.h"
#include "kernels/reduce/ordered_sum.cuh"

namespace jax_fused {
namespace {

template <typename T, typename Slice>
__global__ void __launch_bounds__(kSumThreads)
    dkv_chunks(const __grid_constant__ DkvChunksParams params, const SumLayout layout) {
  const Slice slice(layout);
  if (slice.is_empty()) return;
  const int64_t row = slice.batch();
  const bool live = params.live.data == nullptr ||
                    static_cast<const bool*>(params.live.data)[params.live.batch(row)];
  const int64_t start = params.chunks.batch(row) * params.parts * 2 * params.hidden;
  Accumulator<T> dkv[2][Slice::kWidth];
  slice.sum(static_cast<const T*>(params.chunks.data) + start, live ? params.parts : 0,
            params.hidden, dkv);
  int64_t entry = row;
  const int64_t token = params.tokens.take_remainder(entry);
  const int head = params.size.quotient(slice.index(0));
  // The slice counts its columns through all heads.
  const int64_t first = (params.layout.row(entry, token, head) - head) * params.size.value();
  dispatch<f16, bf16, float, double>(params.dtype, [&](auto type) {
    const auto row_of = [&](void* array) { return static_cast<decltype(type)*>(array) + first; };
    if (!live) slice.store(row_of(params.dq), dkv[0]);  // the sum of no chunks
    slice.store(row_of(params.dk), dkv[0]);
    slice.store(row_of(params.dv), dkv[1]);
  });
}

}  // namespace

cudaError_t launch_dkv_chunks(const DkvChunksParams& params, cudaStream_t stream) {
  cudaError_t status = cudaErrorInvalidValue;
  dispatch<f16, bf16, float, double>(params.chunks.dtype, [&](auto type) {
    using T = decltype(type);
    const bool vector = params.hidden * sizeof(T) % kVectorBytes == 0 &&
                        is_aligned(params.chunks.data, kVectorBytes) &&
                        is_aligned(params.dq, kVectorBytes) &&
                        is_aligned(params.dk, kVectorBytes) && is_aligned(params.dv, kVectorBytes);
    status = launch_sum<T>(vector, params.rows * params.hidden, 2 * params.parts, [&](auto* slice) {
      using Slice = std::remove_pointer_t<decltype(slice)>;
      const SumLayout layout = Slice::layout(params.rows, params.hidden);
      return launch(registered<Module::kDkvChunks, dkv_chunks<T, Slice>>(), layout.grid(), stream,
                    params, layout);
    });
  });
  return status;
}

}  // namespace jax_fused
