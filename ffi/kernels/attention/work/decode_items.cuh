// The decode kernel's work, which is fixed by the shapes: each block has one item. The `splits`
// blocks of a tile of rows take its steps in turn, which shares out the live part of a cache.
#pragma once

#include "kernels/attention/rows/group_rows.cuh"

namespace jax_fused {

struct DecodeWork : GroupWork {
  static constexpr Cache kCache = Cache::kEither;

  Divisor row_tiles;
  Divisor splits;

  JF_DEVICE int key_tile(const Item& item, int step) const {
    return item.steps.begin + (step - item.steps.begin) * splits.value<int>();
  }

  // Key heads vary fastest, as they are neighbours in memory.
  template <typename Rows>
  static JF_DEVICE Item describe(const typename Rows::Job& job, int turn) {
    const AttentionInputs& inputs = job.params.inputs;
    const int key_head = job.key_heads.take_remainder(turn);
    const int tile = job.row_tiles.take_remainder(turn), plane = turn;
    const int split = job.splits.take_remainder(turn), batch = turn;
    const Sequence sequence = padded_sequence<false, Rows::Policy::kReadsPositions>(inputs, batch);
    Item item = Rows::describe(job, sequence, key_head, tile * Rows::kQueries, inputs.shape.queries,
                               entry_of<float>(inputs.scale, batch));
    const int first = item.steps.begin + split, left = item.steps.end - first;
    item.steps = {first, first + (left > 0 ? job.splits.quotient(left - 1) + 1 : 0)};
    item.first_result = plane * inputs.shape.queries * inputs.shape.heads;
    item.has_sinks = split == 0;
    return item;
  }
};

}  // namespace jax_fused
