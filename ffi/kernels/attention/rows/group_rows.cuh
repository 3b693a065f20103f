// Tiles whose rows are a sequence's queries times the heads of a group, which thus share one read
// of the keys. Such a tile with some or all of its keys is an item.
#pragma once

#include "kernels/attention/core/epilogue.cuh"
#include "kernels/attention/core/hidden.cuh"
#include "kernels/attention/keys/key_place.cuh"
#include "kernels/attention/policy/policy.cuh"
#include "kernels/attention/policy/rule_operands.h"

namespace jax_fused {

// One of a thread's two rows as a fragment of its own, from its entry `first` on. A policy takes
// one head at a time, and an item's rows aren't evenly spaced in the output.
template <typename Fragment, int kEntries = Fragment::kPerRow>
struct RowOf {
  static constexpr int kRows = 1;
  static constexpr int kPerRow = kEntries;

  Fragment& sums;
  int index;
  int first = 0;

  static JF_DEVICE int row(int) { return 0; }
  static JF_DEVICE int column(int c) { return Fragment::column(c); }
  JF_DEVICE decltype(auto) at(int, int c) const { return sums.at(index, first + c); }

  template <typename Visit>
  JF_DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int c = 0; c < kPerRow; ++c) visit(at(0, c), 0, c);
  }
};

// One of the queries that read a shared prefix together.
struct alignas(16) SharedQuery {
  Sequence sequence;
  int query;
};

struct Item {
  // With `sharers`, this stands for all of their queries, and shows each of them every key.
  Sequence sequence;
  const SharedQuery* sharers;
  KeySource keys;
  int first_row;  // among the sequence's queries times the group's heads
  int rows;       // 0 marks the end of the work
  Span steps;
  int stride;         // between the key tiles of two steps, in the decode kernel
  Span inner;         // the keys that need no masking by the band
  int first_result;   // the row of the results that has the sequence's first query and head
  bool is_partial;    // Its results are then the job's `partials`.
  bool has_sinks;     // Of the items that share a tile's keys, only one does.
  bool misses_pages;  // The loader may set it, before the item's last step.
  bool is_only_tile;  // of its sequence's rows, so that no other item reads its keys
  float scale;        // with that of the keys in it
  float factor;
  float value_scale;
  int turn;
};

// One of a serving::Scales.
JF_DEVICE float scale_in(const RowsOperand& scales, int batch, int head) {
  return scales.data == nullptr ? 1 : entry_of<float>(scales, batch, head);
}

// What every kernel over such tiles is given.
struct GroupWork {
  static constexpr bool kSharesPrefixes = false;
  static constexpr bool kMayBeClustered = false;
  static constexpr bool kStepsInOrder = false;  // Each step's keys then follow the last one's.

  AttentionParams params;
  Results partials;
  Divisor group;
  Divisor key_heads;
  bool mask_varies_by_head;

  // `rule` may be null.
  void set(const AttentionParams& given, const RuleOperands* rule) {
    const AttentionShape& shape = given.inputs.shape;
    params = given;
    group = Divisor(shape.heads / shape.key_heads);
    key_heads = Divisor(shape.key_heads);
    mask_varies_by_head = given.inputs.mask_classes.head_stride != 0;
    for (int i = 0; rule != nullptr && i < RuleOperands::kCapacity; ++i)
      mask_varies_by_head |= rule->each[i].rows.head_stride != 0;
  }
};

// `Work` is a GroupWork that says where an item's steps lie, and which Cache they read.
template <typename TypesPart, typename TraitsPart, typename PolicyPart, typename Work>
struct GroupRows {
  using Types = TypesPart;
  using Traits = TraitsPart;
  using Policy = PolicyPart;
  using Job = WithOperands<Work, typename Policy::Operands>;
  using Tile = Item;
  using Place = KeyPlace<typename Types::Input, Work::kCache>;
  using Softmax = OnlineSoftmax<typename Types::Product>;
  using Epilogue = jax_fused::Epilogue<typename Types::Output>;

  static constexpr int kQueries = Traits::kQueries;
  static constexpr int kKeys = Traits::kKeys;
  static constexpr bool kMayDrop = false;
  static constexpr bool kMayKeepRemainder = false;  // in the Hopper kernel
  // Masks and segments come only with contiguous keys.
  static constexpr int kMaps = Work::kCache == Cache::kPaged ? 0 : kMixedArrays;

  struct Row {
    int query;
    int head;
  };

  // Rows beyond the last repeat it.
  static JF_DEVICE Row row_at(const Job& job, const Item& item, int row) {
    int query = item.first_row + lesser(row, item.rows - 1);
    const int member = job.group.take_remainder(query);
    return {query, item.keys.head * job.group.template value<int>() + member};
  }

  // Makes a row's query count within its own sequence, and gives that.
  static JF_DEVICE Sequence enter(const Item& item, Row& row) {
    if (!Work::kSharesPrefixes || item.sharers == nullptr) return item.sequence;
    const SharedQuery& own = item.sharers[row.query];
    row.query = own.query;
    return own.sequence;
  }

