#include "kernels/attention/backward/rows.cuh"
#include "kernels/attention/block_kernel.cuh"
#include "kernels/attention/instances.cuh"
#include "kernels/attention/portable/backward.cuh"

namespace jax_fused {

cudaError_t launch_portable_backward(const AttentionBackwardParams& params, const RuleKernel* rule,
                                     cudaStream_t stream) {
  int multiprocessors;
  JF_RETURN_IF_ERROR(count_multiprocessors(&multiprocessors));
  const auto launch = [&](auto type, auto sizes) {
    using T = decltype(type);
    using Traits = portable::BackwardTraits<decltype(sizes), sizeof(T)>;
    using Kernel = portable::Backward<T, Traits, BuiltinPolicy<Features::kAny>>;
    const auto kernel =
        MainKernel::built_in<Module::kPortableBackward, Kernel, block_per_tile<Kernel>>();
    BackwardWork<Traits> work;
    if (!work.template plan<T>(params, multiprocessors)) return cudaErrorInvalidValue;
    return around_main_kernel<T, Module::kPortableBackward>(work, stream, [&] {
      return kernel.launch(rule, work.scheduler.tiles(), Traits::kWarps * kWarpSize, stream, work);
    });
  };
  if (params.inputs.options.bias_in_fragments) return cudaErrorInvalidValue;
  if (params.inputs.shape.is_wide()) return with_half_type(params.inputs, WideSizes(), launch);
  return with_type_and_sizes<f16, bf16, float>(params.inputs, launch);
}

}  // namespace jax_fused
