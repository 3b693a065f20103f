// The work of a step over pages, which is divided on the device, in three launches:
//
//   plan    divides the step into items, from the live lengths                   step_plan.cu
//   main    persistent blocks take the items from a counter                      step_items.cuh
//   finish  merges the parts of split sequences, and fills the rows of no item   step_finish.cu
#pragma once

#include "kernels/attention/core/params.h"
#include "kernels/attention/work/step_plan.h"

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
};

// The workspace holds the counter, each sequence's plan, and the results of split sequences' parts.
inline constexpr int kPlansAt = sizeof(SequencePlan);

// `shape.keys` are those that a table holds.
inline PartialRows partial_rows(const AttentionShape& shape, int sequences, bool reproducible) {
  constexpr int64_t kMostBytes = 32 << 20;  // The plan splits less where more would be needed.
  const int64_t queries = int64_t{shape.batch} * shape.queries;
  return {kPlansAt + (sequences + int64_t{1}) * int{sizeof(SequencePlan)},
          reproducible ? lesser<int64_t>(sequences, queries) * kMostFixedPartials * shape.heads
                       : lesser(kMostBytes / (shape.value_size * PartialRows::kEntryBytes),
                                queries * shape.heads * ceil_div(shape.keys, kLeastPartKeys)),
          shape.value_size};
}

}  // namespace jax_fused::serving
