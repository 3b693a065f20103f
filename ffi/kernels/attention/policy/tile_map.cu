#include "kernels/attention/launchers.h"
#include "kernels/common/launch.cuh"
#include "kernels/common/logits.h"
#include "kernels/common/pack.cuh"

namespace jax_fused {
namespace {

constexpr int kThreads = 256;

// Of 32 entries, the eight that a thread of a product has. The product gathers two bits from each
// byte in the highest one.
JF_DEVICE uint32_t own_entries(uint32_t entries, int quad_lane) {
  return (entries >> 2 * quad_lane & 0x03030303) * 0x01041040 >> 24;
}

// For a whole warp, whose lanes each have a row of 32 bits. Each round swaps two quarters of the
// squares of one size.
JF_DEVICE uint32_t transposed(uint32_t row) {
#pragma unroll
  for (uint32_t side = kWarpSize / 2, left = 0xffff; side > 0; side /= 2, left ^= left << side) {
    const uint32_t other = __shfl_xor_sync(~0u, row, side);
    row = threadIdx.x & side ? (row & ~left) | (other >> side & left)
                             : (row & left) | (other << side & ~left);
  }
  return row;
}

// A block reads one tile, and keeps what is visible as bits in shared memory if it is mixed.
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
  const auto row_of = [&](int pass) {
    return plane +
           int64_t{lesser(first_query + pass * kRowsAtOnce, params.queries - 1)} * params.keys;
  };
  if (params.keys % kWidth == 0 && chunks[0].can_access(plane)) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      chunks[pass].load(row_of(pass) + lesser(key, params.keys - kWidth));
  } else {
#pragma unroll
    for (int i = 0; i < kPasses * kWidth; ++i)
      chunks[i / kWidth].set(i % kWidth,
                             row_of(i / kWidth)[lesser(key + i % kWidth, params.keys - 1)]);
  }
  constexpr uint32_t kAll = (1 << kWidth) - 1;
  uint32_t visible[kPasses] = {}, any_bits = 0, all_bits = kAll;
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll
    for (int e = 0; e < kWidth; ++e)
      visible[pass] |= uint32_t{!mask_hides(chunks[pass].template as<Tested>(e))} << e;
    if (key >= params.keys) visible[pass] = (visible[pass] >> (kWidth - 1)) * kAll;
    any_bits |= visible[pass], all_bits &= visible[pass];
  }
  const bool any = __syncthreads_or(any_bits != 0), all = __syncthreads_and(all_bits == kAll);
  if (threadIdx.x == 0) params.classes[blockIdx.x] = class_of(any, all);
  if (all || !any) return;

  constexpr int kRuns = kMapTile / kWarpSize;
  __shared__ uint32_t lines[2][kMapTile][kRuns];  // the rows, then the columns
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    uint32_t run = visible[pass] << column % kWarpSize;
#pragma unroll
    for (int step = 1; step < kWarpSize / kWidth; step *= 2) run |= __shfl_xor_sync(~0u, run, step);
    if (column % kWarpSize == 0) lines[0][first_row + pass * kRowsAtOnce][column / kWarpSize] = run;
  }
  __syncthreads();
#pragma unroll 1
  for (int i = threadIdx.x; i < kMapTile * kRuns; i += kThreads) {
    const int row = i % kMapTile, run = i / kMapTile;
    lines[1][run * kWarpSize + row % kWarpSize][row / kWarpSize] = transposed(lines[0][row][run]);
  }
  __syncthreads();
#pragma unroll 1
  for (int i = threadIdx.x; i < 2 * kMapTile * 4; i += kThreads) {
    const int side = i / 4 / kMapTile, line = i / 4 % kMapTile;
    uint32_t word = 0;
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
      word |= own_entries(lines[side][line][run], i % 4) << 8 * run;
    params.bits[blockIdx.x].words[side][line][i % 4] = word;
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
    return own_entries(entries, quad_lane) | own_entries(entries >> 32, quad_lane) << 8 |
           (entries >> 63 ? 0xffff0000 : 0);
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
