// Writes fragments from registers straight to rows of global memory.
#pragma once

#include "kernels/common/pack.cuh"

namespace jax_fused {

// A tile's place in an array. Widths are multiples of 8.
template <typename T>
struct RowsTarget {
  T* first;
  int64_t stride;
  int rows;  // those that exist, counted from the first; may be more than the tile has
  int width;

  JF_DEVICE RowsTarget from_column(int column) const {
    return {first + column, stride, rows, width - column};
  }

  // By one warp.
  JF_DEVICE void clear(int tile_rows) const {
    const int pieces = width * sizeof(T) / kVectorBytes;
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll 1
    for (int row = lane / 8; row < lesser(rows, tile_rows); row += kWarpSize / 8) {
#pragma unroll 1
      for (int piece = lane % 8; piece < pieces; piece += 8) {
        reinterpret_cast<uint4*>(first + row * stride)[piece] = {};
      }
    }
  }
};

// Turns one word of each of four pieces into four words of one piece, among a row's four lanes.
JF_DEVICE void transpose_quad(uint32_t (&words)[4]) {
#pragma unroll
  for (int step = 1; step <= 2; step *= 2) {
    const bool is_upper = threadIdx.x & step;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & step) continue;
      const uint32_t received = __shfl_xor_sync(~0u, is_upper ? words[i] : words[i + step], step);
      words[i] = is_upper ? received : words[i];
      words[i + step] = is_upper ? words[i + step] : received;
    }
  }
}

// Not from the thread's index: ptxas would keep what a main loop made of that, and spill it.
JF_DEVICE int lane_in_quad() {
  uint32_t lane;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane % 4;
}

// Stores half precision in kArrays arrays that lie `distance` entries apart. make(r, c, words)
// packs entries c and c + 1 of the fragment's row r into one word for each array.
template <typename Fragment, int kArrays, typename T, typename Make>
JF_DEVICE void store_pairs(const RowsTarget<T>& target, int64_t distance, Make make) {
  const int quad_lane = lane_in_quad();
#pragma unroll
  for (int r = 0; r < Fragment::kRows; ++r) {
    T* const row = target.first + Fragment::row(r) * target.stride;
    const int width = Fragment::row(r) < target.rows ? target.width : 0;
#pragma unroll
    for (int c = 0; c < Fragment::kPerRow; c += 8) {
      uint32_t made[4][kArrays] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (c + 2 * i < Fragment::kPerRow) make(r, c + 2 * i, made[i]);
      }
#pragma unroll
      for (int array = 0; array < kArrays; ++array) {
        uint32_t words[4] = {made[0][array], made[1][array], made[2][array], made[3][array]};
        transpose_quad(words);
        if (4 * c + 8 * quad_lane < width) {
          reinterpret_cast<uint4*>(row + array * distance + 4 * c)[quad_lane] = {
              words[0], words[1], words[2], words[3]};
        }
      }
    }
  }
}

// Stores each of a thread's two rows times its factor.
template <typename T, typename Fragment>
JF_DEVICE void store_rows(const Fragment& sums, const float (&factors)[2],
                          const RowsTarget<T>& target) {
  const auto value = [&](int r, int c) { return sums.at(r, c) * factors[r]; };
  if constexpr (kIsHalf<T>) {
    store_pairs<Fragment, 1>(target, 0, [&](int r, int c, uint32_t* words) {
      words[0] = Pack<T, 2>::pair(value(r, c), value(r, c + 1));
    });
  } else {
    const int quad_lane = lane_in_quad();
#pragma unroll
    for (int r = 0; r < Fragment::kRows; ++r) {
      T* const row = target.first + Fragment::row(r) * target.stride;
      const int width = Fragment::row(r) < target.rows ? target.width : 0;
#pragma unroll
      for (int c = 0; c < Fragment::kPerRow; c += 2) {
        if (4 * c < width)
          reinterpret_cast<float2*>(row + 4 * c)[quad_lane] = {value(r, c), value(r, c + 1)};
      }
    }
  }
}

}  // namespace jax_fused
