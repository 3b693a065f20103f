// Chooses an instance of a kernel for short sequences, plans its work and launches it.
#include "kernels/attention/backward/rows.cuh"
#include "kernels/attention/instances.cuh"
#include "kernels/attention/short/backward.cuh"
#include "kernels/attention/short/forward.cuh"

namespace jax_fused {
namespace {

using namespace short_sequences;

cudaError_t find_capacity(int registers, Capacity* capacity) {
  constexpr int kRegistersOfAQuarter = 16384;  // Each quarter of a multiprocessor has its own.
  static PerDevice shared_bytes;
  capacity->warps = 4 * (kRegistersOfAQuarter / (round_up(registers, 8) * kWarpSize));
  JF_RETURN_IF_ERROR(count_multiprocessors(&capacity->multiprocessors));
  return shared_bytes.get(&capacity->shared_bytes, [](int device, int* value) {
    return cudaDeviceGetAttribute(value, cudaDevAttrMaxSharedMemoryPerMultiprocessor, device);
  });
}

// `d_bias` is as a Plan takes it.
template <template <typename, int, typename> typename KernelOf, Module kModule, typename Params>
cudaError_t launch_pass(const Params& params, Direction direction, const RowsOperand* d_bias,
                        const RuleKernel* rule, cudaStream_t stream) {
  constexpr bool kIsBackward = std::is_same_v<Params, AttentionBackwardParams>;
  const AttentionInputs& inputs = params.inputs;
  AttentionShape shape;
  int shorter = 0, longest = 0;
  const auto start = [&](auto type, auto columns) {
    using T = decltype(type);
    using Kernel = KernelOf<std::conditional_t<kIsBackward, T, ElementTypes<T>>, columns,
                            BuiltinPolicy<Features::kAny>>;
    if (!takes(shape, sizeof(T), direction) || inputs.pages.tables.data ||
        (inputs.sequences > 0 && !inputs.only_long))
      return cudaErrorInvalidValue;
    Capacity capacity;
    JF_RETURN_IF_ERROR(find_capacity(Kernel::kRegisters, &capacity));
    const Work<Params> work = {
        params, {shape, sizeof(T), direction, d_bias, capacity}, shorter, longest};
    const Layout& layout = work.plan.layout;
    return MainKernel::built_in<kModule, Kernel, main_kernel<Kernel>>().launch(
        rule, work.plan.schedule.blocks(), layout.warps * kWarpSize, stream, work, layout.bytes());
  };
  // Shorter packed sequences get a launch with fewer and lighter warps. A rule has only one kernel.
  for (; longest < kMaxLength; shorter = longest) {
    longest = inputs.sequences == 0 || rule != nullptr ? kMaxLength : longest + kMaxLength / 2;
    shape = as_batch(inputs.shape, inputs.sequences, longest);
    cudaError_t status = cudaErrorInvalidValue;
    dispatch<f16, bf16, float>(inputs.query.dtype, [&](auto type) {
      const int columns = columns_for(kIsBackward ? shape.queries : shape.keys);
      status = columns == 16   ? start(type, std::integral_constant<int, 16>())
               : columns == 32 ? start(type, std::integral_constant<int, 32>())
                               : start(type, std::integral_constant<int, kMaxLength>());
    });
    JF_RETURN_IF_ERROR(status);
  }
  return cudaSuccess;
}

}  // namespace

cudaError_t launch_short_forward(const AttentionParams& params, const RuleKernel* rule,
                                 cudaStream_t stream) {
  return launch_pass<Forward, Module::kShortForward>(params, Direction::kForward, nullptr, rule,
                                                     stream);
}

cudaError_t launch_short_backward(const AttentionBackwardParams& params, const RuleKernel* rule,
                                  cudaStream_t stream) {
  if (params.chunks != nullptr) return cudaErrorInvalidValue;
  JF_RETURN_IF_ERROR(zero_bias_gradients(params, stream));
  const bool sums_bias = params.d_bias.rows.data && !params.inputs.options.has_score_rule;
  const Direction direction =
      params.output_remainder.data ? Direction::kBackwardWithRemainder : Direction::kBackward;
  return launch_pass<Backward, Module::kShortBackward>(
      params, direction, sums_bias ? &params.d_bias.rows : nullptr, rule, stream);
}

}  // namespace jax_fused
