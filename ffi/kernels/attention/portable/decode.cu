#include "kernels/attention/core/split_keys.h"
#include "kernels/attention/instances.cuh"
#include "kernels/attention/portable/decode.cuh"

namespace jax_fused {

cudaError_t launch_decode(const AttentionParams& params, const RuleKernel* rule,
                          cudaStream_t stream) {
  const AttentionInputs& in = params.inputs;
  const AttentionShape& shape = in.shape;
  if (in.has_dropout() || in.sequences != 0) return cudaErrorInvalidValue;
  return with_type_and_sizes<MoreSizes::kNone, f16, bf16, float>(in, [&](auto type, auto sizes) {
    using Traits = portable::DecodeTraits<decltype(sizes), sizeof(type)>;
    using Kernel =
        portable::Decode<ElementTypes<decltype(type)>, Traits, BuiltinPolicy<Features::kAny>>;
    return with_split_keys(params, stream, [&](const AttentionParams& split) {
      if (split.is_light) return launch_light_decode(split, stream);
      DecodeWork work = {};
      work.set(split, rule ? &rule->operands : nullptr);
      work.row_tiles = Divisor(ceil_div(shape.queries * work.group.value(), Traits::kQueries));
      work.splits = Divisor(split.splits);
      const int64_t items = work.row_tiles.value() * shape.batch * split.splits * shape.key_heads;
      MainKernel kernel = MainKernel::built_in<Module::kDecode, Kernel, run_block<Kernel>>();
      if (split.is_clustered) kernel.cluster = split.splits;
      return kernel.launch(rule, items, Kernel::kWarps * kWarpSize, stream, work);
    });
  });
}

}  // namespace jax_fused
