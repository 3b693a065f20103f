#include "kernels/attention/portable/forward.cuh"
#include "kernels/attention/work/step_launch.cuh"

namespace jax_fused {

cudaError_t launch_portable_serving(const serving::Params& params, const RuleKernel* rule,
                                    cudaStream_t stream) {
  return with_type_and_sizes<MoreSizes::kWide, f16, bf16, float>(
      params.inputs, [&](auto type, auto sizes) {
        using Traits = portable::ServingTraits<decltype(sizes), sizeof(type)>;
        return serving::launch_all<Module::kPortableServing, portable::Serving,
                                   ElementTypes<decltype(type)>, Traits>(params, rule, stream,
                                                                         serving::StepWork());
      });
}

}  // namespace jax_fused
