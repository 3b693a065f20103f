#include "kernels/attention/hopper/describe_rows.cuh"
#include "kernels/attention/hopper/forward.cuh"
#include "kernels/attention/instances.cuh"

namespace jax_fused::hopper {
namespace {

template <typename T, typename Traits>
MainKernel choose_kernel(const AttentionInputs& inputs) {
  return with_builtin_policy<Features::kNone, Features::kCap, Features::kDropout, Features::kAny>(
      inputs, [](auto* policy) {
        using Kernel = Forward<T, Traits, std::remove_pointer_t<decltype(policy)>>;
        return MainKernel::built_in<Module::kHopperForward, Kernel, persistent<Kernel>>();
      });
}

template <typename T, typename Traits>
cudaError_t launch_forward(const AttentionParams& params, const RuleKernel* rule,
                           cudaStream_t stream) {
  const AttentionInputs& in = params.inputs;
  const AttentionShape& shape = in.shape;
  int blocks;
  JF_RETURN_IF_ERROR(count_multiprocessors(&blocks));
  ForwardJob job;
  JF_RETURN_IF_ERROR(describe_rows(job.query, in.query, shape.queries, shape.heads, shape.head_size,
                                   Traits::kQueries));
  JF_RETURN_IF_ERROR(
      describe_rows(job.key, in.key, shape.keys, shape.key_heads, shape.head_size, Traits::kKeys));
  JF_RETURN_IF_ERROR(describe_rows(job.value, in.value, shape.keys, shape.key_heads,
                                   shape.value_size, Traits::kKeys));
  job.plan<T, Traits>(params, blocks);
  job.counter = nullptr;
  if (!job.is_even && job.scheduler.tiles() > blocks) {
    if (params.workspace_bytes < sizeof(int)) return cudaErrorInvalidValue;
    job.counter = static_cast<int*>(params.workspace);
    JF_RETURN_IF_ERROR(cudaMemsetAsync(job.counter, 0, sizeof(int), stream));
  }
  return choose_kernel<T, Traits>(in).launch(rule, lesser(blocks, job.scheduler.tiles()), kThreads,
                                             stream, job);
}

}  // namespace
}  // namespace jax_fused::hopper

cudaError_t jax_fused::launch_hopper_forward(const AttentionParams& params, const RuleKernel* rule,
                                             cudaStream_t stream) {
  if (params.inputs.pages.tables.data != nullptr) return cudaErrorInvalidValue;
  return with_type_and_sizes<f16, bf16>(params.inputs, [&](auto type, auto sizes) {
    return hopper::launch_forward<decltype(type), hopper::ForwardTraits<decltype(sizes)>>(
        params, rule, stream);
  });
}
