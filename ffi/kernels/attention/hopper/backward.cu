#include "kernels/attention/backward_rows.cuh"
#include "kernels/attention/hopper/backward.cuh"
#include "kernels/attention/hopper/describe_rows.cuh"
#include "kernels/attention/hopper/wide_backward.cuh"
#include "kernels/attention/instances.cuh"

namespace jax_fused::hopper {
namespace {

template <typename Kernel>
MainKernel built_in() {
  return MainKernel::built_in<Module::kHopperBackward, Kernel, persistent<Kernel>>();
}

template <typename T, typename Traits>
MainKernel choose_kernel(const AttentionInputs& inputs) {
  const auto with_policy = [](auto* policy) {
    return built_in<Backward<T, Traits, std::remove_pointer_t<decltype(policy)>>>();
  };
  if constexpr (Traits::kIsWide) {
    return built_in<WideBackward<T, Traits, BuiltinPolicy<Features::kAny>>>();
  } else if constexpr (Traits::kTakesHalves) {
    return with_builtin_policy<Features::kNone, Features::kAny>(inputs, with_policy);
  } else {
    if constexpr (Traits::kLargerSize <= 128) {
      if (inputs.options.bias_in_fragments)
        return built_in<Backward<T, Traits, BuiltinPolicy<Features::kBias>>>();
    }
    return with_builtin_policy<Features::kNone, Features::kCap, Features::kAny>(inputs,
                                                                                with_policy);
  }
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
  return around_main_kernel<T, Module::kHopperBackward>(job, stream, [&] {
    return choose_kernel<T, Traits>(in).launch(rule, lesser(blocks, job.scheduler.tiles()),
                                               kThreads, stream, job);
  });
}

}  // namespace
}  // namespace jax_fused::hopper

cudaError_t jax_fused::launch_hopper_backward(const AttentionBackwardParams& params,
                                              const RuleKernel* rule, cudaStream_t stream) {
  const AttentionShape& shape = params.inputs.shape;
  return hopper::with_sizes(shape.head_size, shape.value_size, [&](auto sizes) {
    return with_half_type(params.inputs, sizes, [&](auto type, auto sizes) {
      return hopper::launch_backward<decltype(type), hopper::BackwardTraits<decltype(sizes)>>(
          params, rule, stream);
    });
  });
}
