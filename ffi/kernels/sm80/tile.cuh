// Tiles in shared memory and in registers, and one warp's products of them.
//
// A step of a product takes 32 bytes of terms. Float32 steps that sum over a tile's rows, or over
// the columns of Sums, take their terms in the order 0, 2, 4, 6, 1, 3, 5, 7: that is how Sums hold
// them, so that no value moves between lanes.
#pragma once

#include "kernels/common/fragment.cuh"
#include "kernels/common/in_runs.cuh"
#include "kernels/common/pack.cuh"
#include "kernels/sm80/instructions.cuh"
#include "kernels/sm80/row_format.h"

namespace jax_fused::sm80 {

template <typename T>
inline constexpr int kStepDepth = kStepBytes / sizeof(T);

struct NumberedRow {
  uint32_t number;
  bool exists;
};

// Rows of `size` entries that lie evenly apart in global memory, of which the first `count` exist.
template <typename T>
struct StridedRows {
  const T* array;
  int size;
  uint32_t first;
  uint32_t stride;
  int count;

  JF_DEVICE NumberedRow at(int row) const { return {first + row * stride, row < count}; }
};

// The 16-byte pieces of each 128 bytes are permuted by xor with the row, against bank conflicts.
template <typename T, int kRows, int kColumns>
struct alignas(128) SharedTile {
  using Element = T;

  static constexpr int kWidth = kColumns;
  static constexpr int kRowStride = kColumns * sizeof(T);  // in bytes, like the next
  static constexpr int kSlabStride = 128;
  static constexpr int kPerPiece = kVectorBytes / sizeof(T);
  static constexpr int kPieces = kColumns / kPerPiece;

  uint4 pieces[kRows * kPieces];

  // For a warp: starts to fill kCount rows from `row`, a multiple of that. They take the source's
  // columns from `first_column` on.
  template <int kCount>
  JF_DEVICE void load(int row, const StridedRows<T>& from, int first_column = 0) {
    const uint32_t lane = lane_index();
    const int column = first_column + lane % kPieces * kPerPiece;
    const uint32_t own = offset(row + lane / kPieces, lane % kPieces);
#pragma unroll
    for (int i = 0; i < kCount * kPieces; i += kWarpSize) {
      const auto [number, exists] = from.at(i / kPieces + lane / kPieces);
      const int further = i % kPieces * kPerPiece;
      const char* source = reinterpret_cast<const char*>(from.array + column + further) +
                           uint64_t{number} * uint32_t(from.size * sizeof(T));
      start_copy(address(own, i / kPieces, i % kPieces), source,
                 exists && column + further < from.size);
    }
  }

  // For the same warp, once those copies have ended.
  template <int kCount>
  JF_DEVICE void settle(int row) {
    if constexpr (!kIsHalf<T>) {
      const uint32_t own = offset(row + lane() / kPieces, lane() % kPieces);
      // With rows of 128 entries, a kernel has no registers for all of its pieces at once.
      in_runs<ceil_div(kCount * kPieces, kWarpSize), kPieces == 32 ? 4 : 32>([&](int turn) {
        const int i = turn * kWarpSize;
        uint4& piece = at<uint4>(own, i / kPieces, i % kPieces);
        const auto rounded = [](uint32_t bits) { return rounded_to_tf32(__uint_as_float(bits)); };
        piece = {rounded(piece.x), rounded(piece.y), rounded(piece.z), rounded(piece.w)};
      });
    }
  }

