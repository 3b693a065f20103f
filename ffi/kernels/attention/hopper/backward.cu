#include "kernels/attention/backward_rows.cuh"
#include "kernels/attention/hopper/backward.cuh"
#include "kernels/attention/hopper/describe_rows.cuh"
#include "kernels/attention/instances.cuh"

namespace jax_fused::hopper {
namespace {

template <typename T, typename Traits>
MainKernel choose_kernel(const AttentionInputs& inputs) {
  return with_builtin_policy<Features::kNone, Features::kCap, Features::kAny>(
      inputs, [](auto* policy) {
        using Kernel = Backward<T, Traits, std::remove_pointer_t<decltype(policy)>>;
        return MainKernel::built_in<Module::kHopperBackward, Kernel, persistent<Kernel>>();
      });
}

template <typename T, typename Traits>
cudaError_t launch_backward(const AttentionBackwardParams& params, const RuleKernel* rule,
                            cudaStream_t stream) {
  const AttentionInputs& in = params.inputs;
  const AttentionShape& shape = in.shape;
  int blocks;
  JF_RETURN_IF_ERROR(count_multiprocessors(&blocks));
  BackwardJob<Traits> job;
  JF_RETURN_IF_ERROR(describe_rows(job.query, in.query, shape.queries, shape.heads, shape.head_size,
                                   Traits::kQueries));
  JF_RETURN_IF_ERROR(
      describe_rows(job.key, in.key, shape.keys, shape.key_heads, shape.head_size, Traits::kKeys));
  JF_RETURN_IF_ERROR(describe_rows(job.value, in.value, shape.keys, shape.key_heads,
                                   shape.value_size, Traits::kKeys));
  JF_RETURN_IF_ERROR(describe_rows(job.d_output, params.d_output, shape.queries, shape.heads,
                                   shape.value_size, Traits::kQueries));
  if (!job.template plan<T>(params, blocks)) return cudaErrorInvalidValue;
  // An ordered sum waits for earlier tiles, and only the counter proves that a block has taken
  // them.
  const bool counts = params.reproducible || job.scheduler.tiles() > blocks;
  job.counter = counts ? job.workspace.counter : nullptr;
  return around_main_kernel<T, Module::kHopperBackward>(params, job.workspace, stream, [&] {
    return choose_kernel<T, Traits>(in).launch(rule, lesser(blocks, job.scheduler.tiles()),
                                               kThreads, stream, job);
  });
}

}  // namespace
}  // namespace jax_fused::hopper

cudaError_t jax_fused::launch_hopper_backward(const AttentionBackwardParams& params,
                                              const RuleKernel* rule, cudaStream_t stream) {
  return with_type_and_sizes<f16, bf16>(params.inputs, [&](auto type, auto sizes) {
    return hopper::launch_backward<decltype(type), hopper::BackwardTraits<decltype(sizes)>>(
        params, rule, stream);
  });
}
