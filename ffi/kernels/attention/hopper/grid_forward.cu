#include "kernels/attention/core/split_keys.h"
#include "kernels/attention/hopper/describe_rows.cuh"
#include "kernels/attention/hopper/forward_block.cuh"
#include "kernels/attention/instances.cuh"

namespace jax_fused::hopper {
namespace {

template <typename T, typename Traits>
cudaError_t launch_in_boxes(const GridParams& params, const RuleKernel* rule, cudaStream_t stream) {
  if (rule == nullptr || Traits::kKeys != kMapTile) return cudaErrorInvalidValue;
  int blocks;
  JF_RETURN_IF_ERROR(count_multiprocessors(&blocks));
  const AttentionInputs& in = params.inputs;
  const AttentionShape& shape = in.shape;
  ForwardJobOf<TmaBoxes> job = {};
  JF_RETURN_IF_ERROR(
      describe_boxes(job.query, in.query, params.of_queries, shape.heads, shape.head_size));
  JF_RETURN_IF_ERROR(
      describe_boxes(job.key, in.key, params.of_keys, shape.key_heads, shape.head_size));
  JF_RETURN_IF_ERROR(
      describe_boxes(job.value, in.value, params.of_keys, shape.key_heads, shape.value_size));
  return with_split_keys(params, stream, [&](const AttentionParams& split) {
    job.plan<T, Traits>(split, blocks);
    if (job.counter) JF_RETURN_IF_ERROR(cudaMemsetAsync(job.counter, 0, sizeof(int), stream));
    return MainKernel().launch(rule, lesser(blocks, job.scheduler.tiles()), kThreads, stream, job);
  });
}

}  // namespace
}  // namespace jax_fused::hopper

cudaError_t jax_fused::launch_hopper_grid_forward(const GridParams& params, const RuleKernel* rule,
                                                  cudaStream_t stream) {
  return with_type_and_sizes<MoreSizes::kLatent, f16, bf16>(
      params.inputs, [&](auto type, auto sizes) {
        return hopper::launch_in_boxes<decltype(type), hopper::ForwardTraits<decltype(sizes)>>(
            params, rule, stream);
      });
}
