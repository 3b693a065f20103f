// Copies rows that lie anywhere in global memory to a tile, 16 bytes for each lane at a time. So
// pages may have any size.
//
// A tile is slabs whose rows have 128 bytes, with the pieces of row r permuted by xor with r % 8.
// That is the layout of an sm90::SharedTile, and of an array of narrow sm80::SharedTiles.
#pragma once

#include "kernels/attention/serving/item.cuh"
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
};

// One warp's kOwnRows rows of a tile with kRows.
template <typename T, int kRows, int kColumns, int kOwnRows>
class WarpCopy {
 public:
  JF_DEVICE WarpCopy(void* tile, int first_row)
      : tile_(static_cast<char*>(tile)), first_row_(first_row) {}

  JF_DEVICE void start(const SourceRows& from, bool is_float8) const {
    if (kIsHalf<T> && is_float8) return start_copies<2>(from);
    start_copies<1>(from);
  }

  // Readies the entries for the tensor cores, once the copies have ended. A lane touches only
  // what it has copied itself, so no barrier is needed before.
  JF_DEVICE void settle(bool is_float8) const {
    if constexpr (kIsHalf<T>) {
      if (!is_float8) return;
      for_each_piece<2>([&](uint32_t offset) {
        const uint4 narrow = piece_at(offset);
        piece_at(offset) = widened<T>(narrow.x, narrow.y);
        piece_at(offset ^ kVectorBytes) = widened<T>(narrow.z, narrow.w);
      });
    } else {
      for_each_piece<1>([&](uint32_t offset) {
        const auto rounded = [](uint32_t x) { return sm80::rounded_to_tf32(__uint_as_float(x)); };
        uint4& piece = piece_at(offset);
        piece = {rounded(piece.x), rounded(piece.y), rounded(piece.z), rounded(piece.w)};
      });
    }
  }

 private:
  static constexpr int kSlabs = kColumns * sizeof(T) / kSlabBytes;
  static constexpr int kSlabStride = kRows * kSlabBytes;
  static constexpr int kRowPieces = kSlabBytes / kVectorBytes;

  JF_DEVICE uint4& piece_at(uint32_t offset) const {
    return *reinterpret_cast<uint4*>(tile_ + offset);
  }

  // Calls visit(row, piece, offset, is_own) for this lane's pieces of the first slab. A piece of
  // float8 grows to two, and waits in the place of the first.
  template <int kGrowth, typename Visit>
  JF_DEVICE void for_each_row(Visit visit) const {
    constexpr int kLanes = kRowPieces / kGrowth, kRowsAtOnce = kWarpSize / kLanes;
    const uint32_t lane = lane_index(), piece = lane % kLanes;
#pragma unroll
    for (int done = 0; done < kOwnRows; done += kRowsAtOnce) {
      const uint32_t own = done + lane / kLanes, row = first_row_ + own;
      visit(own, piece, row * kSlabBytes + (piece * kGrowth ^ row % 8) * kVectorBytes,
            kOwnRows >= kRowsAtOnce || own < kOwnRows);
    }
  }

  template <int kGrowth, typename Visit>
  JF_DEVICE void for_each_piece(Visit visit) const {
    for_each_row<kGrowth>([&](int, int, uint32_t offset, bool is_own) {
      if (!is_own) return;
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) visit(offset + slab * kSlabStride);
    });
  }

  template <int kGrowth>
  JF_DEVICE void start_copies(const SourceRows& from) const {
    const uint32_t tile = __cvta_generic_to_shared(tile_);
    for_each_row<kGrowth>([&](int row, int piece, uint32_t offset, bool is_own) {
      const int number = __shfl_sync(~0u, from.own, row);
      if (!is_own) return;
      const int bytes_left = number < 0 ? 0 : from.width - piece * kVectorBytes;
      const char* source =
          from.first + piece * kVectorBytes + uint64_t{static_cast<uint32_t>(number)} * from.stride;
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        const int further = slab * kSlabBytes / kGrowth;
        sm80::start_copy(tile + offset + slab * kSlabStride, source + further,
                         further < bytes_left);
      }
    });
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

  JF_DEVICE PagedKey(const Work& work, const Item& item, Step step, int within_step) {
    int key = step.key + within_step;
    if (step.is_hidden() || !item.seen.holds(key, 1)) return;
    slot_ = work.params.inputs.pages.size.take_remainder(key);
    page_ = __ldg(item.table + key);
  }

  template <typename T>
  JF_DEVICE SourceRows keys(const Params& params, const Item& item) const {
    const int size = params.inputs.shape.head_size;
    return rows<T>(params, item.keys, size, size);
  }

  template <typename T>
  JF_DEVICE SourceRows values(const Params& params, const Item& item) const {
    const AttentionShape& shape = params.inputs.shape;
    return rows<T>(params, item.values, params.is_latent ? shape.head_size : shape.value_size,
                   shape.value_size);
  }

 private:
  template <typename T>
  JF_DEVICE SourceRows rows(const Params& params, const char* first, int stored, int size) const {
    const Pages& pages = params.inputs.pages;
    const int entry_bytes = params.is_float8() ? 1 : sizeof(T);
    const int row = clamped(page_, 0, pages.count - 1) * pages.size.value<int>() + slot_;
    return {first, static_cast<uint32_t>(params.inputs.shape.key_heads * stored * entry_bytes),
            size * entry_bytes, slot_ < 0 ? -1 : row};
  }

  int page_ = 0;
  int slot_ = -1;
};

}  // namespace jax_fused::serving
