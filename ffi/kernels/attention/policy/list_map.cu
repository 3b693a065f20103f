// Turns lists into a mask's map. A block sets the bits of one tile of queries in a stretch of tiles
// of keys. A pass reads only one of the two orientations, so only that one is written.
#include "kernels/attention/keys/key_lists.cuh"
#include "kernels/attention/launchers.h"
#include "kernels/common/launch.cuh"

namespace jax_fused {
namespace {

class ListMap {
  using Words = uint32_t[kMapTile][4];

 public:
  static constexpr int kWarps = 16;
  static constexpr int kTiles = 48;  // Each stretch reads the lists again, so they are long.

  using Job = ListMapParams;
  using Shared = Words[kTiles];

  JF_DEVICE explicit ListMap(const Job& job) : job_(job), tiles_(shared_storage<Shared>()) {}

  JF_DEVICE void run() const {
    const KeyLists& lists = job_.lists;
    const int across = ceil_div(job_.keys, kMapTile), down = ceil_div(job_.queries, kMapTile);
    const int stretches = ceil_div(across, kTiles), each = ceil_div(across, stretches);
    const int first_tile = blockIdx.x % stretches * each, row = blockIdx.x / stretches;
    const int tiles = lesser(each, across - first_tile), plane = row / down;
    const int first_query = row % down * kMapTile, first_key = first_tile * kMapTile;
    const int queries = lesser(job_.queries - first_query, kMapTile);
    const int keys = lesser(job_.keys - first_key, tiles * kMapTile);
    for (int i = threadIdx.x; i < tiles * kMapTile; i += kWarps * kWarpSize)
      reinterpret_cast<uint4*>(tiles_)[i] = {};
    __syncthreads();
    for (int query = threadIdx.x / kWarpSize; query < queries; query += kWarps) {
      const int block = lists.block_queries.quotient(first_query + query);
      const int* const list = lists.list(plane / lists.lists, block, plane % lists.lists);
      job_.is_listed != nullptr ? set_bits<true>(list, query, first_key, keys)
                                : set_bits<false>(list, query, first_key, keys);
    }
    __syncthreads();
    for (int tile = threadIdx.x / kWarpSize; tile < tiles; tile += kWarps) {
      write(tiles_[tile], int64_t{row} * across + first_tile + tile,
            queries * lesser(keys - tile * kMapTile, kMapTile),
            int64_t{plane} * job_.keys + first_key + tile * kMapTile);
    }
  }

 private:
  // For a whole warp, like the next.
  template <bool kTransposed>
  JF_DEVICE void set_bits(const int* list, uint32_t query, int first_key, uint32_t keys) const {
    const KeyLists& lists = job_.lists;
    const int size = lists.block_keys.value<int>(), lane = lane_index();
    uint32_t repeated = 0;
    const auto set = [&](uint32_t key) {
      if (key >= keys) return;
      const uint32_t row = kTransposed ? key % kMapTile : query;
      const uint32_t column = kTransposed ? query : key % kMapTile;
      const uint32_t bit = 1u << (column / 8 * 2 + column % 2);
      repeated |= atomicOr(&tiles_[key / kMapTile][row][column % 8 / 2], bit) & bit;
    };
    // Small blocks take a lane each. Those of larger ones that lie in the stretch take the warp.
    constexpr int kAtOnce = 16, kSmall = 8;
    for (int first = lane; first - lane < lists.count; first += kAtOnce * kWarpSize) {
      int starts[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int index = first + i * kWarpSize,
                  block = index < lists.count ? __ldg(list + index) : -1;
        starts[i] = lists.has(block) ? block * size - first_key : -size;
      }
#pragma unroll
      for (const int start : starts) {
        if (size == 1) {
          set(start);
        } else if (size < kSmall) {
          for (int key = start; key < start + size; ++key) set(key);
        } else {
          const bool is_near = -size < start && start < static_cast<int>(keys);
          for (uint32_t near = __ballot_sync(~0u, is_near); near != 0; near &= near - 1) {
            const int own = __shfl_sync(~0u, start, __ffs(near) - 1);
            for (int key = greater(own, 0) + lane; key < lesser<int>(own + size, keys);
                 key += kWarpSize)
              set(key);
          }
        }
      }
    }
    if (repeated != 0) *job_.repeats = 1;
  }

  JF_DEVICE void write(const Words& words, int64_t tile, int entries, int64_t first_key) const {
    const bool is_transposed = job_.is_listed != nullptr;
    int count = 0;
#pragma unroll
    for (int row = lane_index(); row < kMapTile; row += kWarpSize) {
      const uint4 own = reinterpret_cast<const uint4&>(words[row]);
      const int set = __popc(own.x) + __popc(own.y) + __popc(own.z) + __popc(own.w);
      if (is_transposed && set > 0) job_.is_listed[first_key + row] = true;
      count += set;
    }
    count = __reduce_add_sync(~0u, count);
    const MapClass kind = class_of(count > 0, count == entries);
    if (lane_index() == 0) job_.classes[tile] = kind;
    for (int row = lane_index(); row < kMapTile && kind == MapClass::kMixed; row += kWarpSize) {
      reinterpret_cast<uint4&>(job_.bits[tile].words[is_transposed][row]) =
          reinterpret_cast<const uint4&>(words[row]);
    }
  }

  const Job& job_;
  Shared& tiles_;
};

}  // namespace

cudaError_t launch_list_map(const ListMapParams& params, cudaStream_t stream) {
  constexpr int kBytes = sizeof(ListMap::Shared);
  const int64_t planes = int64_t{params.batch} * params.lists.lists;
  const int stretches = ceil_div(ceil_div(params.keys, kMapTile), ListMap::kTiles);
  JF_RETURN_IF_ERROR(cudaMemsetAsync(params.repeats, 0, sizeof(int), stream));
  if (params.is_listed != nullptr)
    JF_RETURN_IF_ERROR(cudaMemsetAsync(params.is_listed, 0, planes * params.keys, stream));
  const Grid grid = {planes * ceil_div(params.queries, kMapTile) * stretches,
                     ListMap::kWarps * kWarpSize, 1, kBytes};
  return launch(registered<Module::kLists, run_block<ListMap>, kBytes>(), grid, stream, params);
}

}  // namespace jax_fused