  // Stores a warp's 16 rows from `row` on, given as the steps of a left factor.
  template <typename Left>
  JF_DEVICE void store(int row, Left left) {
    const uint32_t own_lane = lane_index(), quad_lane = own_lane % 4;
    const uint32_t own = kIsHalf<T>
                             ? offset(row + own_lane / 4, 0) + 4 * quad_lane
                             : offset(row + own_lane / 4, quad_lane / 2) + 8 * (quad_lane % 2);
#pragma unroll
    for (int step = 0; step < kPieces / 2; ++step) {
      const uint4 words = left(0, step);
      if constexpr (kIsHalf<T>) {
        at<uint32_t>(own, 0, 2 * step) = words.x;
        at<uint32_t>(own, 8, 2 * step) = words.y;
        at<uint32_t>(own, 0, 2 * step + 1) = words.z;
        at<uint32_t>(own, 8, 2 * step + 1) = words.w;
      } else {
        at<uint2>(own, 0, 2 * step) = {words.x, words.z};
        at<uint2>(own, 8, 2 * step) = {words.y, words.w};
      }
    }
  }

  // The next four give a factor as a function of (part, step), where a part is 16 rows or columns
  // from the first given. That first one is a multiple of all that the product takes.

  // A left factor that is summed over its columns.
  JF_DEVICE auto left_rows(int row) const {
    return [this, own = offset(row + lane() % 16, lane() / 16)](int part, int step) {
      return load_matrices<false>(address(own, 16 * part, 2 * step));
    };
  }

  // A right factor that is summed over its columns.
  JF_DEVICE auto right_rows(int row) const {
    return
        [this, own = offset(row + lane() % 8 + lane() / 16 * 8, lane() / 8 % 2)](
            int part, int step) { return load_matrices<false>(address(own, 16 * part, 2 * step)); };
  }

  // A right factor that is summed over its rows.
  JF_DEVICE auto right_columns(int column) const {
    if constexpr (kIsHalf<T>) {
      return [this, own = offset(lane() % 16, column / 8 + lane() / 16)](int part, int step) {
        return load_matrices<true>(address(own, 16 * step, 2 * part));
      };
    } else {
      const uint32_t own = offset(lane() % 4 * 2, column / 4 + lane() / 16) + lane() / 4 % 4 * 4;
      return [this, own](int part, int step) {
        const auto word = [&](int row, int piece) {
          return const_cast<SharedTile*>(this)->at<uint32_t>(own, 8 * step + row, 4 * part + piece);
        };
        return uint4{word(0, 0), word(1, 0), word(0, 2), word(1, 2)};
      };
    }
  }

  // A left factor that is summed over its rows.
  JF_DEVICE auto left_columns(int column) const {
    if constexpr (kIsHalf<T>) {
      const uint32_t own = offset(lane() % 8 + lane() / 16 * 8, column / 8 + lane() / 8 % 2);
      return [this, own](int part, int step) {
        return load_matrices<true>(address(own, 16 * step, 2 * part));
      };
    } else {
      return [right = right_columns(column)](int part, int step) {
        const uint4 words = right(part, step);
        return uint4{words.x, words.z, words.y, words.w};
      };
    }
  }

 private:
  static JF_DEVICE uint32_t lane() { return threadIdx.x % kWarpSize; }

  static JF_DEVICE uint32_t offset(uint32_t row, uint32_t piece) {
    const uint32_t twist = row / greater(8 / kPieces, 1) % lesser(kPieces, 8);
    return ((row * kPieces + piece) ^ twist) * kVectorBytes;
  }

  // The offset is linear in xor. So a lane's own part is found once, and most of a constant part
  // becomes the instruction's immediate. The two must share no bit of the row or the piece.
  static JF_DEVICE uint32_t moved(uint32_t own, int row, int piece) {
    constexpr uint32_t kPermuted = 7 * kVectorBytes;
    return (own ^ (offset(row, piece) & kPermuted)) + (offset(row, piece) & ~kPermuted);
  }

  JF_DEVICE uint32_t address(uint32_t own, int row, int piece) const {
    return static_cast<uint32_t>(__cvta_generic_to_shared(pieces)) + moved(own, row, piece);
  }

