// A block holds a tile of keys in registers, as the rows of its products. The columns are a run of
// queries times their heads, so each thread sums its own columns, and a query ends with one
// shuffle.
#include "kernels/attention/instances.cuh"
#include "kernels/attention/keys/key_place.cuh"
#include "kernels/top_keys/ranks.cuh"

namespace jax_fused::top_keys {
namespace {

constexpr int kRun = kWarpSize;  // of queries, so that a lane can look at each
constexpr int kHeadGranule = 8;  // A group is filled up to whole products with heads of zeros.

struct RankJob : Slab {
  Divisor key_tiles;
  Divisor runs;
  Divisor key_heads;
  Divisor columns;  // of one query
  int group;
};

template <typename T, int kSize>
class RankKeys {
  static constexpr int kRowBytes = kSize * sizeof(T);
  static constexpr int kParts = kRowBytes <= 256 ? 4 : 2;  // of 16 keys, for each warp
  static constexpr int kPairs = kParts / 2;
  static constexpr int kColumns = kParts * kWarpRows;  // of a stage
  static constexpr int kStages = 3;

  using Place = KeyPlace<T, Cache::kAny>;

 public:
  static constexpr int kWarps = 4;
  static constexpr int kKeys = kWarps * kParts * kWarpRows;

  using Job = RankJob;

  struct Stage {
    sm80::SharedTile<T, kColumns, kSize> queries;
    float weights[kColumns];
  };

  union Shared {
    sm80::SharedTile<T, kKeys, kSize> keys;
    Stage stages[kStages];
  };

  JF_DEVICE explicit RankKeys(const Job& job)
      : job_(job), shared_(shared_storage<Shared>()), warp_(uniform(threadIdx.x / kWarpSize)) {}

  JF_DEVICE void run() {
    batch_ = blockIdx.x;
    const int first_key = job_.key_tiles.take_remainder(batch_) * kKeys;
    const int first_query = job_.runs.take_remainder(batch_) * kRun;
    key_head_ = job_.key_heads.take_remainder(batch_);
    own_keys_ = first_key + warp_ * kParts * kWarpRows;
    const int query = lesser(first_query + lane_index(), job_.queries - 1);
    const int sequence = of_query(job_, job_.params.sequences, batch_, query);
    const int reach = query == first_query + lane_index() ? reach_of(job_, batch_, query) : 0;
#pragma unroll 1
    for (uint32_t pending = __ballot_sync(~0u, reach > first_key); pending != 0;) {
      const int first = __ffs(pending) - 1, index = __shfl_sync(~0u, sequence, first);
      const uint32_t together = pending & __ballot_sync(~0u, sequence == index);
      pending &= ~together;
      hold_keys(index, __reduce_max_sync(~0u, sequence == index ? reach : 0));
      take_queries(first_query + first, kWarpSize - __clz(together) - first);
    }
  }

 private:
  JF_DEVICE const AttentionInputs& inputs() const { return job_.params.inputs; }

  // The key whose sum this lane ends up with, in a pair of parts.
  JF_DEVICE int summed_key(int pair) const {
    return own_keys_ + pair * kWarpSize + lane_index() % 4 * 8 + lane_index() / 4;
  }

  JF_DEVICE void hold_keys(int index, int reach) {
    Sequence sequence = {batch_, clamped(index, 0, greater(inputs().sequences - 2, 0))};
    if (inputs().keys.starts.data != nullptr) {
      const int* starts = entries_of<int>(inputs().keys.starts, batch_, inputs().sequences + 1);
      sequence.keys.start = clamped(__ldg(starts + sequence.index), 0, inputs().shape.keys);
    }
    const Span seen = {0, lesser(reach, inputs().shape.keys - sequence.keys.start)};
    const KeySource source = KeySource::of<Cache::kAny>(inputs(), sequence, key_head_, seen);
    const int first_row = warp_ * kParts * kWarpRows;
    __syncthreads();
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      const Place place(inputs(), source, own_keys_ + pair * kWarpSize + lane_index());
      gather<kWarpSize>(shared_.keys, first_row + pair * kWarpSize)
          .start(place.template rows<false>(inputs(), source), Place::is_float8(inputs()));
      const int key = summed_key(pair);
      is_missing_[pair] = __shfl_sync(~0u, place.is_missing(inputs()), key % kWarpSize);
      const BatchOperand& segments = job_.params.key_segments;
      segments_[pair] = segments.data != nullptr && key < seen.end
                            ? __ldg(entries_of<int>(segments, batch_, inputs().shape.keys) + key)
                            : 0;
    }
    sm80::commit_copies();
    sm80::wait_copies<0>();
#pragma unroll 1
    for (int pair = 0; pair < kPairs; ++pair)
      gather<kWarpSize>(shared_.keys, first_row + pair * kWarpSize)
          .settle(Place::is_float8(inputs()));
    __syncwarp();
    const auto rows = shared_.keys.left_rows(first_row);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
#pragma unroll
      for (int step = 0; step < keys_->kSteps; ++step) keys_[part].steps[step] = rows(part, step);
    }
    __syncthreads();
  }

  JF_DEVICE auto own_rows(Stage& stage) const {
    return gather<kColumns / kWarps>(stage.queries, warp_ * (kColumns / kWarps));
  }

