// What one batch entry's options say about its scores.
#pragma once

#include "kernels/attention/attention.h"
#include "kernels/attention/band.h"
#include "kernels/common/logits.cuh"

namespace jax_fused {

template <typename Value>
JF_DEVICE Value entry_of(const BatchOperand& operand, int batch) {
  return __ldg(static_cast<const Value*>(operand.data) + operand.batch(batch));
}

JF_DEVICE int length_of(const BatchOperand& lengths, int batch, int limit) {
  return lengths.data == nullptr ? limit : clamped(entry_of<int>(lengths, batch), 0, limit);
}

JF_DEVICE Band band_of(const AttentionInputs& inputs, int batch) {
  return Band::of(inputs.window, entry_of<int>(inputs.offset, batch),
                  length_of(inputs.query_lengths, batch, inputs.shape.queries),
                  length_of(inputs.key_lengths, batch, inputs.shape.keys));
}

// Whether all tiles take the same time.
inline bool is_even(const AttentionInputs& inputs) {
  return inputs.window.is_open() && !inputs.query_lengths.data && !inputs.key_lengths.data;
}

// Sets what `band` hides to `fill`, in a fragment whose corner is at (row, column). Each of a
// thread's rows gets a mask of bits, which costs one instruction an entry to apply.
template <typename Fragment>
JF_DEVICE void hide_outside(const Band& band, int row, int column, float fill, Fragment& scores) {
  static_assert(Fragment::kPerRow <= 32);
  const auto before = [&](int limit) -> uint32_t {
    const int ahead = clamped(limit - column - Fragment::column(0), 0, 4 * Fragment::kPerRow);
    return (uint64_t{1} << (ahead / 8 * 2 + lesser(ahead % 8, 2))) - 1;
  };
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const Span seen = band.seen_by_any(row + Fragment::row(r), 1);
    const uint32_t visible = before(seen.end) & ~before(seen.begin);
#pragma unroll
    for (int c = 0; c < Fragment::kPerRow; ++c) {
      if (!(visible >> c & 1)) scores.at(r, c) = fill;
    }
  }
}

}  // namespace jax_fused
