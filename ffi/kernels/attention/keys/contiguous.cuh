// One head's rows, evenly spaced, as the portable kernels read them. What lies beyond a length gets
// no number, so it is never read, and may be NaN.
#pragma once

#include "kernels/attention/core/head_sizes.h"
#include "kernels/attention/core/sequence.cuh"
#include "kernels/sm80/tile.cuh"

namespace jax_fused::portable {

// One head's rows from `query` on: of the queries, or of an array like them with `size` entries.
template <typename T>
JF_DEVICE sm80::StridedRows<T> query_rows(const HeadsOperand& array, int size,
                                          const Sequence& sequence, int head, int query) {
  const uint32_t first =
      array.layout.row(array.batch(sequence.batch), sequence.queries.start + query, head);
  return {static_cast<const T*>(array.data), size, first,
          static_cast<uint32_t>(array.layout.token_rows), sequence.band.rows - query};
}

// The same for keys or values.
template <typename T>
JF_DEVICE sm80::StridedRows<T> key_rows(const HeadsOperand& array, int size,
                                        const Sequence& sequence, int key_head, int key) {
  const RowLayout& layout = array.layout;
  const uint32_t first = layout.row_in_slot(
      layout.token(array.batch(sequence.batch), sequence.keys.start + key), key_head);
  return {static_cast<const T*>(array.data), size, first, static_cast<uint32_t>(layout.token_rows),
          sequence.band.columns - key};
}

// For a warp: the part of a wide head's scores whose columns aren't in shared memory. Adds the
// products of 16 rows with kColumns rows, over all columns but the kPartColumns from `first_own`
// on. A sum's terms may come in any order, so each lane reads 16 neighbouring bytes of a row
// straight into the registers of two steps.
template <typename T, int kColumns>
JF_DEVICE void add_other_columns(Sums<kColumns>& sums, const sm80::StridedRows<T>& left,
                                 const sm80::StridedRows<T>& right, int first_own) {
  static_assert(kIsHalf<T>);
  const int lane = lane_index();
#pragma unroll 1
  for (int first = 0; first < left.size; first += 2 * sm80::kStepDepth<T>) {
    if (first == first_own) first += kPartColumns;
    const int column = first + lane % 4 * 8;
    const auto load = [&](const sm80::StridedRows<T>& rows, int row) {
      const auto [number, exists] = rows.at(row + lane / 4);
      const T* const source = rows.array + uint64_t{number} * uint32_t(rows.size) + column;
      return exists && column < rows.size ? __ldg(reinterpret_cast<const uint4*>(source)) : uint4{};
    };
    const uint4 upper = load(left, 0), lower = load(left, 8);
#pragma unroll
    for (int row = 0; row < kColumns; row += 8) {
      const uint4 words = load(right, row);
      float* const own = sums.values + row / 2;
      sm80::multiply_add<T>(own, {upper.x, lower.x, upper.y, lower.y}, words.x, words.y);
      sm80::multiply_add<T>(own, {upper.z, lower.z, upper.w, lower.w}, words.z, words.w);
    }
  }
}

}  // namespace jax_fused::portable