  JF_DEVICE void start_loading(Stage& stage, int first_query, int first_column, int columns) const {
    constexpr int kOwn = kColumns / kWarps;
    const AttentionShape& shape = inputs().shape;
    const int own = warp_ * kOwn + lane_index() % kOwn;
    int query = first_column + own;
    const int member = job_.columns.take_remainder(query), head = key_head_ * job_.group + member;
    const bool exists = first_column + own < columns && member < job_.group;
    query += job_.first_query + first_query;
    own_rows(stage).start(query_source<T>(inputs(), {batch_}, head, query, exists));
    const BatchOperand& weights = job_.params.weights;
    if (lane_index() < kOwn) {
      if (exists && weights.data != nullptr) {
        sm80::start_copy(&stage.weights[own],
                         entries_of<float>(weights, batch_, shape.queries * shape.heads) +
                             (query * shape.heads + head));
      } else {
        stage.weights[own] = exists;
      }
    }
    __syncwarp();
  }

  JF_DEVICE void take_queries(int first_query, int count) {
    const int each = job_.columns.value<int>(), columns = count * each;
    // Without weights there is no relu either.
    const float floor = job_.params.weights.data != nullptr ? 0 : -kInfinity<float>;
    float sums[kPairs][4] = {};
    int query = first_query, left = each;
    // The first turns only load.
#pragma unroll 1
    for (int first = (1 - kStages) * kColumns, at = 1; first < columns;
         first += kColumns, at = (at + 1) % kStages) {
      Stage& stage = shared_.stages[at];
      if (first >= 0) {
        sm80::wait_copies<kStages - 2>();
        own_rows(stage).settle();
        __syncthreads();
      }
      if (const int ahead = first + (kStages - 1) * kColumns; ahead < columns)
        start_loading(shared_.stages[(at + kStages - 1) % kStages], first_query, ahead, columns);
      sm80::commit_copies();
      if (first < 0) continue;
#pragma unroll 1
      for (int column = 0; column < lesser(kColumns, columns - first); column += kWarpRows) {
        Sums<kWarpRows> products[kParts] = {};
        sm80::add_product<T, kSize, kParts>(
            products, [&](int part, int step) { return keys_[part].steps[step]; },
            stage.queries.right_rows(column));
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const float2 weights = reinterpret_cast<const float2&>(
              stage.weights[column + half * kHeadGranule + products->column(0)]);
#pragma unroll
          for (int i = 0; i < 4 * kParts; ++i) {
            float product = products[i / 4].values[4 * half + i % 4];
            product = larger_or_nan(product, floor);
            float& sum = sums[i / 8][i / 2 % 4];
            sum = fmaf(i % 2 ? weights.y : weights.x, product, sum);
          }
          if ((left -= kHeadGranule) > 0) continue;
          if (query < first_query + count) write(query, sums);
          ++query, left = each;
        }
      }
    }
  }

  JF_DEVICE void write(int query, float (&sums)[kPairs][4]) const {
    uint32_t* const ranks = ranks_of(job_, batch_, query, key_head_);
    const BatchOperand& segments = job_.params.query_segments;
    const int segment = segments.data != nullptr ? of_query(job_, segments, batch_, query) : 0;
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      const float score = reduce_scatter<1>(sums[pair]);
      const uint32_t rank = rank_of(is_missing_[pair] ? kNan : score);
      if (const int key = summed_key(pair); key < inputs().shape.keys)
        ranks[key] = segment == segments_[pair] ? rank : kHidden;
#pragma unroll
      for (float& sum : sums[pair]) sum = 0;
    }
  }

  const Job& job_;
  Shared& shared_;
  const int warp_;
  int batch_;
  int key_head_;
  int own_keys_;  // the first of this warp's
  sm80::HeldRows<T, kSize> keys_[kParts];
  bool is_missing_[kPairs];  // of each summed key, like the next
  int segments_[kPairs];
};

template <typename T, int kSize>
cudaError_t launch_kernel(const Slab& slab, cudaStream_t stream) {
  using Kernel = RankKeys<T, kSize>;
  constexpr int kBytes = sizeof(typename Kernel::Shared);
  const AttentionShape& shape = slab.params.inputs.shape;
  const int group = shape.heads / shape.key_heads;
  const RankJob job = {slab,
                       Divisor(ceil_div(shape.keys, Kernel::kKeys)),
                       Divisor(ceil_div(slab.queries, kRun)),
                       Divisor(shape.key_heads),
                       Divisor(round_up(group, kHeadGranule)),
                       group};
  const int64_t blocks = job.key_tiles.value() * job.runs.value() * shape.key_heads * shape.batch;
  return jax_fused::launch(registered<Module::kTopKeys, run_block<Kernel>, kBytes>(),
                           {blocks, Kernel::kWarps * kWarpSize, 1, kBytes}, stream, job);
}

}  // namespace

cudaError_t launch_rank_keys(const Slab& slab, cudaStream_t stream) {
  return with_type_and_sizes<MoreSizes::kNone, f16, bf16, float>(
      slab.params.inputs, [&](auto type, auto sizes) {
        if constexpr (sizes.kHeadSize * sizeof(type) <= Params::kMaxRowBytes) {
          return launch_kernel<decltype(type), sizes.kHeadSize>(slab, stream);
        } else {
          return cudaErrorInvalidValue;
        }
      });
}

}  // namespace jax_fused::top_keys
