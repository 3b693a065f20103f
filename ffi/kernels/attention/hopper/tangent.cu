#include "kernels/attention/hopper/describe_rows.cuh"
#include "kernels/attention/hopper/tangent.cuh"
#include "kernels/attention/instances.cuh"

namespace jax_fused::hopper {
namespace {

cudaError_t describe_both(DualRows& rows, const HeadsOperand& primal, const HeadsOperand& tangent,
                          int length, int heads, int size, int tile_rows) {
  rows.moves = tangent.data != nullptr;
  if (rows.moves)
    JF_RETURN_IF_ERROR(describe_rows(rows.tangent, tangent, length, heads, size, tile_rows));
  return describe_rows(rows.primal, primal, length, heads, size, tile_rows);
}

template <typename T, typename Traits>
cudaError_t launch_tangent(const AttentionTangentParams& params, const RuleKernel* rule,
                           cudaStream_t stream) {
  const AttentionInputs& in = params.inputs;
  const AttentionShape& shape = in.shape;
  TangentJob job = {};
  JF_RETURN_IF_ERROR(describe_both(job.query, in.query, params.tangents.query, shape.queries,
                                   shape.heads, shape.head_size, Traits::kQueries));
  JF_RETURN_IF_ERROR(describe_both(job.key, in.key, params.tangents.key, shape.keys,
                                   shape.key_heads, shape.head_size, Traits::kKeys));
  JF_RETURN_IF_ERROR(describe_both(job.value, in.value, params.tangents.value, shape.keys,
                                   shape.key_heads, shape.value_size, Traits::kKeys));
  int blocks;
  JF_RETURN_IF_ERROR(count_multiprocessors(&blocks));
  job.plan<T, Traits>(params, blocks);
  if (job.counter) JF_RETURN_IF_ERROR(cudaMemsetAsync(job.counter, 0, sizeof(int), stream));
  const MainKernel kernel =
      with_builtin_policy<Features::kNone, Features::kAny>(in, [](auto features) {
        using Kernel = Tangent<T, Traits, BuiltinPolicy<decltype(features)::value>>;
        return MainKernel::built_in<Module::kHopperTangent, Kernel, persistent<Kernel>>();
      });
  return kernel.launch(rule, lesser(blocks, job.scheduler.tiles()), kThreads, stream, job);
}

}  // namespace
}  // namespace jax_fused::hopper

cudaError_t jax_fused::launch_hopper_tangent(const AttentionTangentParams& params,
                                             const RuleKernel* rule, cudaStream_t stream) {
  return with_type_and_sizes<MoreSizes::kNone, f16, bf16>(
      params.inputs, [&](auto type, auto sizes) {
        return hopper::launch_tangent<decltype(type), hopper::TangentTraits<decltype(sizes)>>(
            params, rule, stream);
      });
}
