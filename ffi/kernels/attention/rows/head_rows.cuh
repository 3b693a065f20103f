// Tiles whose rows are a run of one head's queries: their order, their keys and their results.
#pragma once

#include "kernels/attention/core/epilogue.cuh"
#include "kernels/attention/core/hidden.cuh"
#include "kernels/attention/keys/key_place.cuh"
#include "kernels/attention/policy/policy.cuh"
#include "kernels/attention/work/tile_scheduler.h"

namespace jax_fused {

struct ForwardWork {
  static constexpr bool kIsPersistent = false;  // in the portable kernel

  AttentionParams params;
  TileScheduler scheduler;  // a unit is a query head of a split of a batch entry
  Divisor heads;
  Divisor group;
  Divisor splits;
  Divisor planes;  // the splits of all batch entries
  int query_tiles;
  int first_column;  // of this launch's part of a wide output
  bool is_even;
  bool is_banded;
  int* counter;  // of a persistent kernel's tiles; null if its blocks take them in rotation

  // `blocks` run at a time.
  template <typename T, typename Traits>
  void plan(const AttentionParams& given, int blocks) {
    const AttentionShape& shape = given.inputs.shape;
    params = given;
    is_even = given.inputs.is_even() && given.splits <= ceil_div(shape.keys, Traits::kKeys);
    is_banded = given.inputs.is_banded() && given.splits == 1;
    splits = Divisor(given.splits);
    planes = Divisor(shape.batch * given.splits);
    first_column = 0;
    heads = Divisor(shape.heads);
    group = Divisor(shape.heads / shape.key_heads);
    query_tiles = count_slots(shape.queries, given.inputs.sequences, Traits::kQueries);
    const int64_t key_head_bytes = sizeof(T) * shape.keys * (shape.head_size + shape.value_size);
    scheduler = make_scheduler(planes.value() * shape.heads, query_tiles, group.value(),
                               key_head_bytes / given.splits, is_even, blocks);
    if (given.inputs.only_long) scheduler = TileScheduler::by_rank(scheduler.units(), query_tiles);
    // Another stream may hold some multiprocessors, and their blocks then start late. So even tiles
    // come from a counter too, unless the pass is so short that zeroing one would show.
    constexpr int kFewSteps = 16;
    const int64_t steps = int64_t{scheduler.tiles()} * ceil_div(shape.keys, Traits::kKeys);
    const bool counts =
        scheduler.tiles() > blocks && (!is_even || steps / given.splits > kFewSteps * blocks);
    counter = counts && given.workspace_bytes >= sizeof(int) ? static_cast<int*>(given.workspace)
                                                             : nullptr;
  }

  // For a whole warp of a kernel that has a block for each tile.
  template <typename Rows>
  static JF_DEVICE auto take(const typename Rows::Job& job) {
    return Rows::describe(job, blockIdx.x);
  }
};

template <typename Policy>
struct QueryTileOf {
  typename Policy::Head constants;
  Sequence sequence;
  int plane;  // the batch entry of the results, where each split of the keys has its own
  int head;
  int key_head;
  int row;
  int last_key;    // the first key of the last key tile in the band
  int edge_steps;  // the last key tiles that wait until a whole one has been taken
  Steps steps;
  float sink;  // in base 2
  int turn;
};

// `describe` needs `Work` to be a ForwardWork. A kernel that speculates wants a first step in which
// every row sees many keys, and asks for that with `kStartsWhole`.
template <typename TypesPart, typename TraitsPart, typename PolicyPart, typename Work,
          bool kStartsWhole = false, Remainder kRemainder = Remainder::kIfGiven>
struct HeadRows {
  using Types = TypesPart;
  using Traits = TraitsPart;
  using Policy = PolicyPart;
  using Job = WithOperands<Work, typename Policy::Operands>;
  using QueryTile = QueryTileOf<Policy>;
  using Tile = QueryTile;
  using Place = KeyPlace<typename Types::Input, Cache::kContiguous>;
  using Softmax = OnlineSoftmax<typename Types::Product>;
  using Epilogue = jax_fused::Epilogue<typename Types::Output, kRemainder>;

