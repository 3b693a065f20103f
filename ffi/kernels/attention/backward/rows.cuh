// The memory-bound kernels before and after the main backward kernel. A block takes one tile of
// queries.
//
//   before:  delta = rowsum(O * dO) - dLSE;  workspace dQ = 0
//   after:   dQ = scale * workspace dQ
#pragma once

#include "kernels/attention/backward/key_tile.cuh"
#include "kernels/attention/instances.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/common/remainder.cuh"
#include "kernels/reduce/dkv_chunks.h"
#include "kernels/sm80/instructions.cuh"

namespace jax_fused {

// Heads vary fastest, as they are neighbours in memory. The order is the reverse of the main
// kernels', so that each kernel starts on what the one before it left in the L2 cache.
template <typename Traits>
struct BlockRows {
  int batch;
  int head;
  int first;
  int existing;  // how many rows from the first belong to the sequence
  int live;      // and how many lie within its length
  int64_t index;
  DqPlace dq;

  JF_DEVICE BlockRows(const AttentionInputs& inputs, const BackwardWorkspace<Traits>& workspace,
                      int number) {
    batch = number;
    head = workspace.heads.take_remainder(batch);
    int tile = workspace.query_tiles.take_remainder(batch);
    const Sequence sequence = locate(inputs, inputs.queries, Traits::kQueries, batch, tile);
    first = sequence.queries.start + tile * Traits::kQueries;
    existing = sequence.queries.size - tile * Traits::kQueries;
    live = sequence.band.rows - tile * Traits::kQueries;
    index = workspace.index(inputs.shape, sequence, head, tile);
    dq = workspace.place(inputs.shape, sequence, head, tile * Traits::kQueries);
  }

  // In an array that lies as the forward results do.
  JF_DEVICE int64_t row_index(const AttentionInputs& inputs, int own_batch, int row) const {
    return inputs.result_row(own_batch, first + row, head);
  }

