// The work of a step over pages, which is divided on the device, in three launches:
//
//   plan    divides the step into items, from the lengths and tables             step_plan.cu
//   main    persistent blocks take the items from a counter                      step_items.cuh
//   finish  merges the parts of split sequences, and fills the rows of no item   step_finish.cu
#pragma once

#include "kernels/attention/core/params.h"
#include "kernels/attention/work/prefixes.h"

namespace jax_fused::serving {

// What the pages' entries are multiplied by: float32, for each query head. Either may be null.
struct Scales {
  RowsOperand keys;
  RowsOperand values;
};

// With ragged queries, the tables are [batch, sequences - 1, pages], and the offsets and the keys'
// lengths are [batch, sequences].
struct Params : AttentionParams {
  Scales scales;
  bool shares_prefixes;
};

struct alignas(16) Counts {
  int turns;  // that the main kernel's blocks have taken
  int prefixes;
};

// Where each list lies in the workspace, after the Counts. Offsets count bytes.
struct Workspace {
  static constexpr int kPlansAt = sizeof(Counts);

  PartialRows partials;
  // These three are empty unless prefixes are shared. There are no more of those than sequences.
  int64_t prefixes;
  int64_t sharers;
  int64_t shared_queries;
  int64_t end;

  // `shape.keys` are those that a table holds.
  Workspace(const AttentionShape& shape, int sequences, bool reproducible, bool shares_prefixes) {
    constexpr int64_t kMostBytes = 32 << 20;  // The plan splits less where more would be needed.
    const int64_t queries = int64_t{shape.batch} * shape.queries;
    const int64_t decoded_rows = lesser<int64_t>(sequences, queries) * shape.heads;
    int64_t rows = lesser(kMostBytes / (shape.value_size * PartialRows::kEntryBytes),
                          queries * shape.heads * ceil_div(shape.keys, kLeastPartKeys));
    // However large the batch, a decoded token has room for two prefixes beside its own keys.
    if (shares_prefixes) rows = greater(rows, lesser(3 * decoded_rows, AttentionShape::kMaxRows));
    if (reproducible) rows = decoded_rows * kMostFixedPartials;
    partials = {kPlansAt + (sequences + int64_t{1}) * int{sizeof(SequencePlan)}, rows,
                shape.value_size};
    prefixes = sharers = shared_queries = end = partials.end();
    if (!shares_prefixes) return;
    prefixes = round_up(end, 16);
    sharers = prefixes + int64_t{sequences} * sizeof(Prefix);
    shared_queries = sharers + int64_t{sequences} * sizeof(Sharer);
    end = shared_queries +
          lesser(rows / shape.heads, queries * kMostNestedPrefixes) * kSharedQueryBytes;
  }
};

}  // namespace jax_fused::serving