  static constexpr int kQueries = Traits::kQueries;
  static constexpr int kKeys = Traits::kKeys;
  static constexpr bool kMayDrop = true;

  // Of the output's columns that this launch makes.
  static JF_DEVICE int first_column(const Job& job) {
    if constexpr (Traits::kIsWide) return job.first_column;
    return 0;
  }

  static JF_DEVICE KeySource keys(const Job& job, const QueryTile& tile) {
    return KeySource::of<Cache::kContiguous>(job.params.inputs, tile.sequence, tile.key_head,
                                             {0, tile.sequence.band.columns});
  }

  // Of a step's key, within its sequence.
  static JF_DEVICE int position(const Job&, const QueryTile&, int key) { return key; }

  // This lane's row, counted from `first`.
  static JF_DEVICE SourceRows queries(const Job& job, const QueryTile& tile, int first) {
    const int query = tile.row + first + lane_index();
    return query_source<typename Types::Input>(job.params.inputs, tile.sequence, tile.head, query,
                                               query < tile.sequence.band.rows);
  }

  // How many of the rows from `first` on have results.
  static JF_DEVICE int count(const QueryTile& tile, int first) {
    return tile.sequence.queries.size - tile.row - first;
  }

  // Whether the band lets any of so many rows see a key of the step.
  static JF_DEVICE bool may_see(const QueryTile& tile, int first, int rows, int key) {
    const Span seen = tile.sequence.band.seen_by_any(tile.row + first, rows);
    return seen.begin < key + kKeys && key < seen.end;
  }

  static JF_DEVICE TileOrigin<false> origin(const QueryTile& tile, int first, int key) {
    return {tile.sequence, tile.head, tile.row + first, key};
  }

  static JF_DEVICE float factor(const Job& job, const QueryTile& tile) {
    return Policy(job).logits.factor(tile.constants.logits);
  }

  // For fragments that lie one under the other, from the row `first` on.
  template <int kParts, typename Fragment>
  static JF_DEVICE void make_logits(const Job& job, const QueryTile& tile, int first, int step,
                                    Fragment (&scores)[kParts]) {
    constexpr int kPartRows = Fragment::kWarps * kWarpRows;
    const Policy policy(job);
    const int key = step & ~kClassBits;
    const auto at = [&](int part) { return origin(tile, first + part * kPartRows, key); };
    if (!policy.logits.is_plain()) {
#pragma unroll
      for (int part = 0; part < kParts; ++part)
        policy.logits.apply(scores[part], tile.constants.logits, at(part), [] {});
    }
    if constexpr (Policy::Logits::kStreamsBias) add_bias(scores[0], policy.inputs.bias, at(0));
    const Span inner =
        policy.inner_keys(tile.constants, tile.sequence, tile.row + first, kParts * kPartRows);
    const bool is_edge = step & kMixedArrays || !inner.holds(key, 4 * Fragment::kPerRow);
    if (is_edge || (Policy::Mask::kHasRule && step & kMixedRule)) {
#pragma unroll
      for (int part = 0; part < kParts; ++part)
        policy.finish_logits(scores[part], tile.constants, at(part), step, is_edge);
    }
  }

  // What dropout keeps of a fragment.
  template <typename Fragment>
  static JF_DEVICE auto draw(const Job& job, const QueryTile& tile, int first, int key) {
    return draw_kept<Fragment>(job.params.inputs.dropout, tile.constants.draws,
                               origin(tile, first, key));
  }

  // The index of a row of the output, and of the log-sum-exp.
  static JF_DEVICE int row_index(const Job& job, const QueryTile& tile, int row) {
    const int query = tile.sequence.queries.start + tile.row + row;
    return job.params.inputs.result_row(tile.plane, query, tile.head);
  }