  // In the queries' gradient.
  template <typename T>
  JF_DEVICE RowsTarget<T> target(const AttentionBackwardParams& params, int row) const {
    return {params.d_query_at<T>(batch, first + row, head), params.d_query_stride(), existing - row,
            params.inputs.shape.head_size};
  }
};

// Calls visit(rows) for each tile of the block. Only with `only_long` are there several, as the
// host can't know how few of the slots are in use.
template <typename Traits, typename Visit>
JF_DEVICE void for_own_tiles(const AttentionInputs& inputs,
                             const BackwardWorkspace<Traits>& workspace, Visit visit) {
  const int tiles =
      !inputs.only_long
          ? gridDim.x
          : inputs.shape.heads * lesser(long_slots(inputs, inputs.queries, Traits::kQueries),
                                        workspace.query_tiles.template value<int>());
#pragma unroll 1
  for (int number = tiles - 1 - blockIdx.x; number >= 0; number -= gridDim.x)
    visit(BlockRows<Traits>(inputs, workspace, number));
}

// Calls visit(warp) for each part of a tile's dQ that falls to this warp. `warp` is the one that
// makes the part, as if there were one for each.
template <typename Traits, typename Visit>
JF_DEVICE void for_own_dq_parts(const AttentionShape& shape, Visit visit) {
  if constexpr (kDqParts<Traits> == Traits::kWarps) {
    visit(threadIdx.x / kWarpSize);
  } else {
#pragma unroll 1
    for (int warp = threadIdx.x / kWarpSize; warp < kDqParts<Traits>; warp += Traits::kWarps) {
      if (Traits::dq_column(warp / Traits::kDqGroupWarps) < shape.head_size) visit(warp);
    }
  }
}

// For a whole block: zeroes a tile's rows of the queries' gradient itself.
template <typename T, typename Traits>
JF_DEVICE void clear_d_query(const AttentionBackwardParams& params, const BlockRows<Traits>& rows) {
  constexpr int kRows = Traits::kQueries / Traits::kWarps;
  rows.template target<T>(params, threadIdx.x / kWarpSize * kRows).clear(kRows);
}

// For a whole block: zeroes the sums, and the results that nothing will reach.
template <typename T, typename Traits>
JF_DEVICE void clear_for_main_kernel(const AttentionBackwardParams& params,
                                     const BackwardWorkspace<Traits>& workspace, const DqPlan& plan,
                                     const BlockRows<Traits>& rows) {
  const AttentionShape& shape = params.inputs.shape;
  if (params.delta != nullptr && greater(rows.live, 0) <= threadIdx.x &&
      static_cast<int>(threadIdx.x) < lesser(rows.existing, Traits::kQueries)) {
    params.delta[rows.row_index(params.inputs, rows.batch, threadIdx.x)] = 0;
  }
  if (plan.is_direct) {
    if (!plan.reaches_all_rows) clear_d_query<T>(params, rows);
  } else if (plan.late_planes() == 0 || plan.late_plane(rows.batch, rows.head) < 0) {
    for_own_dq_parts<Traits>(shape, [&](int warp) { workspace.clear(rows.dq, warp); });
  }
}

// Adds some entries' share of rowsum(O * dO). The main kernel subtracts that from dP, and they
// cancel only if both round dO alike.
template <typename T, int kWidth>
JF_DEVICE void add_dot(float& dot, const Pack<T, kWidth>& output, const Pack<T, kWidth>& remainder,
                       const Pack<T, kWidth>& d_output) {
#pragma unroll
  for (int e = 0; e < kWidth; ++e) {
    const auto of = [&](const auto& pack) { return pack.template as<float>(e); };
    dot += kIsHalf<T> ? with_remainder<T>(of(output), of(remainder)) * of(d_output)
                      : of(output) * sm80::as_multiplied(of(d_output));
  }
}

// Computes each row's statistics, and zeroes what the main kernel adds to.
template <typename T, typename Traits>
JF_DEVICE void prepare_rows(const AttentionBackwardParams& params,
                            const BackwardWorkspace<Traits>& workspace, const DqPlan& plan,
                            const BlockRows<Traits>& rows) {
  constexpr int kWidth = 8, kLanes = lesser(Traits::kValueSize / kWidth, kWarpSize);
  constexpr int kPieces = Traits::kValueSize / kWidth / kLanes;  // of a row, for each lane
  constexpr int kRowsAtOnce = Traits::kWarps * kWarpSize / kLanes,
                kPasses = Traits::kQueries / kRowsAtOnce;
  const AttentionShape& shape = params.inputs.shape;

  const auto index_in = [&](const BatchOperand& operand, int row) {
    return rows.row_index(params.inputs, operand.batch(rows.batch), row);
  };
  const int lane = threadIdx.x % kLanes, first_row = threadIdx.x / kLanes, column = lane * kWidth;
  const int64_t pass_stride =
      int64_t{kRowsAtOnce} * params.inputs.results.token_rows * shape.value_size;
  const auto load = [&](Pack<T, kWidth>(&packs)[kPasses][kPieces], const BatchOperand& operand) {
    const T* address =
        static_cast<const T*>(operand.data) + index_in(operand, first_row) * shape.value_size;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass, address += pass_stride) {
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        const int own = column + piece * kLanes * kWidth;
        if (operand.data && pass * kRowsAtOnce + first_row < rows.live && own < shape.value_size)
          packs[pass][piece].load(address + own);
      }
    }
  };
  Pack<T, kWidth> output[kPasses][kPieces], remainder[kPasses][kPieces], d_output[kPasses][kPieces];
  load(output, params.output);
  if (kIsHalf<T>) load(remainder, params.output_remainder);
  if (params.output.data != nullptr) load(d_output, params.d_output);

  // Of the lanes that share rows, each of the first few sees to the statistics of one pass's row.
  static_assert(kPasses <= kLanes);
  const int row = lane * kRowsAtOnce + first_row;
  const bool is_live = lane < kPasses && row < rows.live;
  const auto read = [&](const BatchOperand& operand, auto otherwise) {
    const auto* const stats = static_cast<const decltype(otherwise)*>(operand.data);
    return is_live && stats != nullptr ? stats[index_in(operand, row)] : otherwise;
  };
  const float lse = read(params.lse, -kInfinity<float>), d_lse = read(params.d_lse, 0.f);
  const SplitLse split = read(params.split_lse, SplitLse{});

  clear_for_main_kernel<T>(params, workspace, plan, rows);
  if (rows.live <= 0) return;

  float own_dot = 0;
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    float dot = 0;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece)
      add_dot(dot, output[pass][piece], remainder[pass][piece], d_output[pass][piece]);
    dot = sum_across<kLanes>(dot);
    if (lane == pass) own_dot = dot;
  }
  const QueryStats own = QueryStats::of(params, lse, split, own_dot, d_lse);
  const bool has_huge_logits = __syncthreads_or(own.is_huge);
  if (lane >= kPasses) return;
  RowStats<Traits::kQueries>& stats = workspace.stats[rows.index];
  workspace.row_maxes[rows.index * Traits::kQueries + row] = own.row_max;
  stats.lse[row] = own.lse;
  stats.delta[row] = row == 0 ? stats.first_delta(own.delta, has_huge_logits) : own.delta;
  if (params.delta != nullptr && is_live)
    params.delta[rows.row_index(params.inputs, rows.batch, row)] = own.delta;
}

template <typename T, typename Traits>
__global__ void __launch_bounds__(Traits::kWarps* kWarpSize)
    prepare_backward(const __grid_constant__ AttentionBackwardParams params,
                     const BackwardWorkspace<Traits> workspace, const DqPlan plan) {
  // The counters are zeroed here, as with `only_long` a block may have no tile.
  if (blockIdx.x == 0 && threadIdx.x == 0) *workspace.counter = 0;
  if (plan.late_planes() > 0 && threadIdx.x == 0 && blockIdx.x <= plan.late_planes())
    workspace.late_counters[blockIdx.x] = 0;
  for_own_tiles(params.inputs, workspace,
                [&](const auto& rows) { prepare_rows<T>(params, workspace, plan, rows); });
}

