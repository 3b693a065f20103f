#include <numeric>

#include "kernels/attention/hopper/describe_rows.cuh"
#include "kernels/attention/hopper/serving.cuh"
#include "kernels/attention/work/list_launch.cuh"
#include "kernels/attention/work/step_launch.cuh"

namespace jax_fused::hopper {
namespace {

// Keys that a kernel takes in a row lie in a row, in aligned runs of `run` and within a page.
template <typename Job>
cudaError_t describe_keys(const AttentionInputs& in, int run, Job& job) {
  constexpr int kSwizzledRows = 8;
  const AttentionShape& shape = in.shape;
  const bool is_paged = in.pages.tables.data != nullptr;
  const int page_size = in.pages.size.value();
  job.box_rows = is_paged ? std::gcd(page_size, run) : run;
  if (job.box_rows < kSwizzledRows) {
    job.box_rows = 0;
    return cudaSuccess;
  }
  // The pools of all batch entries count as one.
  const auto describe = [&](CUtensorMap& map, const HeadsOperand& pool, int stored, int size) {
    const int entries = pool.batch.run.value() * (is_paged ? in.pages.count : 1);
    const int tokens = pool.layout.token(entries - 1, is_paged ? page_size : shape.keys);
    return describe_array(map, pool, {1, tokens, shape.key_heads, stored}, {job.box_rows}, size);
  };
  JF_RETURN_IF_ERROR(describe(job.keys, in.key, shape.head_size, shape.head_size));
  return describe(job.values, in.value, in.value_stride, shape.value_size);
}

// Loads beyond those that keep the memory busy only lengthen its queues. Long queues serve the
// blocks unevenly, and the step ends with the slowest block.
template <typename T, typename Traits>
int choose_slots_in_flight(const AttentionShape& shape) {
  constexpr int kBytesInFlight = 64 * 1024;
  const int slot_bytes = Traits::kKeys * greater(shape.head_size, shape.value_size) * sizeof(T);
  return clamped(kBytesInFlight / slot_bytes, 2, Traits::kSlots);
}

template <typename T, typename Traits>
cudaError_t launch_serving(const serving::Params& params, const RuleKernel* rule,
                           cudaStream_t stream) {
  WithKeyMaps<serving::StepWork> job = {};
  JF_RETURN_IF_ERROR(describe_keys(params.inputs, Traits::kWarpKeys, job));
  job.slots_in_flight = choose_slots_in_flight<T, Traits>(params.inputs.shape);
  const auto launch_with = [&](auto product) {
    using Types = ElementTypes<T, decltype(product)>;
    return serving::launch_all<Module::kHopperServing, Serving, Types, Traits>(params, rule, stream,
                                                                               job);
  };
  // Float8 widens to float16 in a quarter of the instructions, but times a scale it may not fit.
  const AttentionInputs& in = params.inputs;
  const bool is_plain_float8 = in.key.dtype == DType::kF8E4M3 && in.pages.key_scales == nullptr;
  return is_plain_float8 ? launch_with(f16{}) : launch_with(T{});
}

template <typename Traits>
cudaError_t launch_over_lists(const ListParams& params, const RuleKernel* rule,
                              cudaStream_t stream) {
  WithKeyMaps<ListLaunch> job = {};
  const int run = std::gcd(params.lists.block_keys.value(), Traits::kWarpKeys);
  JF_RETURN_IF_ERROR(describe_keys(params.inputs, run, job));
  int multiprocessors;
  JF_RETURN_IF_ERROR(count_multiprocessors(&multiprocessors));
  return launch_lists(params, rule, Traits::kQueries, stream, [&](const ListLaunch& work) {
    static_cast<ListLaunch&>(job) = work;
    JF_RETURN_IF_ERROR(cudaMemsetAsync(work.counter, 0, sizeof(int), stream));
    return MainKernel().launch(rule, lesser(work.items, multiprocessors), kThreads, stream, job);
  });
}

}  // namespace
}  // namespace jax_fused::hopper

cudaError_t jax_fused::launch_hopper_serving(const serving::Params& params, const RuleKernel* rule,
                                             cudaStream_t stream) {
  return with_type_and_sizes<MoreSizes::kWide, f16, bf16>(
      params.inputs, [&](auto type, auto sizes) {
        using Traits = hopper::ServingTraits<decltype(sizes)>;
        return hopper::launch_serving<decltype(type), Traits>(params, rule, stream);
      });
}

cudaError_t jax_fused::launch_hopper_lists(const ListParams& params, const RuleKernel* rule,
                                           cudaStream_t stream) {
  return with_type_and_sizes<MoreSizes::kWide, f16, bf16>(params.inputs, [&](auto, auto sizes) {
    return hopper::launch_over_lists<hopper::ServingTraits<decltype(sizes)>>(params, rule, stream);
  });
}
