#include "kernels/attention/instances.cuh"
#include "kernels/attention/portable/tangent.cuh"

namespace jax_fused {

cudaError_t launch_portable_tangent(const AttentionTangentParams& params, const RuleKernel* rule,
                                    cudaStream_t stream) {
  int multiprocessors;
  JF_RETURN_IF_ERROR(count_multiprocessors(&multiprocessors));
  return with_type_and_sizes<MoreSizes::kNone, f16, bf16, float>(
      params.inputs, [&](auto type, auto sizes) {
        using T = decltype(type);
        using Traits = portable::TangentTraits<decltype(sizes), sizeof(T)>;
        using Kernel = portable::Tangent<T, Traits, BuiltinPolicy<Features::kAny>>;
        TangentWork work;
        work.plan<T, Traits>(params, 2 * multiprocessors);
        return MainKernel::built_in<Module::kPortableTangent, Kernel, run_block<Kernel>>().launch(
            rule, work.scheduler.tiles(), Traits::kWarps * kWarpSize, stream, work);
      });
}

}  // namespace jax_fused
