// A block moves one tile, and a thread two queries' entries for 16 keys. On both sides a warp then
// reads or writes whole sectors, so nothing has to pass through shared memory.
#include "kernels/attention/core/band.h"
#include "kernels/attention/policy/bias_order.h"
#include "kernels/attention/policy/tile_map.h"
#include "kernels/common/launch.cuh"
#include "kernels/common/pack.cuh"

namespace jax_fused {
namespace {

constexpr int kGroup = 16;
constexpr int kThreads = kMapTile / 2 * kMapTile / kGroup;

template <typename T, bool kIsGradient>
__global__ void __launch_bounds__(kThreads) reorder_bias(const BiasOrderParams params) {
  using Entry = std::conditional_t<kIsGradient, float, T>;
  const int across = ceil_div(params.keys, kMapTile), down = ceil_div(params.queries, kMapTile);
  const int first_key = blockIdx.x % across * kMapTile;
  const int first_query = blockIdx.x / across % down * kMapTile;
  const int pair = threadIdx.x % 4, piece = first_query / 8 + threadIdx.x / kWarpSize;
  const int query = 8 * piece + 2 * pair, key = first_key + threadIdx.x / 4 % 8 * kGroup;
  if (query >= params.queries || key >= params.keys) return;
  const Span seen =
      Band::of(params.window, 0, params.queries, params.keys).seen_by_any(first_query, kMapTile);
  const bool is_seen = seen.begin < first_key + kMapTile && first_key < seen.end;

  const int64_t plane = int64_t{blockIdx.x / across / down} * params.queries * params.keys;
  const int64_t in_rows = plane + int64_t{query} * params.keys + key;
  const int64_t in_fragments =
      plane + int64_t{key} * params.queries + int64_t{piece} * 8 * kGroup + 4 * pair;
  // Entry i of `fours[k]` is that of key k + 8 * (i / 2), and of the thread's query i % 2.
  Pack<Entry, 4> fours[kGroup / 2];
  Pack<T, kGroup> rows[2];
  if constexpr (kIsGradient) {
#pragma unroll
    for (int k = 0; k < kGroup / 2; ++k) {
      if (is_seen) fours[k].load(static_cast<const float*>(params.from) + in_fragments + 16 * k);
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float sums[kGroup];
#pragma unroll
      for (int k = 0; k < kGroup; ++k) sums[k] = fours[k % 8].get(k / 8 * 2 + r);
      rows[r].of(sums).store(static_cast<T*>(params.to) + in_rows + r * params.keys);
    }
  } else if (is_seen) {
#pragma unroll
    for (int r = 0; r < 2; ++r)
      rows[r].load(static_cast<const T*>(params.from) + in_rows + r * params.keys);
#pragma unroll
    for (int k = 0; k < kGroup / 2; ++k) {
#pragma unroll
      for (int i = 0; i < 4; ++i) fours[k].set(i, rows[i % 2].get(k + i / 2 * 8));
      fours[k].store(static_cast<T*>(params.to) + in_fragments + 16 * k);
    }
  }
}

}  // namespace

cudaError_t launch_bias_order(const BiasOrderParams& params, cudaStream_t stream) {
  if (!is_aligned(params.from, kVectorBytes) || !is_aligned(params.to, kVectorBytes))
    return cudaErrorMisalignedAddress;
  const int64_t tiles =
      params.planes * ceil_div(params.queries, kMapTile) * ceil_div(params.keys, kMapTile);
  cudaError_t status = cudaErrorInvalidValue;
  dispatch<f16, bf16, float>(params.dtype, [&](auto type) {
    using T = decltype(type);
    const auto kernel = params.is_gradient ? registered<Module::kTileMap, reorder_bias<T, true>>()
                                           : registered<Module::kTileMap, reorder_bias<T, false>>();
    status = launch(kernel, {tiles, kThreads}, stream, params);
  });
  return status;
}

}  // namespace jax_fused
