// Attention for a few queries, where reading the keys and values takes all the time.
//
// A tile's 16 rows are the queries of all heads in a group, so that they share one read. The warps
// of `splits` blocks take its key tiles in turn, which shares out whatever part of a cache is live.
// Each warp runs the forward pass's online softmax over its own keys, and the parts are then merged
// by their log-sum-exps, first within the block and then by another kernel:
//
//   lse = log sum exp(lse_part);  O = sum exp(lse_part - lse) * O_part
#pragma once

#include "kernels/attention/decode/traits.h"
#include "kernels/attention/rows/missing_pages.cuh"
#include "kernels/attention/keys/contiguous.cuh"
#include "kernels/attention/rows/query_tile.cuh"
#include "kernels/attention/rows/row_of.cuh"
#include "kernels/reduce/merged.cuh"

namespace jax_fused::decoding {

using portable::KeyPlace;
using portable::query_rows;

struct DecodeWork {
  AttentionParams params;
  Divisor key_heads;
  Divisor group;
  Divisor row_tiles;
  Divisor splits;
  float* outputs;  // [batch, splits, queries, heads, value_size]; null with one split
  SplitLse* residuals;
};

template <typename T, typename Traits, typename Policy>
class Decode {
 public:
  static constexpr int kHeadSize = Traits::kHeadSize;
  static constexpr int kValueSize = Traits::kValueSize;
  static constexpr int kKeys = Traits::kKeys;
  static constexpr bool kHoldsQueries = Traits::kHoldsQueries;
  static constexpr int kStages = Traits::kStages;
  static constexpr int kWarps = Traits::kWarps;

  using Job = WithOperands<DecodeWork, typename Policy::Operands>;

  struct Stage {
    sm80::SharedTile<T, kKeys, kHeadSize> key;
    sm80::SharedTile<T, kKeys, kValueSize> value;
  };

  struct Part {
    float output[kWarpRows][kValueSize + 8];  // padded against bank conflicts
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

  // Key heads vary fastest, as they are neighbours in memory.
  JF_DEVICE explicit Decode(const Job& work)
      : work_(work), shared_(shared_storage<Shared>()), warp_(uniform(threadIdx.x / kWarpSize)) {
    int batch = blockIdx.x, tile = 0;
    key_head_ = work.key_heads.take_remainder(batch);
    first_row_ = work.row_tiles.take_remainder(batch) * kWarpRows;
    split_ = work.splits.take_remainder(batch);
    sequence_ =
        locate<false, Policy::kReadsPositions>(inputs(), inputs().queries, kMapTile, batch, tile);
  }

  JF_DEVICE void run() {
    softmax_.clear();
    take_steps();
    share_part();
    __syncthreads();
    merge_parts();
  }

 private:
  JF_DEVICE const AttentionInputs& inputs() const { return work_.params.inputs; }
  JF_DEVICE Policy policy() const { return Policy(work_); }
  JF_DEVICE typename Policy::Head constants_of(int head, float scale) const {
    return policy().template describe<Pass::kForward>(sequence_, head, scale);
  }
  JF_DEVICE int group() const { return work_.group.template value<int>(); }
  JF_DEVICE int rows() const {
    return lesser(inputs().shape.queries * group() - first_row_, kWarpRows);
  }

  // Rows beyond the last repeat it.
  JF_DEVICE Row row_at(int row) const {
    int query = first_row_ + lesser(row, rows() - 1);
    const int head = key_head_ * group() + work_.group.take_remainder(query);
    return {query, head};
  }

  JF_DEVICE int class_at(int key) const {
    if (inputs().mask_classes.head_stride == 0) return policy().mask.classify(sequence_, 0, 0, key);
    int tile_class = 0;
#pragma unroll 1
    for (int row = 0; row < lesser(rows(), group()); ++row) {
      tile_class |= policy().mask.classify(sequence_, row_at(row).head, 0, key);
    }
    return tile_class == 0 ? 0 : tile_class | kMixedMask;
  }

