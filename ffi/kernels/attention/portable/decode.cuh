// Attention for a few queries, where reading the keys and values takes all the time.
//
// A tile's 16 rows are the queries of all heads in a group, so that they share one read. The warps
// of `splits` blocks take the key tiles that it sees in turn, which shares out whatever part of a
// cache is live. Each warp loads for itself, and meets the others only at the end.
#pragma once

#include "kernels/attention/online_softmax.cuh"
#include "kernels/attention/portable/rows.cuh"
#include "kernels/attention/visibility.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/reduce/merge.h"
#include "kernels/reduce/merged.cuh"

namespace jax_fused::portable {

struct DecodeWork {
  AttentionParams params;
  Divisor key_heads;
  Divisor group;
  Divisor row_tiles;
  Divisor splits;
  float* outputs;  // [batch, splits, queries, heads, value_size]; null with one split
  SplitLse* residuals;
};

// One of a thread's two rows, as a fragment of its own: each has a head and a query to itself.
template <int kColumns>
struct RowOf {
  static constexpr int kRows = 1;
  static constexpr int kPerRow = kColumns / 4;

  Sums<kColumns>& sums;
  int index;

  static JF_DEVICE int row(int) { return 0; }
  static JF_DEVICE int column(int c) { return Sums<kColumns>::column(c); }
  JF_DEVICE float& at(int, int c) { return sums.at(index, c); }

  template <typename Visit>
  JF_DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int c = 0; c < kPerRow; ++c) visit(at(0, c), 0, c);
  }
};

template <typename T, int kHeadSize>
class Decode {
 public:
  static constexpr int kRowBytes = kHeadSize * sizeof(T);
  static constexpr int kKeys = greater(16, 4096 / kRowBytes);
  // The widest queries don't fit in registers beside their output. They take a stage's room.
  static constexpr bool kHoldsQueries = kHeadSize < 256;
  static constexpr int kStages = kHoldsQueries ? 3 : 2;
  static constexpr int kWarps = 16384 / (kKeys * kRowBytes);

  struct Stage {
    sm80::SharedTile<T, kKeys, kHeadSize> key;
    sm80::SharedTile<T, kKeys, kHeadSize> value;
  };

  struct Part {
    float output[kWarpRows][kHeadSize + 8];  // padded against bank conflicts
    SplitLse lse[kWarpRows];
  };

  struct Shared {
    union {
      Stage stages[kStages];
      Part part;
    } warps[kWarps];
    std::conditional_t<kHoldsQueries, char, sm80::SharedTile<T, kWarpRows, kHeadSize>> query;
  };
  static_assert(sizeof(Shared) <= sm80::kMaxSharedBytes);

  static cudaError_t launch(const AttentionParams& params, cudaStream_t stream);

  // Key heads vary fastest, as they are neighbours in memory.
  JF_DEVICE explicit Decode(const DecodeWork& work)
      : work_(work), shared_(shared_storage<Shared>()), warp_(uniform(threadIdx.x / kWarpSize)) {
    int batch = blockIdx.x, tile = 0;
    key_head_ = work.key_heads.take_remainder(batch);
    first_row_ = work.row_tiles.take_remainder(batch) * kWarpRows;
    split_ = work.splits.take_remainder(batch);
    sequence_ = locate(inputs(), inputs().queries, kMapTile, batch, tile);
  }

  JF_DEVICE void run() {
    softmax_.clear();
    take_steps();
    share_part();
    __syncthreads();
    merge_parts();
  }

 private:
  struct Row {
    int query;
    int head;
  };

  JF_DEVICE const AttentionInputs& inputs() const { return work_.params.inputs; }
  JF_DEVICE int group() const { return work_.group.value<int>(); }
  JF_DEVICE int rows() const {
    return lesser(inputs().shape.queries * group() - first_row_, kWarpRows);
  }

  // Rows beyond the last repeat it.
  JF_DEVICE Row row_at(int row) const {
    int query = first_row_ + lesser(row, rows() - 1);
    const int head = key_head_ * group() + work_.group.take_remainder(query);
    return {query, head};
  }

  JF_DEVICE int sight_at(int key) const {
    if (inputs().mask_classes.head_stride == 0)
      return sight_of(inputs(), sequence_.batch, 0, 0, key);
    int sight = 0;
#pragma unroll 1
    for (int row = 0; row < lesser(rows(), group()); ++row) {
      sight |= sight_of(inputs(), sequence_.batch, row_at(row).head, 0, key);
    }
    return sight == 0 ? 0 : sight | kMixedMask;
  }