  template <typename Value>
  JF_DEVICE Value& at(uint32_t own, int row, int piece) {
    return *reinterpret_cast<Value*>(reinterpret_cast<char*>(pieces) + moved(own, row, piece));
  }
};

// A warp's 16 rows, held as a left factor that is summed over its columns.
template <typename T, int kColumns>
struct HeldRows {
  static constexpr int kSteps = kColumns / kStepDepth<T>;

  uint4 steps[kSteps];

  // Each lane names one of the rows, as in a SourceRows. Any beyond 8 times kHalves are zeros.
  template <int kHalves = 2, typename Rows>
  JF_DEVICE void load(const Rows& from) {
    const int lane = threadIdx.x % kWarpSize;
    const int rows[2] = {__shfl_sync(~0u, from.own, lane / 4),
                         __shfl_sync(~0u, from.own, lane / 4 + 8)};
    const auto word = [&](int r, int first) -> uint32_t {
      const auto* row = reinterpret_cast<const uint32_t*>(from.at(rows[r]));
      const uint32_t bits =
          r < kHalves && rows[r] >= 0 && 4 * first < from.width ? __ldg(row + lane % 4 + first) : 0;
      return kIsHalf<T> ? bits : rounded_to_tf32(__uint_as_float(bits));
    };
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      steps[i] = {word(0, 8 * i), word(1, 8 * i), word(0, 8 * i + 4), word(1, 8 * i + 4)};
    }
  }

  JF_DEVICE auto left() const {
    return [this](int, int step) { return steps[step]; };
  }
};

// Parts of 16 rows each, rounded to T, as a left factor that is summed over its columns.
template <typename T, typename Fragment>
JF_DEVICE auto rounded(const Fragment* parts) {
  return [parts](int part, int step) -> uint4 {
    const float* x = parts[part].values + step * kStepDepth<T> / 2;
    if constexpr (kIsHalf<T>) {
      using Pair = Pack<T, 2>;
      return {Pair::pair(x[0], x[1]), Pair::pair(x[2], x[3]), Pair::pair(x[4], x[5]),
              Pair::pair(x[6], x[7])};
    } else {
      return {result_to_tf32(x[0]), result_to_tf32(x[2]), result_to_tf32(x[1]),
              result_to_tf32(x[3])};
    }
  };
}

// A quarter of the sum of each of a thread's two rows of a left factor, so that a row's four lanes
// hold all of it between them. A product with a constant takes far fewer instructions than
// widening.
template <typename T, int kDepth, typename Left>
JF_DEVICE float2 row_sums(Left left) {
  uint32_t quarters = __float_as_uint(0.25f);
  if constexpr (kIsHalf<T>) quarters = std::is_same_v<T, f16> ? 0x34003400 : 0x3e803e80;
  float sums[4] = {};
#pragma unroll
  for (int step = 0; step < kDepth / kStepDepth<T>; ++step)
    multiply_add<T>(sums, left(0, step), quarters, quarters);
  return {sums[0], sums[2]};
}

// Adds a product over kDepth terms to kParts parts of 16 rows each. Shorter runs of terms keep
// the compiler from loading so far ahead that it spills.
template <typename T, int kDepth, int kParts = 1, int kRunDepth = kDepth, int kColumns,
          typename Left, typename Right>
JF_DEVICE void add_product(Sums<kColumns>* sums, Left left, Right right) {
  in_runs<kDepth / kStepDepth<T>, kRunDepth / kStepDepth<T>>([&](int step) {
    uint4 lefts[kParts];
#pragma unroll
    for (int part = 0; part < kParts; ++part) lefts[part] = left(part, step);
#pragma unroll
    for (int across = 0; across < kColumns / 16; ++across) {
      const uint4 words = right(across, step);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        multiply_add<T>(sums[part].values + 8 * across, lefts[part], words.x, words.y);
        multiply_add<T>(sums[part].values + 8 * across + 4, lefts[part], words.z, words.w);
      }
    }
  });
}

}  // namespace jax_fused::sm80
