#include "kernels/attention/launchers.h"
#include "kernels/common/launch.cuh"
#include "kernels/common/logits.h"
#include "kernels/common/pack.cuh"

namespace jax_fused {
namespace {

constexpr int kThreads = 256;

// A block reads one tile, and keeps what is visible as bytes in shared memory if it is mixed.
template <typename T>
__global__ void __launch_bounds__(kThreads) tile_map(const TileMapParams params) {
  constexpr int kWidth = kVectorBytes / sizeof(T), kLanes = kMapTile / kWidth;
  constexpr int kRowsAtOnce = kThreads / kLanes, kPasses = kMapTile / kRowsAtOnce;
  using Tested = std::conditional_t<std::is_same_v<T, bool>, bool, float>;
  const unsigned across = ceil_div(params.keys, kMapTile),
                 down = ceil_div(params.queries, kMapTile);
  const int column = threadIdx.x % kLanes * kWidth, first_row = threadIdx.x / kLanes;
  const int key = blockIdx.x % across * kMapTile + column;
  const int first_query = blockIdx.x / across % down * kMapTile + first_row;
  const T* plane = static_cast<const T*>(params.mask) +
                   int64_t{blockIdx.x / across / down} * params.queries * params.keys;

  // Entries beyond an edge repeat the last one. That broadcasts, and leaves the class as it is.
  Pack<T, kWidth> chunks[kPasses];
  const bool takes_vectors =
      params.keys % kWidth == 0 && key < params.keys && chunks[0].can_access(plane);
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const T* row =
        plane + int64_t{lesser(first_query + pass * kRowsAtOnce, params.queries - 1)} * params.keys;
    if (takes_vectors) {
      chunks[pass].load(row + key);
    } else {
#pragma unroll
      for (int e = 0; e < kWidth; ++e) chunks[pass].set(e, row[lesser(key + e, params.keys - 1)]);
    }
  }
  const auto is_visible = [&](int i) {
    return !mask_hides(chunks[i / kWidth].template as<Tested>(i % kWidth));
  };
  bool any = false, all = true;
#pragma unroll
  for (int i = 0; i < kPasses * kWidth; ++i) any |= is_visible(i), all &= is_visible(i);
  any = __syncthreads_or(any);
  all = __syncthreads_and(all);
  if (threadIdx.x == 0) params.classes[blockIdx.x] = class_of(any, all);
  if (all || !any) return;

  __shared__ bool visible[kMapTile][kMapTile + 4];  // padded against bank conflicts
#pragma unroll
  for (int i = 0; i < kPasses * kWidth; ++i) {
    visible[first_row + i / kWidth * kRowsAtOnce][column + i % kWidth] = is_visible(i);
  }
  __syncthreads();
  for (int word = threadIdx.x; word < kMapTile * 4; word += kThreads) {
    const int row = word / 4, quad_lane = word % 4;
    uint32_t by_query = 0, by_key = 0;
#pragma unroll
    for (int c = 0; c < 32; ++c) {
      const int other = c / 2 * 8 + 2 * quad_lane + c % 2;
      by_query |= uint32_t{visible[row][other]} << c;
      by_key |= uint32_t{visible[other][row]} << c;
    }
    params.bits[blockIdx.x].words[0][row][quad_lane] = by_query;
    params.bits[blockIdx.x].words[1][row][quad_lane] = by_key;
  }
}

// For a mask of one row, as in decoding, where a block for each tile would
// add several microseconds. A warp reads a tile.
template <typename T>
__global__ void __launch_bounds__(kThreads) row_map(const TileMapParams params) {
  const int lane = threadIdx.x % kWarpSize, across = ceil_div(params.keys, kMapTile);
  const int64_t tile = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kWarpSize;
  if (tile >= params.planes * across) return;
  const T* row = static_cast<const T*>(params.mask) + tile / across * params.keys;
  constexpr int kRuns = kMapTile / kWarpSize;
  float entries[kRuns];
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    const int key = tile % across * kMapTile + run * kWarpSize + lane;
    entries[run] = convert<float>(row[lesser(key, params.keys - 1)]);
  }
  uint32_t any = 0, all = ~0u, by_query = 0;
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    const uint32_t visible = __ballot_sync(~0u, !mask_hides(entries[run]));
    any |= visible, all &= visible;
#pragma unroll
    for (int c = 0; c < 8; ++c) {
      by_query |= (visible >> (c / 2 * 8 + lane % 4 * 2 + c % 2) & 1) << (8 * run + c);
    }
  }
  if (lane == 0) params.classes[tile] = class_of(any != 0, all == ~0u);
  if (any == 0 || all == ~0u) return;
  auto& words = params.bits[tile].words;
  for (int i = lane / 4; i < kMapTile; i += kWarpSize / 4) words[0][i][lane % 4] = by_query;
