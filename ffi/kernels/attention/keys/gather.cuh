// Copies rows that lie anywhere in global memory to a tile, 16 bytes for each lane at a time. So
// pages may have any size.
//
// A tile is slabs whose rows have 128 bytes, with the pieces of row r permuted by xor with r % 8.
// That is the layout of an sm90::SharedTile, and of an array of narrow sm80::SharedTiles.
#pragma once

#include "kernels/attention/rows/item.cuh"
#include "kernels/common/float8.cuh"
#include "kernels/sm80/instructions.cuh"

namespace jax_fused::serving {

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

  // Brings the rows into the L2 cache.
  JF_DEVICE void prefetch() const {
#pragma unroll 1
    for (int done = 0; own >= 0 && done < width; done += kSlabBytes)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(at(own) + done));
  }
};

// One warp's kOwnRows rows of a tile with kRows.
template <typename T, int kRows, int kColumns, int kOwnRows>
class WarpCopy {
 public:
  JF_DEVICE WarpCopy(void* tile, int first_row)
      : tile_(static_cast<char*>(tile)), first_row_(first_row) {}

  // Float8 waits in every second slab. Its pieces must land side by side, as they lie in memory:
  // otherwise each is a request of its own, and the L2 cache can't answer so many.
  JF_DEVICE void start(const SourceRows& from, bool is_float8) const {
    if (kIsHalf<T> && is_float8) return start_copies<2>(from);
    start_copies<1>(from);
  }

  // Readies the entries for the tensor cores, once the warp's copies have ended.
  JF_DEVICE void settle(bool is_float8) const {
    if constexpr (kIsHalf<T>) {
      if (!is_float8) return;
      __syncwarp();
#pragma unroll
      for (int slab = 0; slab + 1 < kSlabs; slab += 2) widen<2>(slab);
      if (kSlabs % 2 == 1) widen<1>(kSlabs - 1);
    } else {
      for_each_row([&](int, int, uint32_t offset) {
        const auto rounded = [](uint32_t x) { return sm80::rounded_to_tf32(__uint_as_float(x)); };
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          uint4& piece = at<uint4>(offset + slab * kSlabStride);
          piece = {rounded(piece.x), rounded(piece.y), rounded(piece.z), rounded(piece.w)};
        }
      });
    }
  }

 private:
  static constexpr int kSlabs = kColumns * sizeof(T) / kSlabBytes;
  static constexpr int kSlabStride = kRows * kSlabBytes;
  static constexpr int kRowPieces = kSlabBytes / kVectorBytes;
  static_assert(kOwnRows * kRowPieces % kWarpSize == 0);

  template <typename Value>
  JF_DEVICE Value& at(uint32_t offset) const {
    return *reinterpret_cast<Value*>(tile_ + offset);
  }

  static JF_DEVICE uint32_t offset_of(uint32_t row, uint32_t piece) {
    return row * kSlabBytes + (piece ^ row % 8) * kVectorBytes;
  }

  // Calls visit(row, piece, offset) for this lane's pieces of the first slab.
  template <typename Visit>
  JF_DEVICE void for_each_row(Visit visit) const {
    const uint32_t lane = lane_index(), piece = lane % kRowPieces;
#pragma unroll
    for (int done = 0; done < kOwnRows; done += kWarpSize / kRowPieces) {
      const uint32_t own = done + lane / kRowPieces;
      visit(own, piece, offset_of(first_row_ + own, piece));
    }
  }

  template <int kGrowth>
  JF_DEVICE void start_copies(const SourceRows& from) const {
    const uint32_t tile = __cvta_generic_to_shared(tile_);
    for_each_row([&](int row, int piece, uint32_t offset) {
      const int number = __shfl_sync(~0u, from.own, row);
      const int bytes_left = number < 0 ? 0 : from.width - piece * kVectorBytes;
      const char* source = from.at(number) + piece * kVectorBytes;
#pragma unroll
      for (int slab = 0; slab < kSlabs; slab += kGrowth) {
        const int further = slab * kSlabBytes / kGrowth;
        sm80::start_copy(tile + offset + slab * kSlabStride, source + further,
                         further < bytes_left);
      }
    });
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
      return (offset ^ down % 8 * kVectorBytes) + down * kSlabBytes;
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

  char* const tile_;
  const int first_row_;
};

// This lane's row of an item, counted from `first`.
template <typename T>
JF_DEVICE SourceRows query_rows(const Work& work, const Item& item, int first) {
  const AttentionInputs& inputs = work.params.inputs;
  const AttentionShape& shape = inputs.shape;
  const int own = first + lane_index(), width = shape.head_size * sizeof(T);
  const Row row = item.row_at(work, own);
  const int token = inputs.query.batch(item.sequence.batch) * shape.queries +
                    item.sequence.queries.start + row.query;
  return {static_cast<const char*>(inputs.query.data), static_cast<uint32_t>(width), width,
          own < item.rows ? token * shape.heads + row.head : -1};
}

// Where one key lies in the pool. Making it starts the look-up of its page, so make it a step
// before its use. A key that the item doesn't see is never read, and neither is its page's id.
class PagedKey {
 public:
  PagedKey() = default;

  JF_DEVICE PagedKey(const Work& work, const Item& item, KeyBlock step, int within_step) {
    int key = step.key + within_step;
    if (step.is_hidden() || !item.seen.holds(key, 1)) return;
    slot_ = work.params.inputs.pages.size.take_remainder(key);
    page_ = __ldg(item.table + key);
  }

  // Such a key loads as zeros. See missing_pages.cuh.
  JF_DEVICE bool is_missing(const Params& params) const {
    return slot_ >= 0 && !params.inputs.pages.has(page_);
  }

  template <typename T>
  JF_DEVICE SourceRows keys(const Params& params, const Item& item) const {
    const int size = params.inputs.shape.head_size;
    return rows<T>(params, params.inputs.key, item.first_key_row, item.key_head, size, size);
  }

  template <typename T>
  JF_DEVICE SourceRows values(const Params& params, const Item& item) const {
    return rows<T>(params, params.inputs.value, item.first_value_row, item.key_head,
                   params.stored_value_size(), params.inputs.shape.value_size);
  }

 private:
  template <typename T>
  JF_DEVICE SourceRows rows(const Params& params, const BatchOperand& pool, int first_row, int head,
                            int stored, int size) const {
    const Pages& pages = params.inputs.pages;
    const int entry_bytes = params.is_float8() ? 1 : sizeof(T);
    return {static_cast<const char*>(pool.data) + head * stored * entry_bytes,
            static_cast<uint32_t>(params.inputs.shape.key_heads * stored * entry_bytes),
            size * entry_bytes,
            pages.has(page_) ? first_row + page_ * pages.size.value<int>() + slot_ : kNoRow};
  }

  // A box of the TMA that starts here lies wholly before the pool.
  static constexpr int kNoRow = -1024;

  int page_ = -1;
  int slot_ = -1;
};

}  // namespace jax_fused::serving