  static JF_DEVICE typename Epilogue::Target output_of(const Job& job, const QueryTile& tile,
                                                       int row, int column = 0) {
    const int size = job.params.inputs.shape.value_size;
    return {static_cast<typename Types::Output*>(job.params.output) +
                int64_t{row_index(job, tile, row)} * size + column,
            int64_t{job.params.inputs.results.token_rows} * size, count(tile, row), size - column};
  }

  static JF_DEVICE float sink_of(const QueryTile& tile, int row) {
    return tile.row + row < tile.sequence.band.rows ? tile.sink : -kInfinity<float>;
  }

  static JF_DEVICE void write_lse(const Job& job, const QueryTile& tile, int row, SplitLse lse) {
    if (tile.row + row < tile.sequence.queries.size)
      jax_fused::write_lse(job.params, row_index(job, tile, row), lse);
  }

  static JF_DEVICE float boost(const Job& job) {
    return Policy(job).logits.has_dropout() ? job.params.inputs.dropout.boost : 1;
  }

  // Gives the factors of the output's rows from `first` on. Their log-sum-exp is written with the
  // first column.
  template <typename Fragment>
  static JF_DEVICE RowFactors finish(const Job& job, const QueryTile& tile, int first, int column,
                                     const Softmax& softmax) {
    RowFactors factors = {};
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = first + Fragment::row(r);
      const SplitLse lse =
          Epilogue::finish(job.params, softmax, r, sink_of(tile, row), boost(job), factors);
      if (column == 0 && threadIdx.x % 4 == 0) write_lse(job, tile, row, lse);
    }
    return factors;
  }

  // The results of the rows from `first` on, in the columns from `column` on.
  template <typename Fragment>
  static JF_DEVICE void write(const Job& job, const QueryTile& tile, int first, int column,
                              const Softmax& softmax, const Fragment& output) {
    const RowFactors factors = finish<Fragment>(job, tile, first, column, softmax);
    Epilogue::store(job.params, output, factors, output_of(job, tile, first, column));
  }

  // For a whole warp: the results of a tile that sees no key.
  static JF_DEVICE void write_empty(const Job& job, const QueryTile& tile) {
    Epilogue::clear(job.params, output_of(job, tile, 0), kQueries);
#pragma unroll 1
    for (int row = lane_index(); row < kQueries; row += kWarpSize)
      write_lse(job, tile, row, {sink_of(tile, row), 0});
  }

  // A step's first key. Steps go from the last key tile to the first.
  static JF_DEVICE int key_at(const QueryTile& tile, int step) {
    if (kStartsWhole && step <= tile.edge_steps) step = step == 0 ? tile.edge_steps : step - 1;
    return tile.last_key - step * kKeys;
  }

  static JF_DEVICE int last_row(const QueryTile& tile) {
    return lesser(tile.row + kQueries, tile.sequence.queries.size) - 1;
  }

  static JF_DEVICE auto class_at(const Job& job, const QueryTile& tile) {
    return [&](int step) {
      const auto of = [&](int row) {
        return Policy(job).mask.classify(tile.sequence, tile.head, row, key_at(tile, step));
      };
      if constexpr (kQueries <= kMapTile) return of(tile.row);
      // Where the mask's two tiles differ, the tile counts as mixed.
      const int early = of(tile.row), late = of(last_row(tile));
      return early == late ? early : early | late | kMixedRule;
    };
  }

  static JF_DEVICE StepWalker walk(const QueryTile& tile) { return StepWalker(tile.steps.span); }

  // For a whole warp: the first key plus the TileClass, or 0 after the last step.
  static JF_DEVICE int next_step(const Job& job, const QueryTile& tile, StepWalker& walker) {
    const auto [index, tile_class] =
        walker.take(Policy(job).mask.skips_tiles(), class_at(job, tile));
    return tile_class == 0 ? 0 : key_at(tile, index) + tile_class;
  }

