// What the serving kernels are given. They attend over pages, in three launches:
//
//   plan    divides the step into items, from the lengths that are on the device    plan.cu
//   main    persistent blocks take the items from a counter        hopper/ and portable/serving.cuh
//   finish  merges the parts of split sequences, and fills the rows of no item      finish.cu
//
// An item is one tile of rows against one part of their keys. A sequence's rows are its queries
// times the heads of a group, which thus share one read of the keys.
#pragma once

#include "kernels/attention/core/params.h"
#include "kernels/attention/work/step_plan.h"

namespace jax_fused::serving {

inline constexpr int kMaxHeads = 1 << 16;  // which keeps the bytes of a pool's row within int32

struct Params {
  // With ragged queries, the tables are [batch, sequences - 1, pages], and the offsets and the
  // keys' lengths are [batch, sequences]. In a latent cache, `value` is `key`.
  AttentionInputs inputs;
  bool is_latent;
  RowsOperand key_scales;  // float32, for each query head; may be null
  RowsOperand value_scales;
  void* output;         // [batch, queries, heads, value_size]
  float* lse;           // [batch, queries, heads]; may be null
  SplitLse* split_lse;  // likewise
  void* workspace;
  int64_t workspace_bytes;

  JF_HOST_DEVICE bool is_float8() const { return inputs.key.dtype == DType::kF8E4M3; }

  JF_HOST_DEVICE int stored_value_size() const {
    return is_latent ? inputs.shape.head_size : inputs.shape.value_size;
  }

  // Of all batch entries together.
  JF_HOST_DEVICE int sequences() const { return inputs.shape.batch * greater(inputs.sequences, 1); }
};

// The workspace holds the counter, each sequence's plan, and the partial results of split
// sequences, which are a float32 output and a log-sum-exp for each row of each part.
struct WorkspaceLayout {
  // The plan splits less where more would be needed.
  static constexpr int64_t kMostPartialBytes = 32 << 20;

  int64_t partial_rows;
  int64_t plans_at;
  int64_t outputs_at;
  int64_t residuals_at;
  int64_t bytes;

  WorkspaceLayout(const AttentionShape& shape, int sequences, bool reproducible) {
    const int64_t output_bytes = shape.value_size * sizeof(float);
    const int64_t queries = int64_t{shape.batch} * shape.queries;
    partial_rows = reproducible
                       ? lesser<int64_t>(sequences, queries) * kMostFixedPartials * shape.heads
                       : lesser(kMostPartialBytes / output_bytes,
                                queries * shape.heads * ceil_div(shape.keys, kLeastPartKeys));
    plans_at = sizeof(SequencePlan);
    outputs_at = plans_at + (sequences + int64_t{1}) * sizeof(SequencePlan);
    residuals_at = outputs_at + partial_rows * output_bytes;
    bytes = residuals_at + partial_rows * sizeof(SplitLse);
  }
};

// The argument of all three kernels.
struct Work {
  Params params;
  Tiling tiling;
  Divisor group;
  Divisor heads;
  Divisor key_heads;
  Divisor sequences_in_entry;
  bool mask_varies_by_head;
  int* counter;
  SequencePlan* plans;  // one for each sequence, and one more with the totals
  float* partial_outputs;
  SplitLse* partial_residuals;
};

}  // namespace jax_fused::serving
