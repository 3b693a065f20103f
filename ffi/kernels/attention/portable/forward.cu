#include "kernels/attention/block_kernel.cuh"
#include "kernels/attention/instances.cuh"
#include "kernels/attention/portable/forward.cuh"

namespace jax_fused {

cudaError_t launch_portable_forward(const AttentionParams& params, const RuleKernel* rule,
                                    cudaStream_t stream) {
  int multiprocessors;
  JF_RETURN_IF_ERROR(count_multiprocessors(&multiprocessors));
  return with_type_and_sizes<f16, bf16, float>(params.inputs, [&](auto type, auto sizes) {
    using T = decltype(type);
    using Traits = portable::ForwardTraits<decltype(sizes), sizeof(T)>;
    using Kernel = portable::Forward<T, Traits, BuiltinPolicy<Features::kAny>>;
    const auto kernel =
        MainKernel::built_in<Module::kPortableForward, Kernel, block_per_tile<Kernel>>();
    ForwardWork work;
    work.plan<T, Traits>(params, 2 * multiprocessors);
    return kernel.launch(rule, work.scheduler.tiles(), Traits::kWarps * kWarpSize, stream, work);
  });
}

}  // namespace jax_fused