  // An item with all of its keys, whose results are final. Its rows end before query `end`.
  static JF_DEVICE Item describe(const Job& job, const Sequence& sequence, int key_head,
                                 int first_row, int end, float scale) {
    const AttentionInputs& inputs = job.params.inputs;
    const int group = job.group.template value<int>();
    Item item = {sequence};
    item.keys.head = key_head;
    item.first_row = first_row;
    item.rows = lesser(end * group - item.first_row, kQueries);
    const int first = row_at(job, item, 0).query;
    const int queries = row_at(job, item, kQueries).query + 1 - first;
    item.keys = KeySource::of<Work::kCache>(inputs, sequence, key_head,
                                            sequence.band.seen_by_any(first, queries));
    item.steps = item.keys.seen.tiles(kKeys);
    item.first_result = inputs.result_row(sequence.batch, sequence.queries.start, 0);
    item.scale = scale;
    item.value_scale = 1;
    // The factor and the sign are the same for all heads.
    const Policy policy(job);
    const auto constants = constants_of(job, item, key_head * group);
    item.factor = policy.logits.factor(constants.logits);
    item.inner = policy.inner_keys(constants, sequence, first, queries);
    return item;
  }

  static JF_DEVICE int first_column(const Job&) { return 0; }
  static JF_DEVICE KeySource keys(const Job&, const Item& item) { return item.keys; }
  static JF_DEVICE int position(const Job&, const Item&, int key) { return key; }
  static JF_DEVICE float factor(const Job&, const Item& item) { return item.factor; }
  static JF_DEVICE StepWalker walk(const Item& item) { return StepWalker(item.steps); }

  // For a whole warp: the first key plus the TileClass, or 0 after the last step.
  static JF_DEVICE int next_step(const Job& job, const Item& item, StepWalker& walker) {
    const auto [index, tile_class] =
        walker.take((kMaps || Policy::Mask::kHasRule) && Policy(job).mask.skips_tiles(),
                    [&](int own) { return class_at(job, item, job.key_tile(item, own) * kKeys); });
    return tile_class == 0 ? 0 : job.key_tile(item, index) * kKeys + tile_class;
  }

  // This lane's row, counted from `first`.
  static JF_DEVICE SourceRows queries(const Job& job, const Item& item, int first) {
    const int own = first + lane_index();
    Row row = row_at(job, item, own);
    const Sequence sequence = enter(item, row);
    return query_source<typename Types::Input>(job.params.inputs, sequence, row.head, row.query,
                                               own < item.rows);
  }

  // How many of the rows from `first` on have results.
  static JF_DEVICE int count(const Item& item, int first) { return item.rows - first; }

  static JF_DEVICE bool may_see(const Item& item, int first, int, int) { return first < item.rows; }

  // For the scores of the rows from `first` on.
  template <typename Fragment>
  static JF_DEVICE void make_logits(const Job& job, const Item& item, int first, int step,
                                    Fragment (&scores)[1]) {
    const int key = step & ~kClassBits;
    make_logits(job, item, first, key, step,
                step & kMaps || !item.inner.holds(key, 4 * Fragment::kPerRow), scores[0]);
  }

  // The same for scores that aren't the true ones.
  template <typename Fragment>
  static JF_DEVICE void probe(const Job& job, const Item& item, int first, int step,
                              Fragment (&scores)[1]) {
    make_logits(job, item, first, step, scores);
  }

  // Whether the logits of a step that is no edge are its scaled scores.
  static JF_DEVICE bool is_plain(const Job& job, int step) {
    return !(Policy::Mask::kHasRule && step & kMixedRule) && Policy(job).logits.is_plain();
  }

