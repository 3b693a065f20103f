// Tiles in shared memory and in registers, and their products.
#pragma once

#include "kernels/common/pack.cuh"
#include "kernels/sm80/instructions.cuh"
#include "kernels/sm90/mbarrier.cuh"
#include "kernels/sm90/warpgroup.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace jax_fused::sm90 {

inline constexpr int kSlabColumns = 64;
inline constexpr int kSlabRowBytes = 128;

// A corner of a SharedTile with kRows rows, as the tensor cores address it.
template <typename T, int kRows, bool kTransposed>
struct TileView {
  uint32_t address;  // in units of 16 bytes

  static constexpr uint32_t kSlab = kRows * kSlabRowBytes / 16;

  // For a transposed view: its next slab lies `count` slabs further on than usual.
  JF_DEVICE TileView skipping_slabs(int count) const { return {address + (count * kSlab << 16)}; }

  // The descriptor of the 16 terms from `k` on.
  JF_DEVICE uint64_t descriptor(int k) const {
    constexpr uint32_t kEightRows = 8 * kSlabRowBytes / 16;
    constexpr uint32_t kSwizzle128 = 1 << 30;
    const uint32_t step =
        kTransposed ? k * kSlabRowBytes / 16 : k / kSlabColumns * kSlab + k % kSlabColumns / 8;
    return uint64_t{kSwizzle128 | kEightRows} << 32 | (address + step + (kSlab << 16));
  }
};

// Slabs of 64 columns. Within one, the 16-byte pieces of row r are permuted by xor with r % 8:
// the TMA's 128-byte swizzle, which spares bank conflicts.
template <typename T, int kRows, int kColumns>
struct alignas(1024) SharedTile {
  using Element = T;

  static constexpr int kWidth = kColumns;
  static constexpr int kRowStride = kSlabRowBytes;  // in bytes, like the next
  static constexpr int kSlabStride = kRows * kSlabRowBytes;
  static constexpr int kSlabs = kColumns / kSlabColumns;
  static constexpr int kBytes = kRows * kColumns * sizeof(T);
  static_assert(kRows % 8 == 0 && kColumns % kSlabColumns == 0);

  T slabs[kSlabs][kRows][kSlabColumns];

  // As a factor that is summed over its columns, from `row` and `slab` on.
  JF_DEVICE TileView<T, kRows, false> rows_from(int row, int slab = 0) const {
    return {shared_address(this) / 16 + (slab * kRows + row) * (kSlabRowBytes / 16)};
  }

  // As a factor that is summed over its rows, from `row` and `column` on, a multiple of 64.
  JF_DEVICE TileView<T, kRows, true> columns_from(int column, int row = 0) const {
    // In a cluster an address also names its block. That would spoil the descriptor's distance
    // between slabs, which only these products use.
    constexpr uint32_t kAddresses = 1 << 14;
    return {rows_from(row, column / kSlabColumns).address % kAddresses};
  }
};

template <int kColumns>
using Accumulator = Sums<kColumns, kWarpgroupSize / kWarpSize>;

// An Accumulator rounded to T, which has the layout of a left factor in registers.
template <typename T, int kColumns>
struct Rounded {
  uint32_t words[kColumns / 4];

  JF_DEVICE void assign(const Accumulator<kColumns>& sums) {
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      words[i] = Pack<T, 2>::pair(sums.values[2 * i], sums.values[2 * i + 1]);
    }
  }

  JF_DEVICE void pin() {
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) asm volatile("" : "+r"(words[i])::"memory");
  }

  // Of this thread's columns, in each of its two rows.
  JF_DEVICE float2 row_sums() const {
    float sums[2];
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      const float2 pair = Pack<T, 2>::widened(words[i]);
      sums[i % 2] = i < 2 ? pair.x + pair.y : sums[i % 2] + (pair.x + pair.y);
    }
    return {sums[0], sums[1]};
  }

  // `column` is a multiple of kColumns.
  template <int kRows, int kWidth>
  JF_DEVICE void store(SharedTile<T, kRows, kWidth>& tile, int row, int column) const {
    const int lane = lane_index();
    const int first_piece = column % kSlabColumns / 8 + lane / 16;
    const uint32_t start = shared_address(
        tile.slabs[column / kSlabColumns][row + warp_in_group() * kWarpRows + lane % 16]);
    const uint32_t swizzled = start + 16 * (first_piece ^ lane % 8);
#pragma unroll
    for (int k = 0; k < kColumns / 16; ++k) {
      const uint32_t address = (swizzled ^ k % 4 * 32) + k / 4 * kRows * kSlabRowBytes;
      asm volatile(
          "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
          "r"(words[4 * k]), "r"(words[4 * k + 1]), "r"(words[4 * k + 2]), "r"(words[4 * k + 3])
          : "memory");
    }
  }
};