// Scales the summed dQ, rounds it and puts it in rows.
template <typename Out, typename Traits>
JF_DEVICE void finish_rows(const AttentionBackwardParams& params,
                           const BackwardWorkspace<Traits>& workspace,
                           const BlockRows<Traits>& rows) {
  const AttentionShape& shape = params.inputs.shape;
  for_own_dq_parts<Traits>(shape, [&](int warp) {
    const DqPart<Traits> part = workspace.part(rows.dq, warp);
    DqSums<Traits> dq = {};
    if (!part.is_empty()) part.read(dq);
    const float scale =
        params.unscaled_d_query ? 1 : entry_of<float>(params.inputs.scale, rows.batch);
    const int group = warp / Traits::kDqGroupWarps;
    const int row = Traits::dq_row(group), column = Traits::dq_column(group);
    // Rows beyond the length are zero even if the scale is NaN.
    const auto factor = [&](int r) { return row + dq.row(r) < rows.live ? scale : 0; };
    store_rows<Out>(dq, {factor(0), factor(1)},
                    rows.template target<Out>(params, row).from_column(column));
  });
}

template <typename Out, typename Traits>
__global__ void __launch_bounds__(Traits::kWarps* kWarpSize)
    finish_d_query(const __grid_constant__ AttentionBackwardParams params,
                   const BackwardWorkspace<Traits> workspace) {
  for_own_tiles(params.inputs, workspace,
                [&](const auto& rows) { finish_rows<Out>(params, workspace, rows); });
}

inline cudaError_t zero_bias_gradients(const AttentionBackwardParams& params, cudaStream_t stream) {
  for (const BiasTable& sum : {params.d_bias, BiasTable{params.d_slopes, 1, 1}}) {
    if (sum.rows.data == nullptr) continue;
    const int64_t bytes = sum.rows.rows * sum.width * sizeof(float);
    JF_RETURN_IF_ERROR(cudaMemsetAsync(const_cast<void*>(sum.rows.data), 0, bytes, stream));
  }
  return cudaSuccess;
}

inline cudaError_t sum_chunks(const AttentionBackwardParams& params, cudaStream_t stream) {
  const AttentionShape& shape = params.inputs.shape;
  DkvChunksParams sum = {};
  sum.rows = int64_t{shape.batch} * shape.keys;
  sum.parts = params.head_chunks * params.query_chunks;
  sum.hidden = int64_t{shape.key_heads} * shape.larger_size();
  sum.layout = params.of_d_key;
  sum.tokens = Divisor(shape.keys);
  sum.size = Divisor(shape.larger_size());
  sum.chunks = {params.chunks, {Divisor(1), Divisor(sum.rows)}, DType::kF32};
  sum.dk = params.d_key;
  sum.dv = params.d_value;
  sum.dtype = params.inputs.query.dtype;
  return launch_dkv_chunks(sum, stream);
}

// A whole backward pass, around launch_main(). For wide heads that is called once for each part of
// the columns, with `work` set to it.
template <typename T, Module kModule, typename Traits, typename LaunchMain>
cudaError_t around_main_kernel(BackwardWork<Traits>& work, cudaStream_t stream,
                               LaunchMain launch_main) {
  const AttentionBackwardParams& params = work.params;
  const BackwardWorkspace<Traits>& workspace = work.workspace;
  const AttentionShape& shape = params.inputs.shape;
  constexpr int64_t kBlocksForLongSequences = 1024;
  const int64_t tiles = int64_t{shape.batch} * shape.heads * workspace.query_tiles.value();
  const Grid rows = {params.inputs.only_long ? lesser(tiles, kBlocksForLongSequences) : tiles,
                     Traits::kWarps * kWarpSize};
  const auto finish = params.unscaled_d_query ? registered<kModule, finish_d_query<float, Traits>>()
                                              : registered<kModule, finish_d_query<T, Traits>>();
  JF_RETURN_IF_ERROR(zero_bias_gradients(params, stream));
  JF_RETURN_IF_ERROR(launch(registered<kModule, prepare_backward<T, Traits>>(), rows, stream,
                            params, workspace, work.dq_plan));
  JF_RETURN_IF_ERROR(for_each_column_part(shape.larger_size(), work.first_column, [&] {
    if (work.first_column > 0)
      JF_RETURN_IF_ERROR(cudaMemsetAsync(workspace.counter, 0, sizeof(int), stream));
    return launch_main();
  }));
  if (!work.dq_plan.is_direct) JF_RETURN_IF_ERROR(launch(finish, rows, stream, params, workspace));
  return params.chunks == nullptr || params.d_key == nullptr ? cudaSuccess
                                                             : sum_chunks(params, stream);
}

}  // namespace jax_fused
