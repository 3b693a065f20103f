// ALiBi, z -= slope * |position - key|, and the gradient of its slopes.
#pragma once

#include "kernels/attention/policy/gradient_tile.cuh"

namespace jax_fused {

// Calls visit(entry, distance): the query's position minus the key's, or its negative.
template <typename Fragment, bool kTransposed, typename Visit>
JF_DEVICE void by_distance(Fragment& fragment, const TileOrigin<kTransposed>& at, Visit visit) {
  int first = at.row - at.column - Fragment::column(0) +
              (kTransposed ? -at.sequence.offset : at.sequence.offset);
  // Hiding the value keeps the compiler from holding all distances in registers for a later call.
  asm volatile("" : "+r"(first));
  const float rows[2] = {static_cast<float>(first + Fragment::row(0)),
                         static_cast<float>(first + Fragment::row(1))};
  fragment.for_each(
      [&](float& entry, int r, int c) { visit(entry, rows[r] - (c / 2 * 8 + c % 2)); });
}

template <typename Fragment, bool kTransposed>
JF_DEVICE void add_alibi(Fragment& logits, float slope, const TileOrigin<kTransposed>& at) {
  by_distance(logits, at,
              [&](float& logit, float distance) { logit = with_alibi(logit, slope, distance); });
}

JF_DEVICE float* slope_gradient_at(const RowsOperand& d_slopes, const Sequence& sequence, int head,
                                   int key) {
  return static_cast<float*>(const_cast<void*>(d_slopes.data)) +
         (d_slopes.row(sequence.batch, head, 0) +
          d_slopes.key_stride * (sequence.keys.start + key));
}

// Where `d_slopes` has a place for each key, a warp adds only to that of its first. No two warps
// then share one, so the order of the additions is fixed.
template <typename Fragment>
JF_DEVICE void add_slope_gradient(Fragment& d_logits, const RowsOperand& d_slopes,
                                  const TileOrigin<true>& at) {
  float sum = 0;
  by_distance(d_logits, at,
              [&](float& d_logit, float distance) { sum = with_alibi(sum, d_logit, distance); });
  sum = sum_across<kWarpSize>(sum);
  const int key = at.key() + Fragment::first_row_of_warp();
  float* const place = slope_gradient_at(d_slopes, at.sequence, at.head, key);
  if (lane_index() == 0 && key < at.sequence.band.columns) atomicAdd(place, sum);
}

}  // namespace jax_fused
