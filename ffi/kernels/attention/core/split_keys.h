// Splits a forward pass's keys between blocks, for when its tiles of queries are too few to fill
// the GPU. Each split is attention over its own keys, and they are merged by their log-sum-exps.
#pragma once

#include "kernels/attention/core/params.h"
#include "kernels/common/per_device.h"
#include "kernels/reduce/merge.h"

namespace jax_fused {

// The workspace holds a tile scheduler's counter, and then the splits' results. An entry of their
// outputs takes four bytes: a float32, or a half and its remainder, which the kernels store anyway.
struct SplitLayout {
  static constexpr int64_t kOutputsAt = 16;

  int64_t rows;
  int64_t remainders_at;
  int64_t residuals_at;
  int64_t bytes;

  SplitLayout(const AttentionShape& shape, int splits)
      : rows(int64_t{shape.batch} * splits * shape.queries * shape.heads),
        remainders_at(kOutputsAt + rows * shape.value_size * 2),
        residuals_at(kOutputsAt + rows * shape.value_size * 4),
        bytes(residuals_at + rows * sizeof(SplitLse)) {}
};

// Merges the results of `parts`, whose output is [batch, splits, queries, heads, value_size].
inline cudaError_t merge_splits(const AttentionParams& params, const AttentionParams& parts,
                                DType dtype, cudaStream_t stream) {
  const AttentionShape& shape = params.inputs.shape;
  const BroadcastIndex each = {Divisor(1), Divisor(shape.batch)};
  return launch_merge({shape.batch,
                       parts.splits,
                       int64_t{shape.queries} * shape.heads,
                       shape.value_size,
                       {parts.output, each, dtype},
                       {parts.split_lse, each, DType::kF32},
                       true,
                       params.output,
                       params.inputs.query.dtype,
                       params.lse,
                       params.split_lse,
                       parts.output_remainder,
                       params.output_remainder},
                      stream);
}

// A whole forward pass, around launch_main(params). It takes no more splits than there is room for.
template <typename T, typename LaunchMain>
cudaError_t with_split_keys(const AttentionParams& params, cudaStream_t stream,
                            LaunchMain launch_main) {
  const AttentionShape& shape = params.inputs.shape;
  AttentionParams parts = params;
  while (parts.splits > 1 && SplitLayout(shape, parts.splits).bytes > params.workspace_bytes)
    --parts.splits;
  if (parts.splits == 1) return launch_main(parts);
  const SplitLayout layout(shape, parts.splits);
  if (layout.rows > AttentionShape::kMaxRows || params.inputs.sequences != 0)
    return cudaErrorInvalidValue;
  char* const workspace = static_cast<char*>(params.workspace);
  parts.output = workspace + SplitLayout::kOutputsAt;
  parts.output_remainder = sizeof(T) == 2 ? workspace + layout.remainders_at : nullptr;
  parts.lse = nullptr;
  parts.split_lse = reinterpret_cast<SplitLse*>(workspace + layout.residuals_at);
  JF_RETURN_IF_ERROR(launch_main(parts));
  return merge_splits(params, parts, params.inputs.query.dtype, stream);
}

}  // namespace jax_fused
