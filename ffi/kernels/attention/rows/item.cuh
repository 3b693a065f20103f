// An item of a step's work, and its way past the keys.
#pragma once

#include "kernels/attention/rows/missing_pages.cuh"
#include "kernels/attention/work/step_items.cuh"

namespace jax_fused::serving {

struct Item {
  Sequence sequence;
  int first_head;  // of the group
  int first_row;   // among the sequence's queries times the group's heads
  int rows;        // 0 marks the end of the work
  Span steps;
  Span seen;          // the table's keys that any row sees; no others are read
  Span inner;         // those that need no masking by the band
  int first_partial;  // of this part; -1 if the sequence isn't split
  bool has_sinks;
  bool misses_pages;  // The loader may set it, before the item's last step.
  bool is_only_tile;  // of its sequence's rows, so that no other item reads its keys
  float scale;        // with that of the keys in it
  float factor;
  float value_scale;
  int key_head;
  int first_key_row;  // of the pool, where batch entries have their own; like the next
  int first_value_row;
  const int* table;

  // Rows beyond the last repeat it.
  JF_DEVICE Row row_at(const Work& work, int row) const {
    int query = first_row + lesser(row, rows - 1);
    const int head = first_head + work.group.take_remainder(query);
    return {query, head};
  }

  JF_DEVICE bool is_partial() const { return first_partial >= 0; }

  // A row's place in the output, or among the partial results.
  JF_DEVICE int result_row(const Work& work, int own) const {
    const AttentionShape& shape = work.params.inputs.shape;
    const Row row = row_at(work, own);
    return is_partial() ? first_partial + row.query * shape.heads + row.head
                        : output_row(shape, sequence, row.query, row.head);
  }

  JF_DEVICE void write_residual(const Work& work, int result_row, SplitLse lse) const {
    if (is_partial()) {
      work.partial_residuals[result_row] = lse;
    } else {
      write_lse(work.params, result_row, lse);
    }
  }
};

// For a whole warp. Tiles of rows vary fastest, then key heads, so that the blocks which run at
// one time read the same pages. The last tile comes first, as it sees the most keys.
template <typename T, typename Traits, typename Policy, typename Job>
JF_DEVICE Item describe_item(const Job& job, int turn) {
  const Params& params = job.params;
  const AttentionInputs& inputs = params.inputs;
  const AttentionShape& shape = inputs.shape;
  if (turn >= job.plans[params.sequences()].first_item) return {};
  const int number = sequence_holding<&SequencePlan::first_item>(job, turn);
  const SequencePlan plan = job.plans[number];
  Item item;
  const Sequence& sequence = item.sequence = sequence_at(job, number);
  const int group = job.group.template value<int>(), batch = sequence.batch;
  const int all_rows = sequence.band.rows * group, row_tiles = ceil_div(all_rows, Traits::kRows);
  const int own = turn - plan.first_item;
  int part = own / row_tiles;
  item.first_row = (row_tiles - 1 - (own - part * row_tiles)) * Traits::kRows;
  item.key_head = job.key_heads.take_remainder(part);
  item.first_head = item.key_head * group;
  item.rows = lesser(all_rows - item.first_row, Traits::kRows);

  const int first_query = item.row_at(job, 0).query;
  const int queries = item.row_at(job, Traits::kRows).query + 1 - first_query;
  const Span seen = sequence.band.seen_by_any(first_query, queries);
  const int capacity = inputs.pages.capacity();
  item.seen = {seen.begin, lesser(seen.end, capacity)};
  item.misses_pages = seen.end > capacity;
  item.steps = part_of(seen.tiles(Traits::kKeys), part, plan.parts);
  item.first_partial =
      plan.parts > 1 ? plan.first_partial + part * sequence.band.rows * shape.heads : -1;
  item.has_sinks = part == 0;
  item.is_only_tile = row_tiles == 1;

  const auto scale_in = [&](const RowsOperand& scales) {
    return scales.data == nullptr ? 1 : entry_of<float>(scales, batch, item.first_head);
  };
  item.scale = entry_of<float>(inputs.scale, batch) * scale_in(params.key_scales);
  item.value_scale = scale_in(params.value_scales);
  // The factor and the sign are the same for all heads.
  const Policy policy(job);
  const auto constants =
      policy.template describe<Pass::kForward>(sequence, item.first_head, item.scale);
  item.factor = policy.logits.factor(constants.logits);
  item.inner = policy.inner_keys(constants, sequence, first_query, queries);
  item.inner.end = lesser(item.inner.end, capacity);

  const int tables = greater(inputs.sequences - 1, 1);
  item.table =
      static_cast<const int*>(inputs.pages.tables.data) +
      (int64_t{inputs.pages.tables.batch(batch)} * tables + sequence.index) * inputs.pages.width;
  const int pool_rows = inputs.pages.count * inputs.pages.size.value<int>();
  item.first_key_row = inputs.key.batch(batch) * pool_rows;
  item.first_value_row = inputs.value.batch(batch) * pool_rows;
  return item;
}

// One tile of an item's keys.
struct alignas(8) KeyBlock {
  enum Flag : int { kIsEdge = kClassBits + 1, kIsLast = 2 * kIsEdge };

  int key;
  int flags;  // a TileClass and any Flags

  JF_DEVICE bool is_hidden() const { return !(flags & kVisible); }
  JF_DEVICE bool is_edge() const { return flags & kIsEdge; }
  JF_DEVICE bool is_last() const { return flags & kIsLast; }
};

// Gives a whole warp the steps that an item's mask leaves. An item that has none gets one hidden
// step, so that no loop needs a case for it.
template <typename Traits, typename Policy, typename Job>
class ItemSteps {
 public:
  JF_DEVICE ItemSteps(const Job& job, const Item& item)
      : job_(job), item_(item), walker_(item.steps) {
    look_ahead();
  }

  JF_DEVICE KeyBlock take() {
    const StepWalker::VisibleTile own = ahead_;
    if (own.tile_class == 0) return {0, KeyBlock::kIsEdge | KeyBlock::kIsLast};
    look_ahead();
    const int key = own.index * Traits::kKeys;
    return {key, own.tile_class | (item_.inner.holds(key, Traits::kKeys) ? 0 : KeyBlock::kIsEdge) |
                     (ahead_.tile_class == 0 ? KeyBlock::kIsLast : 0)};
  }

 private:
  JF_DEVICE void look_ahead() {
    ahead_ = walker_.take(Policy::Mask::kHasRule,
                          [&](int step) { return class_at(step * Traits::kKeys); });
  }

  // The mask classes one head's kMapTile queries at a time, and an item's may lie across two such.
  JF_DEVICE int class_at(int key) const {
    static_assert(Traits::kRows <= kMapTile);
    const int heads =
        job_.mask_varies_by_head ? lesser(item_.rows, job_.group.template value<int>()) : 1;
    const int first = item_.row_at(job_, 0).query / kMapTile;
    const int tiles = item_.row_at(job_, Traits::kRows).query / kMapTile + 1 - first;
    int any = 0, all = kVisible;
#pragma unroll 1
    for (int i = 0; i < heads * tiles; ++i) {
      const int head = item_.row_at(job_, i % heads).head;
      const int tile_class =
          Policy(job_).mask.classify(item_.sequence, head, (first + (i >= heads)) * kMapTile, key);
      any |= tile_class;
      all &= tile_class;
    }
    return any == 0 || all != 0 ? any : any | kMixedRule;
  }

  const Job& job_;
  const Item& item_;
  StepWalker walker_;
  StepWalker::VisibleTile ahead_;
};

}  // namespace jax_fused::serving
