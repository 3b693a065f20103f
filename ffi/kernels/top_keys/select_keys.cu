// A block takes one row of ranks. It finds the least rank that is chosen, a digit at a time from
// the top, and then writes all that is chosen in order of position.
#include "kernels/common/fragment.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/top_keys/ranks.cuh"

namespace jax_fused::top_keys {
namespace {

class SelectKeys {
  static constexpr int kDigitBits = 11;
  static constexpr int kBins = 1 << kDigitBits;

 public:
  static constexpr int kWarps = 16;
  static constexpr int kThreads = kWarps * kWarpSize;

  using Job = Slab;

  // All above `rank` are chosen, and the first `ties` of those that have it.
  struct Threshold {
    uint32_t rank;
    int ties;
  };

  struct Shared {
    int bins[kBins];
    int2 of_warps[kWarps];
    Threshold threshold;
  };

  JF_DEVICE explicit SelectKeys(const Slab& slab)
      : slab_(slab), shared_(shared_storage<Shared>()), warp_(threadIdx.x / kWarpSize) {}

  JF_DEVICE void run() {
    const Params& params = slab_.params;
    const AttentionShape& shape = params.inputs.shape;
    const int key_head = blockIdx.x % shape.key_heads;
    const int query = blockIdx.x / shape.key_heads % slab_.queries;
    const int batch = blockIdx.x / shape.key_heads / slab_.queries;
    of_keys_ = ranks_ = ranks_of(slab_, batch, query, key_head);
    reach_ = reach_of(slab_, batch, query);
    size_ = ceil_div(reach_, params.block_keys);
    if (params.block_keys > 1) rank_blocks();
    Threshold threshold = {kHidden, params.count};
    if (size_ > params.count) {
      narrow<21, 11>(threshold);
      narrow<10, 11>(threshold);
      narrow<0, 10>(threshold);
    }
    if (threshold.rank == kHidden) threshold.ties = 0;
    const int row =
        (batch * shape.queries + slab_.first_query + query) * shape.key_heads + key_head;
    write(threshold, int64_t{row} * params.count);
  }

 private:
  JF_DEVICE void rank_blocks() {
    const int size = slab_.params.block_keys;
    const int lanes = size >= kWarpSize ? kWarpSize : 1 << 31 - __clz(size);  // for each block
    ranks_ += slab_.blocks_at;
#pragma unroll 4
    for (int first = 0; first < size_; first += kThreads / lanes) {
      const int block = lesser<int>(first + threadIdx.x / lanes, size_ - 1);
      uint32_t best = kHidden;
      const int end = lesser((block + 1) * size, reach_);
      for (int key = block * size + threadIdx.x % lanes; key < end; key += lanes)
        best = greater(best, of_keys_[key]);
      for (int step = 1; step < lanes; step *= 2)
        best = greater(best, __shfl_xor_sync(~0u, best, step));
      if (threadIdx.x % lanes == 0) ranks_[block] = best;
    }
    __syncthreads();
  }

  // For the whole block: the sums of a value of each warp, over those before this one and over all.
  JF_DEVICE void sum_warps(int2 own, int2& before, int2& total) const {
    if (lane_index() == 0) shared_.of_warps[warp_] = own;
    __syncthreads();
    const int lane = lane_index();
    const int2 each = lane < kWarps ? shared_.of_warps[lane] : int2{};
    const auto sum = [](int value) { return __reduce_add_sync(~0u, value); };
    before = {sum(lane < warp_ ? each.x : 0), sum(lane < warp_ ? each.y : 0)};
    total = {sum(each.x), sum(each.y)};
  }

  // Adds a digit to the threshold, whose `ties` are wanted of the ranks that share its digits so
  // far.
  template <int kShift, int kBits>
  JF_DEVICE void narrow(Threshold& threshold) const {
    constexpr int kOwnBins = kBins / kThreads;
    constexpr uint32_t kKnown = ~uint64_t{0} << (kShift + kBits) & ~0u;
    for (int bin = threadIdx.x; bin < kBins; bin += kThreads) shared_.bins[bin] = 0;
    __syncthreads();
#pragma unroll 4
    for (int first = 4 * threadIdx.x; first < size_; first += 4 * kThreads) {
      const uint4 words = *reinterpret_cast<const uint4*>(ranks_ + first);
      const uint32_t ranks[4] = {words.x, words.y, words.z, words.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (first + i < size_ && (ranks[i] & kKnown) == threshold.rank)
          atomicAdd(&shared_.bins[ranks[i] >> kShift & (1 << kBits) - 1], 1);
      }
    }
    __syncthreads();

    // The first thread has the highest bins.
    const int top = kBins - 1 - threadIdx.x * kOwnBins;
    int own = 0;
#pragma unroll
    for (int i = 0; i < kOwnBins; ++i) own += shared_.bins[top - i];
    int through = own;
#pragma unroll
    for (int step = 1; step < kWarpSize; step *= 2) {
      const int earlier = __shfl_up_sync(~0u, through, step);
      if (lane_index() >= step) through += earlier;
    }
    int2 before, total;
    sum_warps({__shfl_sync(~0u, through, kWarpSize - 1), 0}, before, total);
    int wanted = threshold.ties - (before.x + through - own);
#pragma unroll
    for (int i = 0; i < kOwnBins; ++i) {
      const int count = shared_.bins[top - i];
      if (0 < wanted && wanted <= count)
        shared_.threshold = {threshold.rank | static_cast<uint32_t>(top - i) << kShift, wanted};
      wanted -= count;
    }
    __syncthreads();
    threshold = shared_.threshold;
  }

