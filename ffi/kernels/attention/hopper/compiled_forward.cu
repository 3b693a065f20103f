// Launches the forward kernels that read their tiles in another way, and have no built instance.
#include "kernels/attention/core/split_keys.h"
#include "kernels/attention/hopper/describe_rows.cuh"
#include "kernels/attention/hopper/forward_block.cuh"
#include "kernels/attention/instances.cuh"

namespace jax_fused::hopper {
namespace {

// describe(job, traits) makes the job's tensor maps.
template <typename Job, template <typename> typename TraitsOf, typename Describe>
cudaError_t launch_compiled(const AttentionParams& params, const RuleKernel* rule,
                            cudaStream_t stream, Describe describe) {
  if (rule == nullptr) return cudaErrorInvalidValue;
  int blocks;
  JF_RETURN_IF_ERROR(count_multiprocessors(&blocks));
  return with_type_and_sizes<MoreSizes::kLatent, f16, bf16>(
      params.inputs, [&](auto type, auto sizes) {
        using Traits = TraitsOf<decltype(sizes)>;
        Job job = {};
        JF_RETURN_IF_ERROR(describe(job, Traits()));
        return with_split_keys(params, stream, [&](const AttentionParams& split) {
          job.template plan<decltype(type), Traits>(split, blocks);
          if (job.counter) JF_RETURN_IF_ERROR(cudaMemsetAsync(job.counter, 0, sizeof(int), stream));
          return MainKernel().launch(rule, lesser(blocks, job.scheduler.tiles()),
                                     threads_for(kGroupsOf<Traits>), stream, job);
        });
      });
}

cudaError_t describe_codes(QuantizedJob& job, const QuantizedParams& params, int tile_rows) {
  const auto [batch, queries, keys, heads, key_heads, head_size, value_size] = params.inputs.shape;
  job.key = {reinterpret_cast<const char*>(&params.tiles->keys), key_heads, params.slots};
  job.value = {reinterpret_cast<const char*>(&params.tiles->values), key_heads, params.slots};
  job.value_means = params.value_means;
  job.value_units = params.value_units;
  job.query.factors = params.query_factors;
  job.query.heads = heads;
  job.query.tokens = queries;
  const HeadsOperand pairs = {{params.query_codes, {Divisor(1), Divisor(batch)}, DType::kU16},
                              RowLayout::heads_first(queries, heads)};
  return describe_rows(job.query, pairs, queries, heads, params.code_size / 2, tile_rows);
}

}  // namespace
}  // namespace jax_fused::hopper

cudaError_t jax_fused::launch_hopper_grid_forward(const GridParams& params, const RuleKernel* rule,
                                                  cudaStream_t stream) {
  using namespace hopper;
  const AttentionInputs& in = params.inputs;
  const AttentionShape& shape = in.shape;
  return launch_compiled<ForwardJobOf<TmaBoxes>, ForwardTraits>(
      params, rule, stream, [&](auto& job, auto traits) {
        JF_RETURN_IF_ERROR(traits.kKeys == kMapTile ? cudaSuccess : cudaErrorInvalidValue);
        JF_RETURN_IF_ERROR(
            describe_boxes(job.query, in.query, params.of_queries, shape.heads, shape.head_size));
        JF_RETURN_IF_ERROR(
            describe_boxes(job.key, in.key, params.of_keys, shape.key_heads, shape.head_size));
        return describe_boxes(job.value, in.value, params.of_keys, shape.key_heads,
                              shape.value_size);
      });
}

cudaError_t jax_fused::launch_hopper_quantized(const QuantizedParams& params,
                                               const RuleKernel* rule, cudaStream_t stream) {
  using namespace hopper;
  JF_RETURN_IF_ERROR(launch_encoding(params, stream));
  return launch_compiled<QuantizedJob, QuantizedTraits>(
      params, rule, stream,
      [&](auto& job, auto traits) { return describe_codes(job, params, traits.kQueries); });
}
