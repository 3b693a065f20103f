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
  int* prefix_count;
  // These are null unless prefixes are shared. Their items come before the sequences' own.
  Prefix* prefixes;
  Sharer* sharers;
  SharedQuery* shared_queries;

  // Of all batch entries together.
  JF_HOST_DEVICE int sequences() const {
    return params.inputs.shape.batch * sequences_in_entry.value<int>();
  }
};

static_assert(sizeof(SharedQuery) == kSharedQueryBytes);

// The first key of a sequence that no prefix has.
JF_DEVICE int own_begin_of(const Work& work, int number) {
  return work.sharers == nullptr ? 0 : work.sharers[number].own_begin;
}

JF_DEVICE Sequence sequence_at(const Work& work, int number) {
  const int index = work.sequences_in_entry.take_remainder(number);
  return paged_sequence(work.params.inputs, number, index);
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
  static constexpr bool kSharesPrefixes = true;
  static constexpr bool kStepsInOrder = true;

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
    const int first_own_item = job.plans[0].first_item;
    if (turn >= job.plans[job.sequences()].first_item) return {};
    const AttentionInputs& inputs = job.params.inputs;
    const bool is_prefix = turn < first_own_item;
    const auto starts_before = [&](int own) { return job.prefixes[own].plan.first_item <= turn; };
    const Prefix* prefix =
        is_prefix ? job.prefixes + search(*job.prefix_count, starts_before) : nullptr;
    const int leader =
        is_prefix ? prefix->leader : sequence_holding<&SequencePlan::first_item>(job, turn);
    const SequencePlan& plan = is_prefix ? prefix->plan : job.plans[leader];
    const int begin = is_prefix ? prefix->seen.begin : own_begin_of(job, leader);
    Sequence sequence = sequence_at(job, leader);
    if (is_prefix) sequence.band = prefix->band(), sequence.queries = {0, prefix->queries};
    const int group = job.group.template value<int>(), queries = sequence.band.rows;
    const int row_tiles = ceil_div(queries * group, Rows::kQueries), own = turn - plan.first_item;
    int part = own / row_tiles;
    const int tile = row_tiles - 1 - (own - part * row_tiles);
    const int key_head = job.key_heads.take_remainder(part);
    const float key_scale = scale_in(job.scales.keys, sequence.batch, key_head * group);
    Item item = Rows::describe(job, sequence, key_head, tile * Rows::kQueries, queries,
                               entry_of<float>(inputs.scale, sequence.batch) * key_scale);
    item.value_scale = scale_in(job.scales.values, sequence.batch, key_head * group);
    item.sharers = is_prefix ? job.shared_queries + prefix->first_query : nullptr;
    item.keys.seen = item.keys.seen.from(begin);
    item.inner = item.inner.from(is_prefix ? prefix->inner_begin : begin);
    item.steps = part_of(item.keys.seen.tiles(Rows::kKeys), part, plan.parts);
    item.is_partial = plan.parts > 1 || is_prefix || begin > 0;
    if (item.is_partial)
      item.first_result = plan.first_partial + part * queries * inputs.shape.heads;
    item.turn = turn;
    item.has_sinks = part == 0 && !is_prefix;
    item.is_only_tile = 2 * queries * group <= Rows::kQueries || (row_tiles == 1 && !is_prefix);
    return item;
  }
};

}  // namespace jax_fused::serving
