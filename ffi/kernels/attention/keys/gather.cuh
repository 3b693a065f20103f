// Copies rows that lie anywhere in global memory to a tile, 16 bytes for each lane at a time. So
// pages may have any size, and a tile's queries may be of several heads.
//
// A tile is slabs of 128 bytes a row, with the pieces of row r permuted by xor with r % 8. Its type
// says how far apart the rows and the slabs lie.
#pragma once

#include "kernels/attention/core/sequence.cuh"
#include "kernels/common/float8.cuh"
#include "kernels/common/fragment.cuh"
#include "kernels/common/loads.cuh"
#include "kernels/sm80/instructions.cuh"

namespace jax_fused {

inline constexpr int kSlabBytes = 128;

// Each lane names one row by its number, or a row of zeros by a negative number.
struct SourceRows {
  const char* first;
  uint32_t stride;  // in bytes, like the next
  int width;
  int own;
  const float* scales = nullptr;  // of float8 rows, if each has one

  JF_DEVICE float scale(int number) const {
    return scales == nullptr || number < 0 ? 1 : __ldg(scales + number);
  }

  JF_DEVICE const char* at(int number) const {
    return first + uint64_t{static_cast<uint32_t>(number)} * stride;
  }

  JF_DEVICE SourceRows from_byte(int byte) const {
    return {first + byte, stride, width - byte, own, scales};
  }

  // Brings the rows into the L2 cache.
  JF_DEVICE void prefetch() const {
#pragma unroll 1
    for (int done = 0; own >= 0 && done < width; done += kSlabBytes) prefetch_to_l2(at(own) + done);
  }
};

// This lane's row is one head of one query, or zeros unless it `exists`.
template <typename Input>
JF_DEVICE SourceRows query_source(const AttentionInputs& inputs, const Sequence& sequence, int head,
                                  int query, bool exists) {
  const HeadsOperand& array = inputs.query;
  const int width = inputs.shape.head_size * sizeof(Input);
  const int own =
      array.layout.row(array.batch(sequence.batch), sequence.queries.start + query, head);
  return {static_cast<const char*>(array.data), static_cast<uint32_t>(width), width,
          exists ? own : -1};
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
      if (is_float8) widen([](int) { return Unscaled(); });
    } else {
      __syncwarp();
      tile_.template settle<kOwnRows>(first_row_);
    }
  }

  // The same for rows of another half type.
  template <typename Input>
  JF_DEVICE void settle_from() const {
    if constexpr (!std::is_same_v<Input, T>) {
#pragma unroll 4
      for (int done = 0; done < kSlabs * kOwnRows; done += kWarpSize / kRowPieces) {
        const uint32_t row = first_row_ + done % kOwnRows + lane_index() / kRowPieces;
        uint4& words =
            at<uint4>(done / kOwnRows * kSlabStride + offset_of(row, lane_index() % kRowPieces));
        const auto convert = [](uint32_t word) { return as_product_type<T, Input>(word); };
        words = {convert(words.x), convert(words.y), convert(words.z), convert(words.w)};
      }
    }
  }

  // The same for float8 whose rows have scales. Each lane has that of the row that it named.
  JF_DEVICE void settle_scaled(float own_scale) const {
    widen([&](int row) {
      const float scale = __shfl_sync(~0u, own_scale, row);
      return float2{scale, scale};
    });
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

  template <typename FactorsOf>
  JF_DEVICE void widen(FactorsOf factors_of) const {
    // A read of shared memory waits long beside the tensor cores' own, so many go at once.
    constexpr int kPairsAtOnce = kOwnRows >= 32 ? 1 : 2;
    constexpr int kPairs = kSlabs / 2, kLeft = kPairs % kPairsAtOnce;
    __syncwarp();
#pragma unroll
    for (int pair = 0; pair < kPairs - kLeft; pair += kPairsAtOnce)
      widen<2, kPairsAtOnce>(2 * pair, factors_of);
    if constexpr (kLeft == 1) widen<2, 1>(2 * kPairs - 2, factors_of);
    if constexpr (kSlabs % 2 == 1) widen<1, 1>(kSlabs - 1, factors_of);
  }

  // Fills kGroups groups of kCount slabs, each from the float8 in its first. A row is read before
  // it is written.
  template <int kCount, int kGroups, typename FactorsOf>
  JF_DEVICE void widen(int slab, FactorsOf factors_of) const {
    constexpr int kLanes = kCount * kRowPieces, kRowsAtOnce = kWarpSize / kLanes;
    constexpr int kGroupStride = kCount * kSlabStride;
    const uint32_t lane = lane_index(), piece = lane % kLanes, row = first_row_ + lane / kLanes;
    const uint32_t from =
        slab * kSlabStride + offset_of(row, piece / 2) + piece % 2 * sizeof(uint2);
    const uint32_t to =
        (slab + piece / kRowPieces) * kSlabStride + offset_of(row, piece % kRowPieces);
    // `row` and `down` share no bit, so the permutation of their sum is the xor of theirs.
    const auto moved = [](uint32_t offset, int down) {
      return (offset ^ down % 8 * kVectorBytes) + down * Tile::kRowStride;
    };
    uint2 narrow[kOwnRows / kRowsAtOnce][kGroups];
#pragma unroll
    for (int down = 0; down < kOwnRows; down += kRowsAtOnce) {
#pragma unroll
      for (int group = 0; group < kGroups; ++group)
        narrow[down / kRowsAtOnce][group] = at<uint2>(moved(from, down) + group * kGroupStride);
    }
    __syncwarp();
#pragma unroll
    for (int down = 0; down < kOwnRows; down += kRowsAtOnce) {
      const auto factors = factors_of(down + lane / kLanes);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const uint2 words = narrow[down / kRowsAtOnce][group];
        at<uint4>(moved(to, down) + group * kGroupStride) =
            widened<T>(words.x, words.y, factors, factors);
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
