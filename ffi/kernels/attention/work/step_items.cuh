// The sequences of a step, numbered through all batch entries, and their items.
#pragma once

#include "kernels/attention/rows/group_rows.cuh"
#include "kernels/attention/work/step.h"

namespace jax_fused::serving {

// The argument of all three kernels.
struct Work : GroupWork {
  Scales scales;
  Tiling tiling;
  Divisor heads;
  Divisor sequences_in_entry;
  int* counter;
  SequencePlan* plans;  // one for each sequence, and one more with the totals

  // Of all batch entries together.
  JF_HOST_DEVICE int sequences() const {
    return params.inputs.shape.batch * sequences_in_entry.value<int>();
  }
};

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
  return search(work.sequences(), [&](int own) { return work.plans[own].*kFirst <= place; });
}

// The work of a main kernel, whose persistent blocks take items from the counter.
struct StepWork : Work {
  static constexpr Cache kCache = Cache::kPaged;
  static constexpr bool kIsPersistent = true;

  static JF_DEVICE int key_tile(const Item&, int step) { return step; }

  // These two are for a whole warp.
  template <typename Rows>
  static JF_DEVICE Item take(const typename Rows::Job& job) {
    return describe<Rows>(job, uniform(lane_index() == 0 ? atomicAdd(job.counter, 1) : 0));
  }

  // Tiles of rows vary fastest, then key heads, so that the blocks which run at one time read the
  // same pages. The last tile comes first, as it sees the most keys.
  template <typename Rows>
  static JF_DEVICE Item describe(const typename Rows::Job& job, int turn) {
    if (turn >= job.plans[job.sequences()].first_item) return {};
    const AttentionInputs& inputs = job.params.inputs;
    const int number = sequence_holding<&SequencePlan::first_item>(job, turn);
    const SequencePlan plan = job.plans[number];
    const Sequence sequence = sequence_at(job, number);
    const int group = job.group.template value<int>(), queries = sequence.band.rows;
    const int row_tiles = ceil_div(queries * group, Rows::kQueries), own = turn - plan.first_item;
    int part = own / row_tiles;
    const int tile = row_tiles - 1 - (own - part * row_tiles);
    const int key_head = job.key_heads.take_remainder(part);
    const auto scale_in = [&](const RowsOperand& scales) {
      return scales.data == nullptr ? 1 : entry_of<float>(scales, sequence.batch, key_head * group);
    };
    Item item =
        Rows::describe(job, sequence, key_head, tile, queries,
                       entry_of<float>(inputs.scale, sequence.batch) * scale_in(job.scales.keys));
    item.value_scale = scale_in(job.scales.values);
    item.steps = part_of(item.steps, part, plan.parts);
    item.is_partial = plan.parts > 1;
    if (item.is_partial)
      item.first_result = plan.first_partial + part * queries * inputs.shape.heads;
    item.turn = turn;
    item.has_sinks = part == 0;
    item.is_only_tile = row_tiles == 1;
    return item;
  }
};

}  // namespace jax_fused::serving