  // A step that isn't kVisible must be an edge.
  template <typename Fragment>
  static JF_DEVICE void make_logits(const Job& job, const Item& item, int first, int key,
                                    int step_class, bool is_edge, Fragment& scores) {
    const Policy policy(job);
    const int by_rule = Policy::Mask::kHasRule ? step_class & kMixedRule : 0;
    if (!is_edge && is_plain(job, step_class)) return;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      RowOf<Fragment> logits = {scores, r};
      Row row = row_at(job, item, first + Fragment::row(r));
      const Sequence sequence = enter(item, row);
      const auto constants =
          policy.template describe<Pass::kForward>(sequence, row.head, item.scale);
      const int own_class = step_class & kMaps
                                ? policy.mask.classify(sequence, row.head, row.query, key)
                                : (step_class & kVisible) | by_rule;
      policy.logits.apply(logits, constants.logits, {sequence, row.head, row.query, key}, [] {});
      // A hidden row is masked as if its keys lay beyond the last.
      const int column = own_class & kVisible ? key : sequence.band.columns;
      policy.finish_logits(logits, constants, {sequence, row.head, row.query, column}, own_class,
                           is_edge);
    }
  }

  static JF_DEVICE float sink_of(const Job& job, const Item& item, Row row) {
    return item.has_sinks && row.query < item.sequence.band.rows
               ? jax_fused::sink_of(job.params.inputs, item.sequence.batch, row.head)
               : -kInfinity<float>;
  }

  static JF_DEVICE const Results& results(const Job& job, const Item& item) {
    return item.is_partial ? job.partials : job.params;
  }

  static JF_DEVICE int result_row(const Job& job, const Item& item, Row row) {
    return item.first_result + job.params.inputs.results.row_in_slot(row.query, row.head);
  }

  static JF_DEVICE typename Epilogue::Target output_of(const Job& job, const Item& item, int row,
                                                       int column) {
    const int size = job.params.inputs.shape.value_size;
    const int64_t index = result_row(job, item, row_at(job, item, row));
    return {static_cast<typename Types::Output*>(results(job, item).output) + index * size + column,
            0, row < item.rows, size - column};
  }

  // A row that saw no key is zero, whatever the values' scale.
  static JF_DEVICE float scaled(const Item& item, float factor) {
    return factor == 0 ? 0 : factor * item.value_scale;
  }

  // The results of the rows from `first` on, in the columns from `column` on.
  template <typename Fragment>
  static JF_DEVICE void write(const Job& job, const Item& item, int first, int column,
                              const Softmax& softmax, const Fragment& output) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int own = first + Fragment::row(r);
      if (__all_sync(~0u, own >= item.rows)) break;
      const Row row = row_at(job, item, own);
      RowFactors both;
      const SplitLse lse =
          Epilogue::finish(job.params, softmax, r, sink_of(job, item, row), 1, both);
      if (own < item.rows && column == 0 && lane_index() % 4 == 0)
        write_lse(results(job, item), result_row(job, item, row), lse);
      const RowFactors factors = {{scaled(item, both.output[r])}, {scaled(item, both.exact[r])}};
      const auto target = output_of(job, item, own, column);
      // Runs of 128 columns spare registers.
      constexpr int kRun = lesser(Fragment::kPerRow, 32);
      in_runs<Fragment::kPerRow / kRun, 1>([&](int run) {
        Epilogue::store(results(job, item), RowOf<const Fragment, kRun>{output, r, run * kRun},
                        factors, target.from_column(4 * run * kRun));
      });
    }
  }

 protected:
  static JF_DEVICE auto constants_of(const Job& job, const Item& item, int head) {
    return Policy(job).template describe<Pass::kForward>(item.sequence, head, item.scale);
  }

 private:
  // The mask classes one head's kMapTile queries at a time, and an item's may lie across two such.
  static JF_DEVICE int class_at(const Job& job, const Item& item, int key) {
    static_assert(kQueries <= kMapTile && kKeys <= kMapTile);
    const int heads =
        job.mask_varies_by_head ? lesser(item.rows, job.group.template value<int>()) : 1;
    const int first = row_at(job, item, 0).query / kMapTile;
    const int tiles = row_at(job, item, kQueries).query / kMapTile + 1 - first;
    int any = 0, all = kVisible;
#pragma unroll 1
    for (int i = 0; i < heads * tiles; ++i) {
      const bool is_second = i >= heads;
      const int head = row_at(job, item, is_second ? i - heads : i).head;
      const int tile_class =
          Policy(job).mask.classify(item.sequence, head, (first + is_second) * kMapTile, key);
      any |= tile_class;
      all &= tile_class;
    }
    return any == 0 || all != 0 ? any : any | kMixedRule | kMaps;
  }
};

// A key that lies in no page must read as NaN for the rows that see it, and for no others. A NaN in
// a product would reach them all, so the main loops load zeros and only note it. For a whole warp,
// after such a loop: spoils those of a thread's two rows that see a missing key.
template <typename Rows, int kGroupWarps = 1>
JF_DEVICE void spoil_missing(const typename Rows::Job& job, const typename Rows::Tile& item,
                             int first, typename Rows::Softmax& softmax) {
  const AttentionInputs& inputs = job.params.inputs;
  StepWalker walker = Rows::walk(item);
#pragma unroll 1
  for (int step; (step = Rows::next_step(job, item, walker)) != 0;) {
#pragma unroll 1
    for (int part = step; part < step + Rows::kKeys; part += kWarpRows) {
      const int key = (part & ~kClassBits) + lane_index() % kWarpRows;
      const typename Rows::Place place(inputs, item.keys, Rows::position(job, item, key));
      const uint32_t missing = __ballot_sync(~0u, place.is_missing(inputs));
      if (missing == 0) continue;
      Sums<kWarpRows, kGroupWarps> logits[1] = {};
      Rows::probe(job, item, first, part, logits);
      logits->for_each([&](float& logit, int r, int c) {
        if (missing >> logits->column(c) & 1 && !hides_row(logit)) softmax.spoil(r);
      });
    }
  }
}

}  // namespace jax_fused