#pragma unroll
  for (int i = 0; i < 4 * kRuns; ++i) {
    words[1][i / 4 * kWarpSize + lane][i % 4] = mask_hides(entries[i / 4]) ? 0 : ~0u;
  }
}

constexpr int kSmallSide = 2 * kWarpSize;

// The words of a tile's row, given its first 64 entries. The last of those stands for the rest.
JF_DEVICE uint4 words_of(uint64_t entries) {
  const auto word = [&](int quad_lane) {
    // The product gathers two bits from each byte in the highest one.
    const auto gathered = [&](uint32_t half) {
      return (half >> 2 * quad_lane & 0x03030303) * 0x01041040 >> 24;
    };
    return gathered(entries) | gathered(entries >> 32) << 8 | (entries >> 63 ? 0xffff0000 : 0);
  };
  return {word(0), word(1), word(2), word(3)};
}

// For the many small masks of short sequences. A warp reads one, and each lane ends up with two of
// its rows and two of its columns.
template <typename T>
__global__ void __launch_bounds__(kThreads) small_map(const TileMapParams params) {
  const int lane = threadIdx.x % kWarpSize;
  const int64_t tile = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kWarpSize;
  if (tile >= params.planes) return;
  const T* plane = static_cast<const T*>(params.mask) + tile * params.queries * params.keys;
  uint64_t lines[2][2] = {};  // rows, then columns
  constexpr int kRowsAtOnce = 8;
  for (int first = 0; first < params.queries; first += kRowsAtOnce) {
    float entries[kRowsAtOnce][2];
#pragma unroll
    for (int i = 0; i < 2 * kRowsAtOnce; ++i) {
      const int query = lesser(first + i / 2, params.queries - 1);
      const int key = lesser(lane + i % 2 * kWarpSize, params.keys - 1);
      entries[i / 2][i % 2] = convert<float>(plane[query * params.keys + key]);
    }
    // Each row also fills the places after it, so that the last one repeats.
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) {
      const uint64_t onwards = ~uint64_t{0} << (first + i);
      uint64_t row = 0;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const bool is_visible = !mask_hides(entries[i][half]);
        row |= uint64_t{__ballot_sync(~0u, is_visible)} << half * kWarpSize;
        lines[1][half] = is_visible ? lines[1][half] | onwards : lines[1][half] & ~onwards;
      }
      if (first + i <= lane) lines[0][0] = row;
      if (first + i <= lane + kWarpSize) lines[0][1] = row;
    }
  }
  const bool any = __any_sync(~0u, (lines[0][0] | lines[0][1]) != 0);
  const bool all = __all_sync(~0u, ~(lines[0][0] & lines[0][1]) == 0);
  if (lane == 0) params.classes[tile] = class_of(any, all);
  if (all || !any) return;
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    uint4* own = reinterpret_cast<uint4*>(params.bits[tile].words[side]) + lane;
    own[0] = words_of(lines[side][0]);
    own[kWarpSize] = words_of(lines[side][1]);
    own[2 * kWarpSize] = own[3 * kWarpSize] = words_of(__shfl_sync(~0u, lines[side][1], 31));
  }
}

}  // namespace

cudaError_t launch_tile_map(const TileMapParams& params, cudaStream_t stream) {
  const int64_t tiles =
      params.planes * ceil_div(params.queries, kMapTile) * ceil_div(params.keys, kMapTile);
  cudaError_t status = cudaErrorInvalidValue;
  dispatch<bool, f16, bf16, float>(params.dtype, [&](auto type) {
    using T = decltype(type);
    const Grid warps = {ceil_div(tiles, kThreads / kWarpSize), kThreads};
    if (greater(params.queries, params.keys) <= kSmallSide &&
        is_aligned(params.bits, kVectorBytes)) {
      status = launch(registered<Module::kTileMap, small_map<T>>(), warps, stream, params);
    } else if (params.queries == 1) {
      status = launch(registered<Module::kTileMap, row_map<T>>(), warps, stream, params);
    } else {
      status =
          launch(registered<Module::kTileMap, tile_map<T>>(), {tiles, kThreads}, stream, params);
    }
  });
  return status;
}

}  // namespace jax_fused
