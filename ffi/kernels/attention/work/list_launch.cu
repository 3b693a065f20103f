#include "kernels/attention/core/split_keys.h"
#include "kernels/attention/portable/traits.h"
#include "kernels/attention/work/list_launch.cuh"

namespace jax_fused {
namespace {

constexpr int kThreads = 256;

struct KeyWeightsJob {
  KeptLogits logits;
  const SplitLse* lse;
  float* weights;
  int queries;  // of the whole pass
  int count;
  int block_keys;
  int lanes;  // that share an entry: a power of two
};

// For a whole warp: sums a run's weights over the group's heads, and puts them in order in the
// place of the first head's logits.
JF_DEVICE void sum_heads(float* run, const SplitLse* lses, int group) {
  const int lane = lane_index();
  float sums[4] = {};
#pragma unroll 8
  for (int member = lane / 4; member < group; member += kWarpSize / 4) {
    const float4 four =
        __ldcs(reinterpret_cast<float4*>(run + member * KeptLogits::kRun) + lane % 4);
    const float logits[4] = {four.x, four.y, four.z, four.w};
    const SplitLse lse = lses[member];
#pragma unroll
    for (int c = 0; c < 4; ++c)
      sums[c] += hides_row(logits[c]) ? 0 : fast_exp2(logits[c] - lse.row_max - lse.log_sum);
  }
  const float half = reduce_scatter<4>(sums);
  run[Sums<KeptLogits::kRun>::column(lane / 4 % 4)] = half + __shfl_xor_sync(~0u, half, 16);
}

// A block takes one query and key head.
__global__ void __launch_bounds__(kThreads) sum_key_weights(const KeyWeightsJob job) {
  constexpr int kRun = KeptLogits::kRun;
  const KeptLogits& logits = job.logits;
  const int key_head = blockIdx.x % logits.key_heads;
  const int query = logits.first_query + blockIdx.x / logits.key_heads % logits.queries;
  const int batch = blockIdx.x / logits.key_heads / logits.queries;
  const int64_t row = (int64_t{batch} * job.queries + query) * logits.key_heads + key_head;
  float* const first = logits.of(batch, query, key_head);
  for (int key = threadIdx.x / kWarpSize * kRun; key < job.count * job.block_keys;
       key += kThreads / kWarpSize * kRun)
    sum_heads(first + int64_t{key} * logits.group, job.lse + row * logits.group, logits.group);
  __syncthreads();
  for (int from = 0; from < job.count; from += kThreads / job.lanes) {
    const int entry = from + threadIdx.x / job.lanes;
    const int end = entry < job.count ? (entry + 1) * job.block_keys : 0;
    float sum = 0;
    for (int key = lesser(entry, job.count) * job.block_keys + threadIdx.x % job.lanes; key < end;
         key += job.lanes)
      sum += first[int64_t{key - key % kRun} * logits.group + key % kRun];
    for (int step = 1; step < job.lanes; step *= 2) sum += __shfl_xor_sync(~0u, sum, step);
    if (threadIdx.x % job.lanes == 0 && entry < job.count)
      job.weights[row * job.count + entry] = sum;
  }
}

cudaError_t launch_key_weights(const ListParams& params, const KeptLogits& logits,
                               cudaStream_t stream) {
  const AttentionShape& shape = params.inputs.shape;
  const int block_keys = params.lists.block_keys.value(), count = params.lists.count;
  int lanes = 1;
  while (lanes < lesser(block_keys, kWarpSize)) lanes *= 2;
  const Grid grid = {int64_t{shape.batch} * logits.queries * shape.key_heads, kThreads};
  return launch(registered<Module::kLists, sum_key_weights>(), grid, stream,
                KeyWeightsJob{logits, params.split_lse, params.key_weights, shape.queries, count,
                              block_keys, lanes});
}

// For a kernel that has a block for each item.
template <template <typename, int> class TraitsOf, MoreSizes kMore>
cudaError_t launch_by_item(const ListParams& params, const RuleKernel* rule, cudaStream_t stream) {
  return with_type_and_sizes<kMore, f16, bf16, float>(params.inputs, [&](auto type, auto sizes) {
    using Traits = TraitsOf<decltype(sizes), sizeof(type)>;
    return launch_lists(params, rule, Traits::kQueries, stream, [&](const ListLaunch& work) {
      return MainKernel().launch(rule, work.items, Traits::kWarps * kWarpSize, stream, work);
    });
  });
}

}  // namespace

cudaError_t launch_lists(const ListParams& params, const RuleKernel* rule, int tile_rows,
                         cudaStream_t stream,
                         const std::function<cudaError_t(const ListLaunch&)>& launch_main) {
  const AttentionShape& shape = params.inputs.shape;
  const int group = shape.heads / shape.key_heads, size = params.lists.block_queries.value();
  if (rule == nullptr || params.workspace_bytes < kKeptLogitsAt) return cudaErrorInvalidValue;
  ListLaunch work = {};
  work.scales = params.scales;
  work.lists = params.lists;
  work.splits = Divisor(params.splits);
  work.tiles_in_block = Divisor(ceil_div(size * group, tile_rows));
  work.counter = static_cast<int*>(params.workspace);
  const auto take_queries = [&](const AttentionParams& own, int first, int count) {
    const int64_t tiles =
        count / size * work.tiles_in_block.value() + ceil_div(count % size * group, tile_rows);
    const int64_t items = tiles * shape.batch * shape.key_heads * params.splits;
    if (items > AttentionShape::kMaxRows) return cudaErrorInvalidValue;
    work.set(own, &rule->operands);
    work.first_block = first / size;
    work.tiles = Divisor(tiles);
    work.items = items;
    return launch_main(work);
  };
  if (params.key_weights == nullptr) {
    return with_split_keys(params, stream, [&](const AttentionParams& split) {
      return take_queries(split, 0, shape.queries);
    });
  }

  const int width = kept_logits_width(params.lists.listed_keys());
  const int64_t room = (params.workspace_bytes - kKeptLogitsAt) / sizeof(float) / width /
                       (shape.batch * shape.heads);
  const int at_once = room >= shape.queries ? shape.queries : room / size * size;
  if (at_once == 0 || params.splits > 1 || params.split_lse == nullptr)
    return cudaErrorInvalidValue;
  for (int first = 0; first < shape.queries; first += at_once) {
    work.logits = {static_cast<float*>(params.workspace) + kKeptLogitsAt / sizeof(float),
                   first,
                   lesser(at_once, shape.queries - first),
                   shape.key_heads,
                   group,
                   width};
    JF_RETURN_IF_ERROR(take_queries(params, first, work.logits.queries));
    JF_RETURN_IF_ERROR(launch_key_weights(params, work.logits, stream));
  }
  return cudaSuccess;
}

cudaError_t launch_decode_lists(const ListParams& params, const RuleKernel* rule,
                                cudaStream_t stream) {
  return launch_by_item<portable::ListDecodeTraits, MoreSizes::kNone>(params, rule, stream);
}

cudaError_t launch_portable_lists(const ListParams& params, const RuleKernel* rule,
                                  cudaStream_t stream) {
  return launch_by_item<portable::ServingTraits, MoreSizes::kWide>(params, rule, stream);
}

}  // namespace jax_fused
