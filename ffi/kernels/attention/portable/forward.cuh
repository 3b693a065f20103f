// The portable forward pass, after FlashAttention-2 (Dao, 2023). A block takes one tile of queries
// past the key tiles that it sees, last first:
//
//   S = Q K^T;  P = online softmax of the policy's logits of S;  O = O * correction + P V
//
// Every warp both loads and computes. A step's values load while its scores are made, and the next
// step's keys while its output is.
#pragma once

#include "kernels/attention/rows/missing_pages.cuh"
#include "kernels/attention/portable/other_columns.cuh"
#include "kernels/attention/keys/contiguous.cuh"
#include "kernels/attention/portable/traits.h"
#include "kernels/attention/rows/query_tile.cuh"

namespace jax_fused::portable {

template <typename T, typename Traits, typename Policy>
class Forward {
 public:
  static constexpr int kHeadSize = Traits::kOwnHeadSize;
  static constexpr int kValueSize = Traits::kOwnValueSize;
  static constexpr int kWarps = Traits::kWarps;
  static constexpr int kParts = Traits::kParts;
  static constexpr int kWarpQueries = Traits::kWarpQueries;
  static constexpr int kKeys = Traits::kKeys;
  static constexpr int kWarpKeys = kKeys / kWarps;  // those that each warp loads

  using Job = WithOperands<ForwardWork, typename Policy::Operands>;
  using Tiles = QueryTiles<T, Traits, Policy, Job>;
  using QueryTile = typename Tiles::QueryTile;
  using Scores = Sums<kKeys>;
  using Kept = KeptEntries<kKeys, false>;

  struct Shared {
    sm80::SharedTile<T, Traits::kQueries, kHeadSize> query;
    sm80::SharedTile<T, kKeys, kHeadSize> key;
    sm80::SharedTile<T, kKeys, kValueSize> value;
    QueryTile tile;          // Here it takes no registers.
    uint32_t first_rows[2];  // the numbers of the first key and the first value, if not paged
    bool misses_pages;
  };
  static_assert(sizeof(Shared) <= sm80::kMaxSharedBytes);

  JF_DEVICE explicit Forward(const Job& work)
      : work_(work), shared_(shared_storage<Shared>()), warp_(uniform(threadIdx.x / kWarpSize)) {}

  JF_DEVICE void run() {
    if (warp_ == 0) {
      const QueryTile described = Tiles::describe(work_, work_.scheduler.at(blockIdx.x));
      const auto first_of = [&](const BatchOperand& array) {
        const AttentionShape& shape = inputs().shape;
        const uint32_t row =
            array.batch(described.sequence.batch) * shape.keys + described.sequence.keys.start;
        return row * shape.key_heads + described.key_head;
      };
      if (threadIdx.x == 0) {
        shared_.tile = described;
        shared_.misses_pages = false;
        shared_.first_rows[0] = first_of(inputs().key);
        shared_.first_rows[1] = first_of(inputs().value);
      }
    }
    __syncthreads();
#pragma unroll
    for (int part = 0; part < kParts; ++part) softmax_[part].clear();
    if (uniform(tile().steps.count) > 0) take_steps();
    write();
  }

 private:
  // The deepest runs of a product with which ptxas doesn't spill.
#if __CUDA_ARCH__ == 900
  static constexpr int kScoreRun = kHeadSize == 128 ? 64 : kHeadSize;
  static constexpr int kOutputRun = kKeys;
#else
  static constexpr int kScoreRun = kHeadSize == 128 ? 32 : kHeadSize;
  static constexpr int kOutputRun = kHeadSize == 128 ? 16 : kKeys;
#endif

  JF_DEVICE const AttentionInputs& inputs() const { return work_.params.inputs; }
  JF_DEVICE Policy policy() const { return Policy(work_); }
  JF_DEVICE const QueryTile& tile() const { return shared_.tile; }
  JF_DEVICE int own_row() const { return warp_ * kWarpQueries; }

  // The first key plus the TileClass, or 0 after the last step.
  JF_DEVICE int next_step(StepWalker& walker) const {
    const StepWalker::VisibleTile step =
        walker.take(policy().mask.skips_tiles(), Tiles::class_at(work_, tile()));
    return uniform(step.tile_class == 0 ? 0 : Tiles::key_at(tile(), step.index) + step.tile_class);
  }

  template <bool kValues, typename Tile>
  JF_DEVICE void load(Tile& to, int step) {
    const AttentionShape& shape = inputs().shape;
    const BatchOperand& array = kValues ? inputs().value : inputs().key;
    const int size = kValues ? shape.value_size : shape.head_size;
    const int row = warp_ * kWarpKeys, key = (step & ~kClassBits) + row;
    const Sequence& sequence = tile().sequence;
    if (!Traits::kIsWide && inputs().pages.tables.data != nullptr) {
      const KeyPlace place(inputs(), sequence, key + lane_index() % kWarpKeys);
      if (!kValues && place.is_missing(inputs().pages)) shared_.misses_pages = true;
      to.template load<kWarpKeys>(
          row, place.in<T>(inputs(), array, size, sequence.batch, tile().key_head));
    } else {
      const uint32_t heads = shape.key_heads;
      to.template load<kWarpKeys>(row,
                                  sm80::StridedRows<T>{static_cast<const T*>(array.data), size,
                                                       shared_.first_rows[kValues] + key * heads,
                                                       heads, sequence.band.columns - key},
                                  Traits::kIsWide && kValues ? work_.first_column : 0);
    }
    sm80::commit_copies();
  }

