#include "kernels/attention/core/split_keys.h"
#include "kernels/attention/hopper/describe_rows.cuh"
#include "kernels/attention/hopper/forward.cuh"
#include "kernels/attention/hopper/wide_forward.cuh"
#include "kernels/attention/instances.cuh"

namespace jax_fused::hopper {
namespace {

template <typename Kernel>
MainKernel built_in() {
  return MainKernel::built_in<Module::kHopperForward, Kernel, persistent<Kernel>>();
}

bool streams_bias(const AttentionInputs& inputs) {
  const BiasTable& bias = inputs.bias;
  return inputs.has_only_a_bias() && inputs.shape.larger_size() <= 128 && inputs.sequences == 0 &&
         bias.height == inputs.shape.queries && bias.width >= inputs.shape.keys &&
         is_aligned(bias.rows.data, kVectorBytes);
}

// The commonest options have one kernel for inference and one for training.
template <typename T, typename Traits, Features kFeatures>
MainKernel by_remainder(const AttentionParams& params) {
  using Policy = BuiltinPolicy<kFeatures>;
  return params.output_remainder
             ? built_in<
                   Forward<ElementTypes<T>, RemainderTraits<Traits, Remainder::kAlways>, Policy>>()
             : built_in<
                   Forward<ElementTypes<T>, RemainderTraits<Traits, Remainder::kNever>, Policy>>();
}

template <typename T, typename Traits, Features kFeatures>
MainKernel narrow_or_whole(const AttentionParams& params) {
  return params.inputs.shape.larger_size() <= NarrowTraits<Traits>::kKeyColumns
             ? by_remainder<T, NarrowTraits<Traits>, kFeatures>(params)
             : by_remainder<T, Traits, kFeatures>(params);
}

// The larger a head, the less its options cost beside its products, so it has fewer instances.
template <typename T, typename Sizes>
MainKernel choose_kernel(const AttentionParams& params) {
  using Traits = ForwardTraits<Sizes>;
  const AttentionInputs& inputs = params.inputs;
  const Features features = inputs.features();
  if constexpr (Sizes::kIsWide) {
    return built_in<WideForward<ElementTypes<T>, Traits, BuiltinPolicy<Features::kAny>>>();
  } else if constexpr (std::is_same_v<Sizes, LatentSizes>) {
    if (features == Features::kNone) return by_remainder<T, Traits, Features::kNone>(params);
    return built_in<Forward<ElementTypes<T>, Traits, BuiltinPolicy<Features::kAny>>>();
  } else {
    if (features == Features::kNone) return narrow_or_whole<T, Traits, Features::kNone>(params);
    if (features == Features::kCap) return by_remainder<T, Traits, Features::kCap>(params);
    // Whole biases mostly come with small heads, as in AlphaFold, so only those are narrowed.
    if constexpr (Sizes::kLargerSize == 64) {
      if (streams_bias(inputs))
        return narrow_or_whole<T, BiasForwardTraits<Sizes>, Features::kBias>(params);
    } else if constexpr (Sizes::kLargerSize == 128) {
      if (streams_bias(inputs))
        return by_remainder<T, BiasForwardTraits<Sizes>, Features::kBias>(params);
    }
    return with_builtin_policy<Features::kDropout, Features::kAny>(inputs, [](auto features) {
      return built_in<Forward<ElementTypes<T>, Traits, BuiltinPolicy<decltype(features)::value>>>();
    });
  }
}

template <typename T, typename Sizes>
cudaError_t launch_forward(const AttentionParams& params, const RuleKernel* rule, int blocks,
                           cudaStream_t stream) {
  using Traits = ForwardTraits<Sizes>;
  const AttentionInputs& in = params.inputs;
  const AttentionShape& shape = in.shape;
  ForwardJob job;
  JF_RETURN_IF_ERROR(describe_rows(job.query, in.query, shape.queries, shape.heads, shape.head_size,
                                   Traits::kQueries));
  JF_RETURN_IF_ERROR(
      describe_rows(job.key, in.key, shape.keys, shape.key_heads, shape.head_size, Traits::kKeys));
  JF_RETURN_IF_ERROR(describe_rows(job.value, in.value, shape.keys, shape.key_heads,
                                   shape.value_size, Traits::kKeys));
  if (streams_bias(in)) JF_RETURN_IF_ERROR(describe_bias(job.bias, in.bias));
  job.plan<T, Traits>(params, blocks);
  return for_each_column_part(shape.value_size, job.first_column, [&] {
    if (job.counter) JF_RETURN_IF_ERROR(cudaMemsetAsync(job.counter, 0, sizeof(int), stream));
    return choose_kernel<T, Sizes>(params).launch(rule, lesser(blocks, job.scheduler.tiles()),
                                                  kThreads, stream, job);
  });
}

}  // namespace
}  // namespace jax_fused::hopper

cudaError_t jax_fused::launch_hopper_forward(const AttentionParams& params, const RuleKernel* rule,
                                             cudaStream_t stream) {
  if (params.inputs.pages.tables.data != nullptr) return cudaErrorInvalidValue;
  int multiprocessors;
  JF_RETURN_IF_ERROR(count_multiprocessors(&multiprocessors));
  return with_type_and_sizes<MoreSizes::kLatent, f16, bf16>(
      params.inputs, [&](auto type, auto sizes) {
        using T = decltype(type);
        return with_split_keys(params, stream, [&](const AttentionParams& split) {
          return hopper::launch_forward<T, decltype(sizes)>(split, rule, multiprocessors, stream);
        });
      });
}
