// The keys that a list names, numbered in the list's order.
#pragma once

#include "kernels/attention/core/list_params.h"
#include "kernels/attention/core/sequence.cuh"
#include "kernels/common/fragment.cuh"

namespace jax_fused {

// The position of a listed key within its sequence, or -1 for padding.
JF_DEVICE int listed_position(const KeyLists& lists, const int* list, int key) {
  const int within = lists.block_keys.take_remainder(key);
  const int block = key < lists.count ? __ldg(list + key) : -1;
  return lists.has(block) ? block * lists.block_keys.value<int>() + within : -1;
}

// For a whole warp: how many keys a list has before the padding at its end.
JF_DEVICE int listed_before_padding(const KeyLists& lists, const int* list) {
  constexpr int kAtOnce = 4 * kWarpSize;
  int count = 0;
#pragma unroll 1
  for (int end = lists.count; end > 0 && count == 0; end -= kAtOnce) {
#pragma unroll
    for (int back = kAtOnce; back > 0; back -= kWarpSize) {
      const int own = end - back + lane_index();
      if (lists.has(own >= 0 ? __ldg(list + own) : -1)) count = own + 1;
    }
    count = __reduce_max_sync(~0u, count);
  }
  return count * lists.block_keys.value<int>();
}

// For a whole warp: the sequence that a row of the queries belongs to.
template <bool kIsPaged>
JF_DEVICE Sequence sequence_of_row(const AttentionInputs& inputs, int batch, int row) {
  int index = 0;
  if (inputs.sequences > 0) {
    const int* starts = entries_of<int>(inputs.queries.starts, batch, inputs.sequences + 1);
    index = search(inputs.sequences, [&](int own) { return __ldg(starts + own) <= row; });
  }
  if (kIsPaged) return paged_sequence(inputs, batch, index);
  return inputs.sequences > 0 ? packed_sequence(inputs, batch, index)
                              : padded_sequence<false, true>(inputs, batch);
}

}  // namespace jax_fused
