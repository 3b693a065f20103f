#include "kernels/attention/backward/rows.cuh"
#include "kernels/attention/hopper/backward.cuh"
#include "kernels/attention/hopper/describe_rows.cuh"
#include "kernels/attention/hopper/wide_backward.cuh"
#include "kernels/attention/instances.cuh"

namespace jax_fused::hopper {
namespace {

template <typename Kernel>
MainKernel built_in() {
  return MainKernel::built_in<Module::kHopperBackward, Kernel, persistent<Kernel>>();
}

template <typename T, typename Traits>
MainKernel choose_kernel(const AttentionInputs& inputs) {
  const auto with_policy = [](auto features) {
    return built_in<Backward<T, Traits, BuiltinPolicy<decltype(features)::value>>>();
  };
  if constexpr (Traits::kIsWide) {
    return built_in<WideBackward<T, Traits, BuiltinPolicy<Features::kAny>>>();
  } else if constexpr (Traits::kTakesHalves) {
    return with_builtin_policy<Features::kNone, Features::kAny>(inputs, with_policy);
  } else {
    if constexpr (Traits::kLargerSize <= 128) {
      if (inputs.options.bias_in_fragments)
        return built_in<Backward<T, Traits, BuiltinPolicy<Features::kBias>>>();
    }
    return with_builtin_policy<Features::kNone, Features::kCap, Features::kAny>(inputs,
                                                                                with_policy);
  }
}

// So many tiles run at a time.
template <typename T, typename Traits>
cudaError_t make_job(const AttentionBackwardParams& params, int tiles,
                     BackwardJob<typename Traits::Whole>& job) {
  const AttentionInputs& in = params.inputs;
  const auto [batch, queries, keys, heads, key_heads, head_size, value_size] = in.shape;
  const auto describe = [](TmaRows& rows, const HeadsOperand& array, int length, int count,
                           int size, int tile_rows) {
    const cudaError_t status = describe_rows(rows, array, length, count, size, tile_rows);
    if (Traits::kPairing == Pairing::kColumns) rows.slabs /= 2;
    return status;
  };
  JF_RETURN_IF_ERROR(describe(job.query, in.query, queries, heads, head_size, Traits::kQueries));
  JF_RETURN_IF_ERROR(describe(job.key, in.key, keys, key_heads, head_size, Traits::kKeys));
  JF_RETURN_IF_ERROR(describe(job.value, in.value, keys, key_heads, value_size, Traits::kKeys));
  JF_RETURN_IF_ERROR(
      describe(job.d_output, params.d_output, queries, heads, value_size, Traits::kQueries));
  return job.template plan<T>(params, tiles) ? cudaSuccess : cudaErrorInvalidValue;
}

// These pairs take their tiles from the grid, which proves nothing of their order.
bool takes_column_pairs(const AttentionBackwardParams& params) {
  const AttentionShape& shape = params.inputs.shape;
  constexpr int kSize = 2 * kPartColumns;
  return shape.head_size == kSize && shape.value_size == kSize && !params.reproducible &&
         params.inputs.features() == Features::kNone;
}

// The main kernel, with a pair of blocks for each tile.
template <typename T>
cudaError_t launch_column_pairs(const AttentionBackwardParams& params, int blocks,
                                cudaStream_t stream) {
  BackwardJob<ColumnPairTraits::Whole> job = {};
  JF_RETURN_IF_ERROR((make_job<T, ColumnPairTraits>(params, blocks / 2, job)));
  MainKernel kernel = built_in<Backward<T, ColumnPairTraits, BuiltinPolicy<Features::kNone>>>();
  kernel.cluster = 2;
  return kernel.launch(nullptr, int64_t{2} * job.scheduler.tiles(), kThreads, stream, job);
}

// Each block must have some of dQ's columns. Where queries see few keys, too much of the larger
// tile would be hidden. The slots of `only_long` are counted in the smaller one.
bool takes_key_pairs(const AttentionBackwardParams& params, int blocks) {
  constexpr int kLeastKeys = 128;
  const AttentionInputs& in = params.inputs;
  return in.shape.head_size > kPartColumns / 2 && !params.reproducible &&
         (in.features() == Features::kNone || in.features() == Features::kCap) && !in.only_long &&
         blocks > 1 &&
         in.window.most_keys_seen(in.shape.keys / greater(in.sequences - 1, 1)) >= kLeastKeys;
}

template <typename T, typename Sizes>
cudaError_t launch_key_pairs(const AttentionBackwardParams& params, const DqPlan& dq_plan,
                             int blocks, cudaStream_t stream) {
  using Traits = KeyPairTraits<Sizes>;
  BackwardJob<typename Traits::Whole> job;
  JF_RETURN_IF_ERROR((make_job<T, Traits>(params, blocks / 2, job)));
  job.dq_plan = dq_plan;
  job.counter = job.workspace.counter;
  MainKernel kernel = params.inputs.features() == Features::kCap
                          ? built_in<Backward<T, Traits, BuiltinPolicy<Features::kCap>>>()
                          : built_in<Backward<T, Traits, BuiltinPolicy<Features::kNone>>>();
  kernel.cluster = 2;
  return kernel.launch(nullptr, 2 * lesser(blocks / 2, job.scheduler.tiles()), kThreads, stream,
                       job);
}

bool can_store_dq(const AttentionBackwardParams& params, int tile_keys) {
  const AttentionInputs& in = params.inputs;
  return in.shape.keys <= tile_keys && in.sequences == 0 && in.features() == Features::kNone &&
         !params.unscaled_d_query;
}

template <typename T, typename Sizes>
cudaError_t launch_backward(const AttentionBackwardParams& params, const RuleKernel* rule,
                            cudaStream_t stream) {
  using Traits = BackwardTraits<Sizes>;
  const AttentionInputs& in = params.inputs;
  int blocks;
  JF_RETURN_IF_ERROR(count_multiprocessors(&blocks));
  BackwardJob<Traits> job;
  JF_RETURN_IF_ERROR((make_job<T, Traits>(params, blocks, job)));
  if (Traits::kIsWide && rule == nullptr && takes_column_pairs(params)) {
    // One launch makes all columns.
    return around_main_kernel<T, Module::kHopperBackward>(job, stream, [&] {
      return job.first_column == 0 ? launch_column_pairs<T>(params, blocks, stream) : cudaSuccess;
    });
  }
  MainKernel kernel = choose_kernel<T, Traits>(in);
  if constexpr (Traits::kLargerSize <= 128) {
    if (rule == nullptr && can_store_dq(params, Traits::kKeys)) {
      kernel = built_in<Backward<T, DirectTraits<Traits>, BuiltinPolicy<Features::kNone>>>();
      job.dq_plan.is_direct = true;
      job.dq_plan.reaches_all_rows = in.is_even();
    }
  }
  if (!Traits::kIsWide && !job.dq_plan.is_direct) plan_late_planes(job, blocks);
  // An ordered sum waits for earlier tiles, and only the counter proves that a block has taken
  // them.
  const bool counts = params.reproducible || job.scheduler.tiles() > blocks;
  job.counter = counts ? job.workspace.counter : nullptr;
  return around_main_kernel<T, Module::kHopperBackward>(job, stream, [&] {
    if constexpr (Traits::kLargerSize == kPartColumns) {
      if (rule == nullptr && takes_key_pairs(params, blocks))
        return launch_key_pairs<T, Sizes>(params, job.dq_plan, blocks, stream);
    }
    return kernel.launch(rule, lesser(blocks, job.scheduler.tiles()), kThreads, stream, job);
  });
}

}  // namespace
}  // namespace jax_fused::hopper

cudaError_t jax_fused::launch_hopper_backward(const AttentionBackwardParams& params,
                                              const RuleKernel* rule, cudaStream_t stream) {
  return with_type_and_sizes<MoreSizes::kLatent, f16, bf16>(
      params.inputs, [&](auto type, auto sizes) {
        return hopper::launch_backward<decltype(type), decltype(sizes)>(params, rule, stream);
      });
}
