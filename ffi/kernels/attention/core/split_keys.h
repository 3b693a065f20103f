// Splits a forward pass's keys between blocks, for when its tiles of rows are too few to fill the
// GPU. Each split is attention over its own keys, and they are merged by their log-sum-exps.
#pragma once

#include "kernels/attention/core/params.h"
#include "kernels/common/per_device.h"
#include "kernels/reduce/merge.h"

namespace jax_fused {

// The workspace holds a tile scheduler's counter, and then the results of all splits, as
// [batch, splits, queries, heads].
inline PartialRows partial_rows(const AttentionShape& shape, int splits) {
  return {16, int64_t{shape.batch} * splits * shape.queries * shape.heads, shape.value_size};
}

// A whole forward pass, around launch_main(params).
template <typename LaunchMain>
cudaError_t with_split_keys(const AttentionParams& params, cudaStream_t stream,
                            LaunchMain launch_main) {
  if (params.splits == 1 || params.is_clustered) return launch_main(params);
  const AttentionShape& shape = params.inputs.shape;
  const DType dtype = params.inputs.query.dtype;
  const PartialRows partials = partial_rows(shape, params.splits);
  if (!partials.fit(params.workspace_bytes)) return cudaErrorInvalidValue;
  AttentionParams parts = params;
  static_cast<Results&>(parts) = partials.in(params.workspace, dtype);
  JF_RETURN_IF_ERROR(launch_main(parts));
  const BroadcastIndex each = {Divisor(1), Divisor(shape.batch)};
  return launch_merge({shape.batch,
                       parts.splits,
                       int64_t{shape.queries} * shape.heads,
                       shape.value_size,
                       {parts.output, each, dtype},
                       {parts.split_lse, each, DType::kF32},
                       true,
                       params.output,
                       params.lse,
                       params.split_lse,
                       parts.output_remainder,
                       params.output_remainder},
                      stream);
}

}  // namespace jax_fused
