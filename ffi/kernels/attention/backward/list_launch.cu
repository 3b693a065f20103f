#include "kernels/attention/backward/list_tiles.cuh"
#include "kernels/attention/backward/rows.cuh"

namespace jax_fused {
namespace {

constexpr int kThreads = 256;
constexpr int kRowLanes = 8;
static_assert(sizeof(QueryStats) == ListBackwardParams::kStatsBytes);

// Computes each row's statistics.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    prepare_lists(const __grid_constant__ AttentionBackwardParams params, QueryStats* stats) {
  constexpr int kWidth = 8;
  const AttentionShape& shape = params.inputs.shape;
  const int each = shape.queries * shape.heads, lane = threadIdx.x % kRowLanes;
  const int own = blockIdx.x * (kThreads / kRowLanes) + threadIdx.x / kRowLanes;
  const int row = lesser(own, shape.batch * each - 1), batch = row / each;
  const auto index_in = [&](const BatchOperand& operand) {
    return int64_t{row + (operand.batch(batch) - batch) * each};
  };
  float dot = 0;
#pragma unroll 2
  for (int column = lane * kWidth; column < shape.value_size; column += kRowLanes * kWidth) {
    const auto load = [&](const BatchOperand& operand) {
      Pack<T, kWidth> pack;
      if (operand.data != nullptr)
        pack.load(static_cast<const T*>(operand.data) + index_in(operand) * shape.value_size +
                  column);
      return pack;
    };
    add_dot(dot, load(params.output), load(params.output_remainder), load(params.d_output));
  }
  dot = sum_across<kRowLanes>(dot);
  if (lane != 0 || own != row) return;
  const auto read = [&](const BatchOperand& operand, auto otherwise) {
    const auto* const all = static_cast<const decltype(otherwise)*>(operand.data);
    return all == nullptr ? otherwise : all[index_in(operand)];
  };
  stats[row] = QueryStats::of(params, read(params.lse, 0.f), read(params.split_lse, SplitLse{}),
                              dot, read(params.d_lse, 0.f));
  if (params.delta != nullptr) params.delta[row] = stats[row].delta;
}

cudaError_t zero_gradients(const ListBackwardParams& params, cudaStream_t stream) {
  const AttentionShape& shape = params.inputs.shape;
  const auto zero = [&](void* gradient, int64_t rows, int size) {
    const int64_t bytes = shape.batch * rows * size * sizeof(float);
    return gradient == nullptr ? cudaSuccess : cudaMemsetAsync(gradient, 0, bytes, stream);
  };
  JF_RETURN_IF_ERROR(zero(params.d_query, shape.queries * shape.heads, shape.head_size));
  JF_RETURN_IF_ERROR(zero(params.d_key, shape.keys * shape.key_heads, shape.head_size));
  JF_RETURN_IF_ERROR(zero(params.d_value, shape.keys * shape.key_heads, shape.value_size));
  return zero_bias_gradients(params, stream);
}

template <typename T, typename Traits>
cudaError_t launch_pass(const ListBackwardParams& params, const RuleKernel* rule,
                        cudaStream_t stream) {
  const AttentionShape& shape = params.inputs.shape;
  const KeyLists& lists = params.lists;
  const int64_t rows = int64_t{shape.batch} * shape.queries * shape.heads;
  const int group = shape.heads / shape.key_heads;
  const int64_t block_rows = lists.block_queries.value() * group;
  const int64_t held = Traits::kByKey ? lists.block_keys.value() : block_rows;
  const int64_t streamed = Traits::kByKey ? block_rows : lists.block_keys.value();
  const bool is_indexer = params.d_key_scores.data != nullptr;
  if (rule == nullptr || (!is_indexer && params.workspace_bytes < rows * int{sizeof(QueryStats)}) ||
      (params.reproducible ? lists.count : params.run) * streamed > AttentionShape::kMaxRows ||
      (Traits::kByKey && Traits::kIsWide) ||
      (Traits::kIsLatent || is_indexer) != (params.d_value == nullptr))
    return cudaErrorInvalidValue;
  const ListBackwardWork work = {params,
                                 static_cast<QueryStats*>(params.workspace),
                                 Divisor(group),
                                 Divisor(block_rows),
                                 Divisor(ceil_div(held, Traits::kTile)),
                                 Divisor(ceil_div(lists.count, params.run)),
                                 Divisor(lists.rows),
                                 Divisor(shape.key_heads)};
  JF_RETURN_IF_ERROR(launch(registered<Module::kLists, prepare_lists<T>>(),
                            {is_indexer ? 0 : ceil_div(rows, kThreads / kRowLanes), kThreads},
                            stream, static_cast<const AttentionBackwardParams&>(params),
                            work.stats));
  JF_RETURN_IF_ERROR(zero_gradients(params, stream));
  const int64_t blocks =
      work.parts.value() * work.runs.value() * lists.rows * shape.key_heads * shape.batch;
  return MainKernel().launch(rule, blocks, Traits::kWarps * kWarpSize, stream, work);
}

template <bool kOnHopper, typename... Types>
cudaError_t launch_backward(const ListBackwardParams& params, const RuleKernel* rule,
                            cudaStream_t stream) {
  return with_type_and_sizes<MoreSizes::kWide, Types...>(params.inputs, [&](auto type, auto sizes) {
    using T = decltype(type);
    using ByKey = ListBackwardTraits<decltype(sizes), sizeof(T), kOnHopper, true>;
    using ByQuery = ListBackwardTraits<decltype(sizes), sizeof(T), kOnHopper, false>;
    return params.is_by_key ? launch_pass<T, ByKey>(params, rule, stream)
                            : launch_pass<T, ByQuery>(params, rule, stream);
  });
}

}  // namespace

cudaError_t launch_hopper_lists_backward(const ListBackwardParams& params, const RuleKernel* rule,
                                         cudaStream_t stream) {
  return launch_backward<true, f16, bf16>(params, rule, stream);
}

cudaError_t launch_portable_lists_backward(const ListBackwardParams& params, const RuleKernel* rule,
                                           cudaStream_t stream) {
  return launch_backward<false, f16, bf16, float>(params, rule, stream);
}

}  // namespace jax_fused