// The first columns of a left factor, which its products then needn't read from shared memory.
template <typename T, int kColumns>
struct HeldColumns {
  uint4 steps[greater(kColumns / 16, 1)];

  template <int kRows, int kWidth>
  JF_DEVICE void load(const SharedTile<T, kRows, kWidth>& tile, int first_row) {
    const int lane = lane_index(), row = first_row + warp_in_group() * kWarpRows + lane % 16;
#pragma unroll
    for (int k = 0; k < kColumns / 16; ++k) {
      const int piece = k % 4 * 2 + lane / 16;
      steps[k] = sm80::load_matrices<false>(shared_address(tile.slabs[k / 4][row]) +
                                            kVectorBytes * (piece ^ lane % 8));
    }
  }
};

// Each starts `sums = a b`, or `sums += a b`, as one group of products over kDepth terms.
template <int kDepth, int kColumns, typename T, int kRowsA, bool kTransposedA, int kRowsB,
          bool kTransposedB>
JF_DEVICE void start_product(Accumulator<kColumns>& sums, TileView<T, kRowsA, kTransposedA> a,
                             TileView<T, kRowsB, kTransposedB> b, bool accumulate = false) {
  begin_products();
#pragma unroll
  for (int k = 0; k < kDepth; k += 16) {
    Wgmma<kColumns>::template run<T, kTransposedA, kTransposedB>(
        sums.values, a.descriptor(k), b.descriptor(k), accumulate || k > 0);
  }
  commit_products();
}

template <int kDepth, int kColumns, typename T, int kRowsB, bool kTransposedB>
JF_DEVICE void start_product(Accumulator<kColumns>& sums, Rounded<T, kDepth>& a,
                             TileView<T, kRowsB, kTransposedB> b, bool accumulate) {
  a.pin();
  sums.pin();
  begin_products();
#pragma unroll
  for (int k = 0; k < kDepth; k += 16) {
    Wgmma<kColumns>::template run<T, kTransposedB>(sums.values, a.words + k / 4, b.descriptor(k),
                                                   accumulate || k > 0);
  }
  commit_products();
}

template <int kDepth, int kColumns, typename T, int kHeld, int kRowsA, int kRowsB>
JF_DEVICE void start_product(Accumulator<kColumns>& sums, const HeldColumns<T, kHeld>& held,
                             TileView<T, kRowsA, false> a, TileView<T, kRowsB, false> b) {
  begin_products();
#pragma unroll
  for (int k = 0; k < kHeld; k += 16)
    Wgmma<kColumns>::template run<T, false>(sums.values, &held.steps[k / 16].x, b.descriptor(k),
                                            k > 0);
#pragma unroll
  for (int k = kHeld; k < kDepth; k += 16)
    Wgmma<kColumns>::template run<T, false, false>(sums.values, a.descriptor(k), b.descriptor(k),
                                                   k > 0);
  commit_products();
}

// Starts `sums += a b` for one slab of the sums' columns. The caller pins `a` and `sums` first.
template <int kDepth, int kColumns, typename T, int kRowsB>
JF_DEVICE void start_slab_product(Accumulator<kColumns>& sums, int slab, Rounded<T, kDepth>& a,
                                  TileView<T, kRowsB, true> b) {
  constexpr int kValues = kSlabColumns / 2;
  auto& own = reinterpret_cast<float (&)[kValues]>(sums.values[slab * kValues]);
  begin_products();
#pragma unroll
  for (int k = 0; k < kDepth; k += 16)
    Wgmma<kSlabColumns>::template run<T, true>(own, a.words + k / 4, b.descriptor(k), true);
  commit_products();
}

// Waits for all but the last kPending groups, which must include those that write `done`.
template <int kPending, typename... Done>
JF_DEVICE void finish_products(Done&... done) {
  wait_products<kPending>();
  (done.pin(), ...);
}

}  // namespace jax_fused::sm90
