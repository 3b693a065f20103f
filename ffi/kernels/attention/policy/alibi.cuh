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

template <typename Fragment>
JF_DEVICE void add_slope_gradient(Fragment& d_logits, const RowsOperand& d_slopes,
                                  const TileOrigin<true>& at) {
  float sum = 0;
  by_distance(d_logits, at,
              [&](float& d_logit, float distance) { sum = with_alibi(sum, d_logit, distance); });
  sum = sum_across<kWarpSize>(sum);
  float* sums = static_cast<float*>(const_cast<void*>(d_slopes.data));
  if (lane_index() == 0) atomicAdd(sums + d_slopes.row(at.sequence.batch, at.head, 0), sum);
}

}  // namespace jax_fused