  template <typename Tile>
  JF_DEVICE void wait_for(Tile& keys_or_values) {
    sm80::wait_copies<0>();
    keys_or_values.template settle<kWarpKeys>(warp_ * kWarpKeys);
    __syncthreads();
  }

  JF_DEVICE void take_steps() {
    const AttentionShape& shape = inputs().shape;
    const auto queries = [&] {
      return query_rows<T>(shape, inputs().query, shape.head_size, tile().sequence, tile().head,
                           tile().row + own_row());
    };
    shared_.query.template load<kWarpQueries>(own_row(), queries());
    StepWalker walker(tile().steps.span);
    int step = next_step(walker);
    load<false>(shared_.key, step);
    sm80::wait_copies<0>();
    shared_.query.template settle<kWarpQueries>(own_row());
    do {
      wait_for(shared_.key);
      load<true>(shared_.value, step);
      const int next = next_step(walker), key = step & ~kClassBits;
      // A warp with nothing to see only loads: a short sequence may share a batch with long ones.
      const Span seen = tile().sequence.band.seen_by_any(tile().row + own_row(), kWarpQueries);
      const bool is_seen = uniform(seen.begin < key + kKeys && key < seen.end);
      // Dropout is drawn before the scores, while there are registers for it.
      Kept kept[kParts] = {};
      if (policy().logits.has_dropout()) {
#pragma unroll
        for (int part = 0; part < kParts; ++part) {
          kept[part] =
              draw_kept<Scores>(inputs().dropout, tile().constants.draws, origin(part, key));
        }
      }
      Scores scores[kParts] = {};
      if (is_seen) {
        sm80::add_product<T, kHeadSize, kParts, kScoreRun>(
            scores, shared_.query.left_rows(own_row()), shared_.key.right_rows(0));
        if constexpr (Traits::kIsWide) {
          add_other_columns(scores[0], queries(),
                            key_rows<T>(shape, inputs().key, shape.head_size, tile().sequence,
                                        tile().key_head, key),
                            0);
        }
      }
      wait_for(shared_.value);
      if (next != 0) load<false>(shared_.key, next);
      if (is_seen) {
        take_softmax(scores, step, kept);
        sm80::add_product<T, kKeys, kParts, kOutputRun>(output_, sm80::rounded<T>(scores),
                                                        shared_.value.right_columns(0));
      }
      step = next;
    } while (step != 0);
  }

  JF_DEVICE TileOrigin<false> origin(int part, int key) const {
    return {tile().sequence, tile().head, tile().row + own_row() + part * kWarpRows, key};
  }

  JF_DEVICE void take_softmax(Scores (&scores)[kParts], int step, const Kept (&kept)[kParts]) {
    const int key = step & ~kClassBits;
    if (!policy().logits.is_plain()) {
#pragma unroll
      for (int part = 0; part < kParts; ++part)
        policy().logits.apply(scores[part], tile().constants.logits, origin(part, key), [] {});
    }
    const Span inner = policy().inner_keys(tile().constants, tile().sequence,
                                           tile().row + own_row(), kWarpQueries);
    const bool is_edge = step & kMixedArrays || !inner.holds(key, kKeys);
    if (is_edge || (Policy::Mask::kHasRule && step & kMixedRule)) {
#pragma unroll
      for (int part = 0; part < kParts; ++part)
        policy().finish_logits(scores[part], tile().constants, origin(part, key), step, is_edge);
    }
    const float factor = policy().logits.factor(tile().constants.logits);
    Correction corrections[kParts];
    bool is_needed = false;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      corrections[part] = policy().template absorb<false>(softmax_[part], scores[part], factor);
      is_needed |= corrections[part].is_needed;
    }
    if (is_needed) {
#pragma unroll
      for (int part = 0; part < kParts; ++part) corrections[part].apply(output_[part]);
    }
    if (policy().logits.has_dropout()) {
#pragma unroll
      for (int part = 0; part < kParts; ++part)
        drop_weights(work_.params, softmax_[part], scores[part], kept[part]);
    }
    if (sums_rounded_weights<T>(work_.params)) {
#pragma unroll
      for (int part = 0; part < kParts; ++part)
        softmax_[part].add_rounded(sm80::row_sums<T, kKeys>(sm80::rounded<T>(scores + part)));
    }
  }

  JF_DEVICE void write() {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      if (!Traits::kIsWide && shared_.misses_pages) spoil_rows(part);
      Tiles::write(work_, tile(), own_row() + part * kWarpRows, softmax_[part], output_[part]);
    }
  }

  JF_DEVICE void spoil_rows(int part) {
    const Sequence& sequence = tile().sequence;
    const int first = origin(part, 0).row;
    // This kernel reads pages only for calls with no rule.
    spoil_rows_with_missing_keys(
        BuiltinPolicy<Features::kNone>(work_), KeyPlace::table_of(inputs().pages, sequence),
        sequence, 1, sequence.band.seen_by_any(first, kWarpRows),
        [&](int r) { return Row{first + Scores::row(r), tile().head}; }, softmax_[part]);
  }

  const Job& work_;
  Shared& shared_;
  const int warp_;
  OnlineSoftmax<T> softmax_[kParts];
  Sums<kValueSize> output_[kParts] = {};
};

}  // namespace jax_fused::portable
