#include "kernels/attention/block_kernel.cuh"
#include "kernels/attention/portable/decode.cuh"
#include "kernels/attention/instances.cuh"
#include "kernels/attention/core/split_keys.h"

namespace jax_fused {

cudaError_t launch_decode(const AttentionParams& params, const RuleKernel* rule,
                          cudaStream_t stream) {
  const AttentionInputs& in = params.inputs;
  const AttentionShape& shape = in.shape;
  if (rule != nullptr || shape.queries > kMapTile || in.has_dropout() || in.sequences != 0 ||
      decoding::workspace_bytes(shape, params.splits) > params.workspace_bytes)
    return cudaErrorInvalidValue;
  const int group = shape.heads / shape.key_heads;
  const int row_tiles = ceil_div(shape.queries * group, kWarpRows);
  decoding::DecodeWork work = {params, Divisor(shape.key_heads), Divisor(group), Divisor(row_tiles),
                               Divisor(params.splits)};
  const int64_t rows = int64_t{shape.queries} * shape.heads;
  const int64_t planes = int64_t{shape.batch} * params.splits;
  if (params.splits > 1) {
    work.outputs = static_cast<float*>(params.workspace);
    work.residuals = reinterpret_cast<SplitLse*>(work.outputs + planes * rows * shape.value_size);
  }
  const cudaError_t launched =
      with_type_and_sizes<f16, bf16, float>(in, [&](auto type, auto sizes) {
        using T = decltype(type);
        using Kernel = decoding::Decode<T, decoding::Traits<decltype(sizes), sizeof(T)>,
                                        BuiltinPolicy<Features::kAny>>;
        const auto kernel = MainKernel::built_in<Module::kDecode, Kernel, block_per_tile<Kernel>>();
        return kernel.launch(nullptr, planes * shape.key_heads * row_tiles,
                             Kernel::kWarps * kWarpSize, stream, work);
      });
  if (launched != cudaSuccess || params.splits == 1) return launched;
  AttentionParams parts = params;
  parts.output = work.outputs;
  parts.output_remainder = nullptr;
  parts.split_lse = work.residuals;
  return merge_splits(params, parts, DType::kF32, stream);
}

}  // namespace jax_fused