  JF_DEVICE void take_steps() {
    const int first_query = row_at(0).query, queries = row_at(kWarpRows).query + 1 - first_query;
    const Span tiles = sequence_.band.seen_by_any(first_query, queries).tiles(kKeys);
    const Span plain = sequence_.band.seen_by_all(first_query, queries);
    const int stride = work_.splits.value<int>() * kWarps;
    const int first = tiles.begin + split_ * kWarps + warp_;
    const auto key_of = [&](int step) { return (first + step * stride) * kKeys; };
    StepWalker walker({0, ceil_div(greater(tiles.end - first, 0), stride)});

    // A step is its first key plus the Sight, or 0 after the last one.
    int ahead, loading[kStages] = {};
    KeyPlace place;
    const auto look_ahead = [&] {
      const auto [index, sight] = walker.take(inputs(), [&](int i) { return sight_at(key_of(i)); });
      ahead = sight == 0 ? 0 : key_of(index) + sight;
      if (sight != 0) place = {inputs(), sequence_, key_of(index) + lane_index() % kKeys};
    };
    const auto load = [&](Stage& stage) {
      if (ahead != 0) {
        stage.key.template load<kKeys>(0, place.keys<T>(inputs(), sequence_.batch, key_head_));
        stage.value.template load<kKeys>(0, place.values<T>(inputs(), sequence_.batch, key_head_));
      }
      sm80::commit_copies();
#pragma unroll
      for (int i = 0; i < kStages; ++i) loading[i] = i + 1 < kStages ? loading[i + 1] : ahead;
      look_ahead();
    };

    Stage* const stages = shared_.warps[warp_].stages;
    constexpr int kOwnRows = kWarpRows / kWarps;
    const int first_own = kHoldsQueries ? 0 : warp_ * kOwnRows;
    const Row own = row_at(first_own + lane_index());
    const auto onward = query_rows<T>(inputs().shape, inputs().query, inputs().shape.head_size,
                                      sequence_, own.head, own.query);
    const sm80::GlobalRows<T> rows = {onward.array, onward.size,
                                      onward.count > 0 ? static_cast<int>(onward.first) : -1};
    if constexpr (kHoldsQueries) {
      query_.load(rows);
    } else {
      shared_.query.template load<kOwnRows>(first_own, rows);
      sm80::commit_copies();
      sm80::wait_copies<0>();
      shared_.query.template settle<kOwnRows>(first_own);
      __syncthreads();
    }
    const float scale = entry_of<float>(inputs().scale, sequence_.batch);
    look_ahead();
    // The first turns only load. One copy of the code is fetched sooner, which a short kernel
    // shows.
#pragma unroll 1
    for (int stage = 0; (ahead | loading[0] | loading[1] | loading[kStages - 1]) != 0;
         stage = stage + 1 == kStages ? 0 : stage + 1) {
      if (loading[0] != 0) {
        sm80::wait_copies<kStages - 1>();
        stages[stage].key.template settle<kKeys>(0);
        stages[stage].value.template settle<kKeys>(0);
        __syncwarp();
        const int key = loading[0] & ~kSightBits;
        take_step(stages[stage], key, scale, loading[0] & kMixed || !plain.holds(key, kKeys));
        __syncwarp();
      }
      load(stages[stage]);
    }
  }

