#include "kernels/attention/block_kernel.cuh"
#include "kernels/attention/instances.cuh"
#include "kernels/attention/portable/forward.cuh"
#include "kernels/attention/core/split_keys.h"

namespace jax_fused {

cudaError_t launch_portable_forward(const AttentionParams& params, const RuleKernel* rule,
                                    cudaStream_t stream) {
  const AttentionInputs& in = params.inputs;
  int multiprocessors;
  JF_RETURN_IF_ERROR(count_multiprocessors(&multiprocessors));
  const auto launch = [&](auto type, auto sizes) {
    using T = decltype(type);
    using Traits = portable::ForwardTraits<decltype(sizes), sizeof(T)>;
    using Kernel = portable::Forward<T, Traits, BuiltinPolicy<Features::kAny>>;
    const auto kernel =
        MainKernel::built_in<Module::kPortableForward, Kernel, block_per_tile<Kernel>>();
    return with_split_keys<T>(params, stream, [&](const AttentionParams& split) {
      ForwardWork work;
      work.plan<T, Traits>(split, 2 * multiprocessors);
      return for_each_column_part(in.shape.value_size, work.first_column, [&] {
        return kernel.launch(rule, work.scheduler.tiles(), Traits::kWarps * kWarpSize, stream,
                             work);
      });
    });
  };
  if (in.shape.is_wide() && in.pages.tables.data == nullptr)
    return with_half_type(in, WideSizes(), launch);
  return with_type_and_sizes<f16, bf16, float>(in, launch);
}

}  // namespace jax_fused
