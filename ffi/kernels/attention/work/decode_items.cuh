// The decode kernel's work, which is fixed by the shapes: each block has one item. The `splits`
// blocks of a tile of rows take its steps in turn, which shares out the live part of a cache.
#pragma once

#include "kernels/attention/rows/group_rows.cuh"
#include "kernels/common/loads.cuh"

namespace jax_fused {

struct DecodeWork : GroupWork {
  static constexpr Cache kCache = Cache::kEither;
  static constexpr bool kMayBeClustered = true;

  Divisor row_tiles;
  Divisor splits;

  static JF_DEVICE int key_tile(const Item& item, int step) {
    return item.steps.begin + (step - item.steps.begin) * item.stride;
  }

  struct Turn {
    int key_head;
    int tile;
    int split;
    int batch;
  };

  // Key heads vary fastest, as they are neighbours in memory. Only a cluster's blocks come closer.
  JF_DEVICE Turn turn_of(int block) const {
    Turn turn;
    if (params.is_clustered) turn.split = splits.take_remainder(block);
    turn.key_head = key_heads.take_remainder(block);
    turn.tile = row_tiles.take_remainder(block);
    if (!params.is_clustered) turn.split = splits.take_remainder(block);
    turn.batch = block;
    return turn;
  }

  // For a whole warp, while another waits for the lengths.
  JF_DEVICE void prefetch_table(int block) const {
    const Pages& pages = params.inputs.pages;
    constexpr int kLineEntries = 32;
    if (const int entry = lane_index() * kLineEntries; pages.tables.data && entry < pages.width)
      prefetch_to_l1(entries_of<int>(pages.tables, turn_of(block).batch, pages.width) + entry);
  }

  // With `is_whole`, the item has the keys of all splits.
  template <typename Rows>
  static JF_DEVICE Item describe(const typename Rows::Job& job, int block, bool is_whole = false) {
    const AttentionInputs& inputs = job.params.inputs;
    const auto [key_head, tile, split, batch] = job.turn_of(block);
    const float scale = entry_of<float>(inputs.scale, batch);
    const Sequence sequence =
        is_paged<kCache>(inputs)
            ? paged_sequence(inputs, batch, 0)
            : padded_sequence<false, Rows::Policy::kReadsPositions>(inputs, batch);
    Item item =
        Rows::describe(job, sequence, key_head, tile * Rows::kQueries, inputs.shape.queries, scale);
    item.stride = is_whole ? 1 : job.splits.template value<int>();
    item.has_sinks = is_whole || split == 0;
    if (is_whole) return item;
    const int first = item.steps.begin + split, left = item.steps.end - first;
    item.steps = {first, first + (left > 0 ? job.splits.quotient(left - 1) + 1 : 0)};
    if (!job.params.is_clustered)
      item.first_result = inputs.result_row(batch * item.stride + split, 0, 0);
    return item;
  }
};

}  // namespace jax_fused