  // For a kernel that finds its own tiles, and neither splits their keys nor has packed sequences.
  static JF_DEVICE QueryTile whole(const typename Policy::Head& constants, const Sequence& sequence,
                                   int head, int key_head, int row, float sink) {
    const Span keys = sequence.band.seen_by_any(row, kQueries).tiles(kKeys);
    QueryTile tile = {constants, sequence, sequence.batch, head, key_head, row};
    tile.last_key = (keys.end - 1) * kKeys;
    tile.steps.span.end = keys.end - keys.begin;
    tile.sink = sink;
    return tile;
  }

  // These two count those of the scheduler's that may have a tile.
  template <bool kBanded>
  static JF_DEVICE int ranks(const Job& job) {
    const AttentionInputs& inputs = job.params.inputs;
    const int of_long = kBanded ? 0 : long_slots(inputs, inputs.queries, kQueries);
    return kBanded || !inputs.only_long ? job.query_tiles : lesser(of_long, job.query_tiles);
  }

  template <bool kBanded = false>
  static JF_DEVICE bool has_turn(const Job& job, int turn) {
    return turn < (kBanded ? job.scheduler.tiles() : job.scheduler.units() * ranks<false>(job));
  }

  // For a whole warp.
  template <bool kBanded = false>
  static JF_DEVICE QueryTile describe(const Job& job, int turn) {
    const WorkTile work_tile = job.scheduler.at(turn);
    const AttentionInputs& inputs = job.params.inputs;
    QueryTile tile;
    tile.turn = turn;
    int batch = work_tile.unit, index = ranks<kBanded>(job) - 1 - work_tile.rank;
    if constexpr (Policy::Logits::kStreamsBias) {
      // The examples that share a head's bias run together, and find it in the L2 cache.
      tile.head = batch;
      batch = job.planes.take_remainder(tile.head);
    } else {
      tile.head = job.heads.take_remainder(batch);
    }
    tile.plane = batch;
    const int split = kBanded ? 0 : job.splits.take_remainder(batch);
    tile.key_head = job.group.quotient(tile.head);
    const float scale = entry_of<float>(inputs.scale, batch);
    tile.sink = split == 0 ? jax_fused::sink_of(inputs, batch, tile.head) : -kInfinity<float>;
    tile.sequence =
        locate<kBanded, Policy::kReadsPositions>(inputs, inputs.queries, kQueries, batch, index);
    const Policy policy(job);
    tile.constants = policy.template describe<Pass::kForward>(tile.sequence, tile.head, scale);
    tile.row = index * kQueries;
    Span seen = tile.sequence.band.seen_by_any(tile.row, kQueries);
    if constexpr (Policy::Mask::kHasRule) {
      const auto of = [&](int row) {
        return policy.mask.template narrowed<false>(tile.sequence, tile.head, row, seen);
      };
      seen = kQueries <= kMapTile || seen.is_empty() ? of(tile.row)
                                                     : of(tile.row).hull(of(last_row(tile)));
    }
    Span key_tiles = seen.tiles(kKeys);
    if (!kBanded && job.params.splits > 1) key_tiles = part_of(key_tiles, split, job.params.splits);
    tile.last_key = (key_tiles.end - 1) * kKeys;
    tile.edge_steps = 0;
    if constexpr (kStartsWhole) {
      const int whole_end = tile.sequence.band.seen_by_any(tile.row, 1).end / kKeys;
      if (whole_end > key_tiles.begin) tile.edge_steps = greater(key_tiles.end - whole_end, 0);
    }
    tile.steps = Steps::find(!kBanded && policy.mask.skips_tiles(), key_tiles.end - key_tiles.begin,
                             class_at(job, tile));
    return tile;
  }
};

}  // namespace jax_fused
