#include "kernels/attention/core/split_keys.h"
#include "kernels/attention/instances.cuh"
#include "kernels/attention/portable/forward.cuh"

namespace jax_fused {

cudaError_t launch_portable_forward(const AttentionParams& params, const RuleKernel* rule,
                                    cudaStream_t stream) {
  const AttentionInputs& in = params.inputs;
  if (in.pages.tables.data != nullptr) return cudaErrorInvalidValue;
  int multiprocessors;
  JF_RETURN_IF_ERROR(count_multiprocessors(&multiprocessors));
  return with_type_and_sizes<MoreSizes::kWide, f16, bf16, float>(params.inputs, [&](auto type,
                                                                                    auto sizes) {
    using T = decltype(type);
    using Traits = portable::ForwardTraits<decltype(sizes), sizeof(T)>;
    using Kernel = portable::Forward<ElementTypes<T>, Traits, BuiltinPolicy<Features::kAny>>;
    const auto kernel = MainKernel::built_in<Module::kPortableForward, Kernel, run_block<Kernel>>();
    return with_split_keys(params, stream, [&](const AttentionParams& split) {
      ForwardWork work;
      work.plan<T, Traits>(split, 2 * multiprocessors);
      return for_each_column_part(in.shape.value_size, work.first_column, [&] {
        return kernel.launch(rule, work.scheduler.tiles(), Traits::kWarps * kWarpSize, stream,
                             work);
      });
    });
  });
}

}  // namespace jax_fused
