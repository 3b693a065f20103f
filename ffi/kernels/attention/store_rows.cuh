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

// Stores each of a thread's two rows times its factor.
template <typename T, typename Fragment>
JF_DEVICE void store_rows(const Fragment& sums, const float (&factors)[2],
                          const RowsTarget<T>& target) {
  // Not from the thread's index: ptxas would keep what a main loop made of that, and spill it.
  uint32_t lane;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  const int quad_lane = lane % 4;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    T* const row = target.first + Fragment::row(r) * target.stride;
    const int width = Fragment::row(r) < target.rows ? target.width : 0;
    const auto value = [&](int c) { return sums.at(r, c) * factors[r]; };
    if constexpr (std::is_same_v<T, float>) {
#pragma unroll
      for (int c = 0; c < Fragment::kPerRow; c += 2) {
        if (4 * c < width)
          reinterpret_cast<float2*>(row + 4 * c)[quad_lane] = {value(c), value(c + 1)};
      }
    } else {
#pragma unroll
      for (int c = 0; c < Fragment::kPerRow; c += 8) {
        uint32_t words[4] = {};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (c + 2 * i < Fragment::kPerRow)
            words[i] = Pack<T, 2>::pair(value(c + 2 * i), value(c + 2 * i + 1));
        }
        transpose_quad(words);
        if (4 * c + 8 * quad_lane < width) {
          reinterpret_cast<uint4*>(row + 4 * c)[quad_lane] = {words[0], words[1], words[2],
                                                              words[3]};
        }
      }
    }
  }
}

}  // namespace jax_fused
