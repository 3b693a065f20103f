// Splits a forward pass's keys between blocks, for when its tiles of queries are too few to fill
// the GPU. Each split is attention over its own keys, and they are merged by their log-sum-exps.
#pragma once

#include "kernels/attention/params.h"
#include "kernels/common/per_device.h"
#include "kernels/reduce/merge.h"

namespace jax_fused {

// The workspace holds a tile scheduler's counter, and then the splits' results. Their outputs have
// the queries' type, so that a kernel needs only one way to store its rows.
struct SplitLayout {
  static constexpr int64_t kOutputsAt = 16;

  int64_t rows;
  int64_t residuals_at;
  int64_t bytes;

  SplitLayout(const AttentionShape& shape, int entry_bytes, int splits)
      : rows(int64_t{shape.batch} * splits * shape.queries * shape.heads),
        residuals_at(kOutputsAt + rows * shape.value_size * entry_bytes),
        bytes(residuals_at + rows * sizeof(SplitLse)) {}
};

// `outputs` is [batch, splits, queries, heads, value_size], and `residuals` goes with it.
inline cudaError_t merge_splits(const AttentionParams& params, const void* outputs, DType dtype,
                                const SplitLse* residuals, cudaStream_t stream) {
  const AttentionShape& shape = params.inputs.shape;
  const BroadcastIndex each = {Divisor(1), Divisor(shape.batch)};
  return launch_merge({shape.batch,
                       params.splits,
                       int64_t{shape.queries} * shape.heads,
                       shape.value_size,
                       {outputs, each, dtype},
                       {residuals, each, DType::kF32},
                       true,
                       params.output,
                       params.inputs.query.dtype,
                       params.lse,
                       params.split_lse},
                      stream);
}

// A whole forward pass, around launch_main(params).
template <typename T, typename LaunchMain>
cudaError_t with_split_keys(const AttentionParams& params, cudaStream_t stream,
                            LaunchMain launch_main) {
  if (params.splits == 1) return launch_main(params);
  const AttentionShape& shape = params.inputs.shape;
  const SplitLayout layout(shape, sizeof(T), params.splits);
  if (layout.bytes > params.workspace_bytes || layout.rows > AttentionShape::kMaxRows ||
      params.inputs.sequences != 0)
    return cudaErrorInvalidValue;
  char* const workspace = static_cast<char*>(params.workspace);
  AttentionParams split = params;
  split.output = workspace + SplitLayout::kOutputsAt;
  split.lse = nullptr;
  split.split_lse = reinterpret_cast<SplitLse*>(workspace + layout.residuals_at);
  JF_RETURN_IF_ERROR(launch_main(split));
  return merge_splits(params, split.output, params.inputs.query.dtype, split.split_lse, stream);
}

}  // namespace jax_fused
