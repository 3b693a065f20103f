// The sequences of a step, numbered through all batch entries.
#pragma once

#include "kernels/attention/core/epilogue.cuh"
#include "kernels/attention/core/sequence.cuh"
#include "kernels/attention/work/step.h"
#include "kernels/common/fragment.cuh"

namespace jax_fused::serving {

// Lengths and offsets are clamped, so that none leads outside the queries or the table.
JF_DEVICE Sequence sequence_at(const Work& work, int number) {
  const AttentionInputs& inputs = work.params.inputs;
  const AttentionShape& shape = inputs.shape;
  const int count = work.sequences_in_entry.value<int>();
  const int index = work.sequences_in_entry.take_remainder(number), batch = number;
  const auto own = [&](const BatchOperand& operand) {
    return __ldg(entries_of<int>(operand, batch, count) + index);
  };
  Sequence sequence = {batch, index, own(inputs.offset), {0, shape.queries}, {0, shape.keys}};
  const int keys = clamped(own(inputs.keys.lengths), 0, shape.keys);
  int queries = shape.queries;
  if (inputs.sequences > 0) {
    const int* ends = entries_of<int>(inputs.queries.starts, batch, count + 1) + index;
    const int start = clamped(__ldg(ends), 0, shape.queries);
    sequence.queries = {start, clamped(__ldg(ends + 1), start, shape.queries) - start};
    queries = index == count - 1 ? 0 : sequence.queries.size;
  } else if (inputs.queries.lengths.data != nullptr) {
    queries = clamped(own(inputs.queries.lengths), 0, shape.queries);
  }
  sequence.band = Band::of(inputs.window, sequence.offset, queries, keys);
  return sequence;
}

// For a whole warp: the sequence that holds entry `place` of one of the plan's lists.
template <int SequencePlan::* kFirst>
JF_DEVICE int sequence_holding(const Work& work, int place) {
  int number = 0;
#pragma unroll 1
  for (int left = work.params.sequences(); left > 1;) {
    const int stride = ceil_div(left, kWarpSize), ahead = lane_index() * stride;
    const bool is_before = ahead < left && work.plans[number + ahead].*kFirst <= place;
    const int skipped = (__popc(__ballot_sync(~0u, is_before)) - 1) * stride;
    number += skipped;
    left = lesser(stride, left - skipped);
  }
  return number;
}

// The row of the output, and of the log-sum-exp.
JF_DEVICE int output_row(const AttentionShape& shape, const Sequence& sequence, int query,
                         int head) {
  return (sequence.batch * shape.queries + sequence.queries.start + query) * shape.heads + head;
}

}  // namespace jax_fused::serving
