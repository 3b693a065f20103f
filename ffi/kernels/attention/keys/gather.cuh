// Copies rows that lie anywhere in global memory to a tile, 16 bytes for each lane at a time. So
// pages may have any size, and a tile's queries may be of several heads.
//
// A tile is slabs of 128 bytes a row, with the pieces of row r permuted by xor with r % 8. Its type
// says how far apart the rows and the slabs lie.
#pragma once

#include "kernels/attention/core/sequence.cuh"
#include "kernels/common/float8.cuh"
#include "kernels/common/fragment.cuh"
#include "kernels/sm80/instructions.cuh"

namespace jax_fused {

inline constexpr int kSlabBytes = 128;

// Each lane names one row by its number, or a row of zeros by a negative number.
struct SourceRows {
  const char* first;
  uint32_t stride;  // in bytes, like the next
  int width;
  int own;

  JF_DEVICE const char* at(int number) const {
    return first + uint64_t{static_cast<uint32_t>(number)} * stride;
  }

  JF_DEVICE SourceRows from_byte(int byte) const {
    return {first + byte, stride, width - byte, own};
  }

  // Brings the rows into the L2 cache.
  JF_DEVICE void prefetch() const {
#pragma unroll 1
    for (int done = 0; own >= 0 && done < width; done += kSlabBytes)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(at(own) + done));
  }
};

// This lane's row is one head of one query, or zeros unless it `exists`.
template <typename Input>
JF_DEVICE SourceRows query_source(const AttentionInputs& inputs, const Sequence& sequence, int head,
                                  int query, bool exists) {
  const AttentionShape& shape = inputs.shape;
  const int width = shape.head_size * sizeof(Input);
  const int first = inputs.query.batch(sequence.batch) * shape.queries + sequence.queries.start;
  return {static_cast<const char*>(inputs.query.data), static_cast<uint32_t>(width), width,
          exists ? (first + query) * shape.heads + head : -1};
}

// One warp's kOwnRows rows of a tile, in their first kColumns.
template <typename Tile, int kOwnRows, int kColumns>
class WarpCopy {
  using T = typename Tile::Element;

 public:
  JF_DEVICE WarpCopy(Tile& tile, int first_row) : tile_(tile), first_row_(first_row) {}

  // Float8 waits in every second slab. Its pieces must land side by side, as they lie in memory:
  // otherwise each is a request of its own, and the L2 cache can't answer so many.
  JF_DEVICE void start(const SourceRows& from, bool is_float8 = false) const {
    if (kIsHalf<T> && is_float8) return start_copies<2>(from);
    start_copies<1>(from);
  }

  // Readies the entries for the tensor cores, once the warp's copies have ended.
  JF_DEVICE void settle(bool is_float8 = false) const {
    if constexpr (kIsHalf<T>) {
      if (!is_float8) return;
      __syncwarp();
#pragma unroll
      for (int slab = 0; slab + 1 < kSlabs; slab += 2) widen<2>(slab);
      if (kSlabs % 2 == 1) widen<1>(kSlabs - 1);
    } else {
      __syncwarp();
      tile_.template settle<kOwnRows>(first_row_);
    }
  }

 private:
  static constexpr int kSlabs = kColumns * sizeof(T) / kSlabBytes;
  static constexpr int kSlabStride = Tile::kSlabStride;
  static constexpr int kRowPieces = kSlabBytes / kVectorBytes;
  static_assert(kOwnRows * kRowPieces % kWarpSize == 0);

  template <typename Value>
  JF_DEVICE Value& at(uint32_t offset) const {
    return *reinterpret_cast<Value*>(reinterpret_cast<char*>(&tile_) + offset);
  }

  static JF_DEVICE uint32_t offset_of(uint32_t row, uint32_t piece) {
    return row * Tile::kRowStride + (piece ^ row % 8) * kVectorBytes;
  }

  template <int kGrowth>
  JF_DEVICE void start_copies(const SourceRows& from) const {
    const uint32_t tile = __cvta_generic_to_shared(&tile_);
    const uint32_t lane = lane_index(), piece = lane % kRowPieces;
#pragma unroll
    for (int done = 0; done < kOwnRows; done += kWarpSize / kRowPieces) {
      const uint32_t row = done + lane / kRowPieces, offset = offset_of(first_row_ + row, piece);
      const int number = __shfl_sync(~0u, from.own, row);
      const int bytes_left = number < 0 ? 0 : from.width - piece * kVectorBytes;
      const char* source = from.at(number) + piece * kVectorBytes;
#pragma unroll
      for (int slab = 0; slab < kSlabs; slab += kGrowth) {
        const int further = slab * kSlabBytes / kGrowth;
        sm80::start_copy(tile + offset + slab * kSlabStride, source + further,
                         further < bytes_left);
      }
    }
  }

  // Fills kCount slabs from the float8 in the first of them. A row is read before it is written.
  template <int kCount>
  JF_DEVICE void widen(int slab) const {
    constexpr int kLanes = kCount * kRowPieces, kRowsAtOnce = kWarpSize / kLanes;
    constexpr int kRun = lesser(kOwnRows, 16);  // rows whose reads overlap
    const uint32_t lane = lane_index(), piece = lane % kLanes, row = first_row_ + lane / kLanes;
    const uint32_t from =
        slab * kSlabStride + offset_of(row, piece / 2) + piece % 2 * sizeof(uint2);
    const uint32_t to =
        (slab + piece / kRowPieces) * kSlabStride + offset_of(row, piece % kRowPieces);
    // `row` and `down` share no bit, so the permutation of their sum is the xor of theirs.
    const auto moved = [](uint32_t offset, int down) {
      return (offset ^ down % 8 * kVectorBytes) + down * Tile::kRowStride;
    };
#pragma unroll
    for (int first = 0; first < kOwnRows; first += kRun) {
      uint2 narrow[kRun / kRowsAtOnce];
#pragma unroll
      for (int down = 0; down < kRun; down += kRowsAtOnce)
        narrow[down / kRowsAtOnce] = at<uint2>(moved(from, first + down));
      __syncwarp();
#pragma unroll
      for (int down = 0; down < kRun; down += kRowsAtOnce) {
        const uint2 words = narrow[down / kRowsAtOnce];
        at<uint4>(moved(to, first + down)) = widened<T>(words.x, words.y);
      }
    }
  }

  Tile& tile_;
  const int first_row_;
};

template <int kOwnRows, int kColumns = 0, typename Tile>
JF_DEVICE auto gather(Tile& tile, int first_row) {
  return WarpCopy<Tile, kOwnRows, kColumns == 0 ? Tile::kWidth : kColumns>(tile, first_row);
}

}  // namespace jax_fused