  JF_DEVICE void take_step(const Stage& stage, int key, float scale, bool is_edge) {
    Sums<kKeys> scores = {};
    if constexpr (kHoldsQueries) {
      sm80::add_product<T, kHeadSize>(&scores, query_.left(), stage.key.right_rows(0));
    } else {
      sm80::add_product<T, kHeadSize>(&scores, shared_.query.left_rows(0), stage.key.right_rows(0));
    }
    const float cap = inputs().soft_cap;
    float unit = (cap != 0 ? cap : scale) * kLog2E;
    if (is_edge || inputs().extras() != Extras::kNone || !(unit >= 0)) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        RowOf<kKeys> logits = {scores, r};
        const Row row = row_at(scores.row(r));
        const Corner<false> at = {sequence_, row.head, row.query, key};
        make_logits(logits, inputs(), scale * reciprocal(cap), unit,
                    slope_of(inputs(), sequence_.batch, row.head), at);
        if (!is_edge) continue;
        const int sight = sight_of(inputs(), sequence_.batch, row.head, row.query, key);
        const EntrySet visible =
            sight == 0 ? EntrySet{} : visible_entries<RowOf<kKeys>>(inputs(), at, sight);
        visible.fill_others(logits, -kInfinity<float>);
      }
      unit = 1;
    }
    const auto correction = softmax_.absorb<false, true>(scores, positive(unit));
    if (correction.is_needed) correction.apply(output_);
    sm80::add_product<T, kKeys>(&output_, sm80::rounded<T>(&scores), stage.value.right_columns(0));
  }

  JF_DEVICE void share_part() {
    Part& part = shared_.warps[warp_].part;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int index = output_.row(r);
      const Row row = row_at(index);
      const bool has_sink = split_ == 0 && warp_ == 0 && row.query < sequence_.band.rows;
      SplitLse lse;
      const float factor = softmax_.finish(
          r, has_sink ? sink_of(inputs(), sequence_.batch, row.head) : -kInfinity<float>, lse);
      if (lane_index() % 4 == 0) part.lse[index] = lse;
      float2* pairs = reinterpret_cast<float2*>(part.output[index] + output_.column(0));
#pragma unroll
      for (int c = 0; c < output_.kPerRow; c += 2) {
        pairs[2 * c] = {output_.at(r, c) * factor, output_.at(r, c + 1) * factor};
      }
    }
  }

  JF_DEVICE void merge_parts() const {
    constexpr int kWidth = 4, kPieces = kHeadSize / kWidth;
    const AttentionParams& params = work_.params;
    const AttentionShape& shape = inputs().shape;
#pragma unroll 1
    for (int piece = threadIdx.x; piece < rows() * kPieces; piece += kWarps * kWarpSize) {
      const int own = piece / kPieces, column = piece % kPieces * kWidth;
      if (column >= shape.value_size) continue;
      Merged<float, kWidth> merged(1);
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) {
        const Part& part = shared_.warps[warp].part;
        const float4 x = *reinterpret_cast<const float4*>(&part.output[own][column]);
        merged.add(part.lse[own].top, fast_exp2(part.lse[own].rest), {x.x, x.y, x.z, x.w});
      }
      float output[kWidth];
      merged.finish(output);
      const Row row = row_at(own);
      const int64_t plane = int64_t{sequence_.batch} * work_.splits.value<int>() + split_;
      const int64_t index = (plane * shape.queries + row.query) * shape.heads + row.head;
      const int64_t entry = index * shape.value_size + column;
      if (work_.outputs != nullptr) {
        Pack<float, kWidth>::of(output).store(work_.outputs + entry);
        if (column == 0) work_.residuals[index] = merged.split_lse();
      } else {
        Pack<T, kWidth>::of(output).store(static_cast<T*>(params.output) + entry);
        if (column == 0 && params.lse != nullptr) params.lse[index] = merged.lse();
        if (column == 0 && params.split_lse != nullptr)
          params.split_lse[index] = merged.split_lse();
      }
    }
  }

  const DecodeWork& work_;
  Shared& shared_;
  const int warp_;
  int key_head_;
  int first_row_;
  int split_;
  Sequence sequence_;
  sm80::HeldRows<T, kHeadSize> query_;
  OnlineSoftmax softmax_;
  Sums<kHeadSize> output_ = {};
};

template <typename Kernel>
__global__ void __launch_bounds__(Kernel::kWarps* kWarpSize, 1)
    decode(const __grid_constant__ DecodeWork work) {
  Kernel(work).run();
}

template <typename T, int kHeadSize>
cudaError_t Decode<T, kHeadSize>::launch(const AttentionParams& params, cudaStream_t stream) {
  const AttentionInputs& in = params.inputs;
  const AttentionShape& shape = in.shape;
  if (shape.queries > kMapTile || in.has_dropout() || in.sequences != 0)
    return cudaErrorInvalidValue;
  const int group = shape.heads / shape.key_heads;
  const int row_tiles = ceil_div(shape.queries * group, kWarpRows);
  DecodeWork work = {params, Divisor(shape.key_heads), Divisor(group), Divisor(row_tiles),
                     Divisor(params.splits)};
  const int64_t rows = int64_t{shape.queries} * shape.heads;
  const int64_t planes = int64_t{shape.batch} * params.splits;
  if (params.splits > 1) {
    const int64_t bytes = planes * rows * (shape.value_size * sizeof(float) + sizeof(SplitLse));
    if (bytes > params.workspace_bytes) return cudaErrorInvalidValue;
    work.outputs = static_cast<float*>(params.workspace);
    work.residuals = reinterpret_cast<SplitLse*>(work.outputs + planes * rows * shape.value_size);
  }
  const cudaError_t status = launch_with<Shared, Module::kDecode, decode<Decode>>(
      planes * shape.key_heads * row_tiles, kWarps * kWarpSize, stream, work);
  if (status != cudaSuccess || params.splits == 1) return status;
  const BroadcastIndex each = {Divisor(1), Divisor(shape.batch)};
  return launch_merge({shape.batch,
                       params.splits,
                       rows,
                       shape.value_size,
                       {work.outputs, each, DType::kF32},
                       {work.residuals, each, DType::kF32},
                       true,
                       params.output,
                       dtype_of<T>(),
                       params.lse,
                       params.split_lse},
                      stream);
}

}  // namespace jax_fused::portable
