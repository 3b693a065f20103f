#include "kernels/attention/backward/rows.cuh"
#include "kernels/attention/instances.cuh"
#include "kernels/attention/portable/backward.cuh"

namespace jax_fused {

cudaError_t launch_portable_backward(const AttentionBackwardParams& params, const RuleKernel* rule,
                                     cudaStream_t stream) {
  if (params.inputs.options.bias_in_fragments) return cudaErrorInvalidValue;
  int multiprocessors;
  JF_RETURN_IF_ERROR(count_multiprocessors(&multiprocessors));
  return with_type_and_sizes<MoreSizes::kWide, f16, bf16, float>(params.inputs, [&](auto type,
                                                                                    auto sizes) {
    using T = decltype(type);
    using Traits = portable::BackwardTraits<decltype(sizes), sizeof(T)>;
    using Kernel = portable::Backward<T, Traits, BuiltinPolicy<Features::kAny>>;
    const auto kernel =
        MainKernel::built_in<Module::kPortableBackward, Kernel, run_block<Kernel>>();
    BackwardWork<Traits> work;
    if (!work.template plan<T>(params, multiprocessors)) return cudaErrorInvalidValue;
    return around_main_kernel<T, Module::kPortableBackward>(work, stream, [&] {
      return kernel.launch(rule, work.scheduler.tiles(), Traits::kWarps * kWarpSize, stream, work);
    });
  });
}

}  // namespace jax_fused