  // Each warp takes a stretch of the row: once to count, and once to write.
  JF_DEVICE void write(Threshold threshold, int64_t first_result) const {
    const Params& params = slab_.params;
    int* const positions = params.positions + first_result;
    float* const scores = params.scores + first_result;
    const int each = round_up(ceil_div(size_, kWarps), kWarpSize), lane = lane_index();
    const int begin = warp_ * each, end = lesser(begin + each, size_);
    int above = 0, equal = 0;
#pragma unroll 8
    for (int index = begin + lane; index < end; index += kWarpSize) {
      above += ranks_[index] > threshold.rank;
      equal += ranks_[index] == threshold.rank;
    }
    int2 before, total;
    sum_warps({__reduce_add_sync(~0u, above), __reduce_add_sync(~0u, equal)}, before, total);

    constexpr int kAtOnce = 4;
    const uint32_t earlier_lanes = (1u << lane) - 1;
    for (int first = begin; first < end; first += kAtOnce * kWarpSize) {
      uint32_t ranks[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int index = first + i * kWarpSize + lane;
        ranks[i] = index < end ? ranks_[index] : kHidden;
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const bool is_above = ranks[i] > threshold.rank, is_equal = ranks[i] == threshold.rank;
        const uint32_t aboves = __ballot_sync(~0u, is_above), equals = __ballot_sync(~0u, is_equal);
        const int tie = before.y + __popc(equals & earlier_lanes);
        if (is_above || (is_equal && tie < threshold.ties)) {
          const int place = before.x + __popc(aboves & earlier_lanes) + lesser(tie, threshold.ties);
          positions[place] = first + i * kWarpSize + lane;
          scores[place] = score_of(ranks[i]);
        }
        before = {before.x + __popc(aboves), before.y + __popc(equals)};
      }
    }
    const int chosen = total.x + lesser(total.y, threshold.ties);
    for (int place = chosen + threadIdx.x; place < params.count; place += kThreads) {
      positions[place] = -1;
      scores[place] = -kInfinity<float>;
    }
    if (params.block_keys > 1) find_best_keys(positions, chosen);
  }

  // Puts the first key that has its block's rank in the place of each chosen block.
  JF_DEVICE void find_best_keys(int* positions, int chosen) const {
    __syncthreads();
    for (int place = warp_; place < chosen; place += kWarps) {
      const int block = positions[place];
      const int first = block * slab_.params.block_keys;
      const int end = lesser(first + slab_.params.block_keys, reach_);
      int best = INT32_MAX;
      for (int key = first + lane_index(); key < end; key += kWarpSize) {
        if (of_keys_[key] == ranks_[block]) best = lesser(best, key);
      }
      best = __reduce_min_sync(~0u, best);
      if (lane_index() == 0) positions[place] = best;
    }
  }

  const Slab& slab_;
  Shared& shared_;
  const int warp_;
  const uint32_t* of_keys_;
  uint32_t* ranks_;  // of the keys or of their blocks
  int reach_;
  int size_;
};

}  // namespace

cudaError_t launch(const Params& params, cudaStream_t stream) {
  constexpr int kBytes = sizeof(SelectKeys::Shared);
  const AttentionShape& shape = params.inputs.shape;
  const int64_t width = row_width(shape.keys, params.block_keys);
  const int64_t rows = int64_t{shape.batch} * shape.key_heads;
  const int64_t room = params.workspace_bytes / sizeof(uint32_t) / width / rows;
  if (room == 0) return cudaErrorInvalidValue;
  for (int64_t first = 0; first < shape.queries; first += room) {
    const Slab slab = {params, static_cast<int>(first),
                       static_cast<int>(lesser(room, shape.queries - first)),
                       static_cast<int>(width), static_cast<int>(key_width(shape.keys))};
    JF_RETURN_IF_ERROR(launch_rank_keys(slab, stream));
    JF_RETURN_IF_ERROR(
        jax_fused::launch(registered<Module::kTopKeys, run_block<SelectKeys>, kBytes>(),
                          {rows * slab.queries, SelectKeys::kThreads, 1, kBytes}, stream, slab));
  }
  return cudaSuccess;
}

}  // namespace jax_fused::top_keys