  JF_DEVICE void take_steps() {
    const int first_query = row_at(0).query, queries = row_at(kWarpRows).query + 1 - first_query;
    const Span tiles = sequence_.band.seen_by_any(first_query, queries).tiles(kKeys);
    const int stride = work_.splits.template value<int>() * kWarps;
    const int first = tiles.begin + split_ * kWarps + warp_;
    const auto key_of = [&](int step) { return (first + step * stride) * kKeys; };
    StepWalker walker({0, ceil_div(greater(tiles.end - first, 0), stride)});

    // A step is its first key plus its TileClass, or 0 after the last one.
    int ahead, loading[kStages] = {};
    KeyPlace place;
    bool misses_pages = false;
    const auto look_ahead = [&] {
      const auto [index, tile_class] =
          walker.take(policy().mask.skips_tiles(), [&](int i) { return class_at(key_of(i)); });
      ahead = tile_class == 0 ? 0 : key_of(index) + tile_class;
      if (tile_class != 0) place = {inputs(), sequence_, key_of(index) + lane_index() % kKeys};
    };
    const auto load = [&](Stage& stage) {
      if (ahead != 0) {
        misses_pages |= place.is_missing(inputs().pages);
        stage.key.template load<kKeys>(
            0, place.template keys<T>(inputs(), sequence_.batch, key_head_));
        stage.value.template load<kKeys>(
            0, place.template values<T>(inputs(), sequence_.batch, key_head_));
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
    // The factor and the sign are the same for all heads.
    const typename Policy::Head constants = constants_of(own.head, scale);
    const Span inner = policy().inner_keys(constants, sequence_, first_query, queries);
    factor_ = policy().logits.factor(constants.logits);
    // The first turns only load. A separate prologue would be a second copy of the loading code,
    // and a short kernel would wait for it to be fetched.
#pragma unroll 1
    for (int stage = 0; (ahead | loading[0] | loading[1] | loading[kStages - 1]) != 0;
         stage = stage + 1 == kStages ? 0 : stage + 1) {
      if (loading[0] != 0) {
        sm80::wait_copies<kStages - 1>();
        stages[stage].key.template settle<kKeys>(0);
        stages[stage].value.template settle<kKeys>(0);
        __syncwarp();
        const int key = loading[0] & ~kClassBits;
        take_step(stages[stage], key, scale, loading[0] & kMixedArrays || !inner.holds(key, kKeys));
        __syncwarp();
      }
      load(stages[stage]);
    }
    if (__any_sync(~0u, misses_pages)) {
      spoil_rows_with_missing_keys(
          policy(), KeyPlace::table_of(inputs().pages, sequence_), sequence_, scale,
          sequence_.band.seen_by_any(first_query, queries),
          [&](int r) { return row_at(output_.row(r)); }, softmax_);
    }
  }

  JF_DEVICE void take_step(const Stage& stage, int key, float scale, bool is_edge) {
    Sums<kKeys> scores = {};
    if constexpr (kHoldsQueries) {
      sm80::add_product<T, kHeadSize>(&scores, query_.left(), stage.key.right_rows(0));
    } else {
      sm80::add_product<T, kHeadSize>(&scores, shared_.query.left_rows(0), stage.key.right_rows(0));
    }
    if (is_edge || !policy().logits.is_plain()) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        RowOf<Sums<kKeys>> logits = {scores, r};
        const Row row = row_at(scores.row(r));
        const int tile_class =
            is_edge ? policy().mask.classify(sequence_, row.head, row.query, key) : kVisible;
        const TileOrigin<false> at = {sequence_, row.head, row.query, key};
        const typename Policy::Head constants = constants_of(row.head, scale);
        policy().logits.apply(logits, constants.logits, at, [] {});
        policy().finish_logits(logits, constants, at, tile_class, is_edge);
        if (tile_class == 0)
          logits.for_each([](float& logit, int, int) { logit = -kInfinity<float>; });
      }
    }
    const auto correction = policy().template absorb<false>(softmax_, scores, factor_);
    if (correction.is_needed) correction.apply(output_);
    const auto weights = sm80::rounded<T>(&scores);
    softmax_.add_rounded(sm80::row_sums<T, kKeys>(weights));
    sm80::add_product<T, kKeys>(&output_, weights, stage.value.right_columns(0));
  }

  JF_DEVICE void share_part() {
    Part& part = shared_.warps[warp_].part;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int index = output_.row(r);
      const Row row = row_at(index);
      const bool has_sink = split_ == 0 && warp_ == 0 && row.query < sequence_.band.rows;
      SplitLse lse;
      const float sink =
          has_sink ? sink_of(inputs(), sequence_.batch, row.head) : -kInfinity<float>;
      softmax_.finish(r, sink, lse);
      const float factor = softmax_.exact_factor(r, sink);
      if (lane_index() % 4 == 0) part.lse[index] = lse;
      float2* pairs = reinterpret_cast<float2*>(part.output[index] + output_.column(0));
#pragma unroll
      for (int c = 0; c < output_.kPerRow; c += 2) {
        pairs[2 * c] = {output_.at(r, c) * factor, output_.at(r, c + 1) * factor};
      }
    }
  }

  JF_DEVICE void merge_parts() const {
    constexpr int kWidth = 4, kPieces = kValueSize / kWidth;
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
        merged.add(part.lse[own].row_max, fast_exp2(part.lse[own].log_sum), {x.x, x.y, x.z, x.w});
      }
      float output[kWidth];
      merged.finish(output);
      const Row row = row_at(own);
      const int64_t plane = int64_t{sequence_.batch} * work_.splits.template value<int>() + split_;
      const int64_t index = (plane * shape.queries + row.query) * shape.heads + row.head;
      const int64_t entry = index * shape.value_size + column;
      if (work_.outputs != nullptr) {
        Pack<float, kWidth>::of(output).store(work_.outputs + entry);
        if (column == 0) work_.residuals[index] = merged.split_lse();
      } else {
        store_with_remainder<T>(output, params.output, params.output_remainder, entry);
        if (column == 0 && params.lse != nullptr) params.lse[index] = merged.lse();
        if (column == 0 && params.split_lse != nullptr)
          params.split_lse[index] = merged.split_lse();
      }
    }
  }

  const Job& work_;
  Shared& shared_;
  const int warp_;
  int key_head_;
  int first_row_;
  int split_;
  Sequence sequence_;
  sm80::HeldRows<T, kHeadSize> query_;
  OnlineSoftmax<T> softmax_;
  float factor_;
  Sums<kValueSize> output_ = {};
};

}  // namespace jax_fused::decoding
