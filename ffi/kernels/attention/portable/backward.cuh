// The portable backward pass. A block keeps a tile of keys and values, with their dK and dV in
// registers, and passes the query tiles that see it:
//
//   S^T = K Q^T;  dP^T = V dO^T;  P, dS = the policy's weights and gradients
//   dV += P^T dO;  dK += dS^T Q;  dQ += dS K
//
// Scores are formed transposed, so that P and dS feed dV and dK straight from registers. Only dS
// goes through shared memory, for dQ.
#pragma once

#include "kernels/attention/backward/key_tile.cuh"
#include "kernels/attention/keys/contiguous.cuh"
#include "kernels/attention/keys/key_place.cuh"
#include "kernels/attention/portable/traits.h"

namespace jax_fused::portable {

template <typename T, typename Traits, typename Policy>
class Backward {
 public:
  static constexpr int kHeadSize = Traits::kOwnHeadSize;
  static constexpr int kValueSize = Traits::kOwnValueSize;
  static constexpr int kWarps = Traits::kWarps;
  static constexpr int kKeys = Traits::kKeys;
  static constexpr int kQueries = Traits::kQueries;
  static constexpr int kExchanges = Traits::kExchanges;
  static constexpr int kDescriptions = Traits::kDescriptions;

  using Job = WithOperands<BackwardWork<Traits>, typename Policy::Operands>;
  using Keys = KeyTiles<T, Traits, Policy, Job>;
  using QueryStep = typename Keys::QueryStep;

  struct Stage {
    sm80::SharedTile<T, kQueries, kHeadSize> query;
    sm80::SharedTile<T, kQueries, kValueSize> d_output;
    RowStats<kQueries> stats;
  };

  struct Shared {
    sm80::SharedTile<T, kKeys, kHeadSize> key;
    Stage stages[2];
    sm80::SharedTile<T, kKeys, kQueries> exchanged[kExchanges];
    QueryStep steps[kDescriptions];
    bool is_plain[kDescriptions];  // The logits are the scaled scores, and none is hidden.
    KeyTile tile;
    // The numbers of the rows with which the sequence starts.
    uint32_t first_query;
    uint32_t first_d_output;
  };
  static_assert(sizeof(Shared) <= sm80::kMaxSharedBytes);

  JF_DEVICE explicit Backward(const Job& work)
      : work_(work), shared_(shared_storage<Shared>()), warp_(uniform(threadIdx.x / kWarpSize)) {}

  JF_DEVICE void run() {
    if (!Keys::has_turn(work_, blockIdx.x)) return;
    if (warp_ == 0) {
      // A block may wait only for blocks that have started, and those hold the earlier turns.
      int turn = blockIdx.x;
      if (params().reproducible && threadIdx.x == 0) turn = atomicAdd(work_.workspace.counter, 1);
      const KeyTile described = Keys::describe(work_, work_.scheduler.at(uniform(turn)));
      const auto first_of = [&](const HeadsOperand& array) {
        return query_rows<T>(array, 0, described.sequence, 0, 0).first;
      };
      if (threadIdx.x == 0) {
        shared_.tile = described;
        shared_.first_query = first_of(inputs().query);
        shared_.first_d_output = first_of(params().d_output);
      }
    }
    __syncthreads();
    if (uniform(tile().steps.count) > 0) take_steps();
    write(dv_, true, inputs().dropout.boost);
    write(dk_, false, tile().scale);
  }

 private:
  using Scores = Sums<kQueries>;
  // The rows that each warp loads.
  static constexpr int kWarpKeys = kKeys / kWarps;
  static constexpr int kWarpQueries = kQueries / kWarps;

  JF_DEVICE const AttentionBackwardParams& params() const { return work_.params; }
  JF_DEVICE const AttentionInputs& inputs() const { return work_.params.inputs; }
  JF_DEVICE const KeyTile& tile() const { return shared_.tile; }
  JF_DEVICE int own_row() const { return warp_ % Traits::kKeyWarps * kWarpRows; }
  JF_DEVICE Policy policy() const { return Policy(work_); }
  JF_DEVICE int column_part() const {
    return Traits::kColumnParts == 1 ? 0 : warp_ / Traits::kKeyWarps;
  }

  template <typename Gradient>
  JF_DEVICE int own_column(const Gradient&) const {
    return column_part() * 4 * Gradient::kPerRow;
  }

  JF_DEVICE int first_column() const { return Traits::kIsWide ? work_.first_column : 0; }

  JF_DEVICE void take_steps() {
    const Band& band = tile().sequence.band;
    const KeySource source = KeySource::of<Cache::kContiguous>(
        inputs(), tile().sequence, tile().key_head, {band.low, band.columns});
    const auto place_of = [&](int row) {
      return KeyPlace<T, Cache::kContiguous>(inputs(), source,
                                             tile().index * kKeys + row + lane_index());
    };
    const int skipped = first_column() * sizeof(T);
    const auto keys = gather<kWarpKeys>(shared_.key, warp_ * kWarpKeys);
    keys.start(
        place_of(warp_ * kWarpKeys).template rows<false>(inputs(), source).from_byte(skipped));
    StepWalker walker(tile().steps.span);
    load_step(walker, 0);
    value_.load(place_of(own_row()).template rows<true>(inputs(), source).from_byte(skipped));
    sm80::wait_copies<0>();
    keys.settle();
    wait_for_step(0);
    // A step's dQ needs every warp's dS, and so follows the barrier. Half of the warps leave it to
    // the end of the next step, so that their products overlap the others' arithmetic.
    const bool lags = kExchanges > 1 && warp_ < kWarps / 2;
    uint32_t step = 0;
    // The count is read from shared memory each time, as there is no register to keep it in.
#pragma unroll 1
    for (; step < uniform(tile().steps.count); ++step) {
      if (step > 0 && !lags) add_dq(step - 1);
      load_step(walker, step + 1);
      if (kExchanges == 1) __syncthreads();
      add_dk_and_dv(step);
      if (step > 0 && lags) add_dq(step - 1);
      wait_for_step(step + 1);
    }
    add_dq(step - 1);
  }

  JF_DEVICE void load_step(StepWalker& walker, uint32_t step) {
    auto [query, tile_class] =
        walker.take(policy().mask.skips_tiles(), Keys::class_at(work_, tile()));
    if (tile_class == 0) return;
    const AttentionShape& shape = inputs().shape;
    const Sequence& sequence = tile().sequence;
    const int head = Keys::take_head(work_, tile(), query);
    Stage& stage = shared_.stages[step % 2];
    const int row = warp_ * kWarpQueries, own = query + row;
    const auto rows = [&](const HeadsOperand& array, int size, uint32_t of_first) {
      const RowLayout& layout = array.layout;
      return sm80::StridedRows<T>{static_cast<const T*>(array.data), size,
                                  of_first + layout.row_in_slot(own, layout.slot(head)),
                                  static_cast<uint32_t>(layout.token_rows),
                                  sequence.band.rows - own};
    };
    stage.query.template load<kWarpQueries>(
        row, rows(inputs().query, shape.head_size, shared_.first_query), first_column());
    stage.d_output.template load<kWarpQueries>(
        row, rows(params().d_output, shape.value_size, shared_.first_d_output), first_column());
    if (warp_ == 0) {
      const QueryStep described = Keys::describe_step(work_, tile(), head, query, tile_class);
      if (lane_index() == 0) {
        shared_.steps[step % kDescriptions] = described;
        shared_.is_plain[step % kDescriptions] =
            policy().logits.is_plain() && !(tile_class & kMixedRule) &&
            !is_edge(query + tile_class, tile().index * kKeys, kKeys);
      }
      if (const int piece = lane_index(); piece < sizeof(stage.stats) / kVectorBytes) {
        sm80::start_copy(
            __cvta_generic_to_shared(&stage.stats) + piece * kVectorBytes,
            reinterpret_cast<const uint4*>(work_.workspace.stats + described.index) + piece, true);
      }
    }
    sm80::commit_copies();
  }

  JF_DEVICE bool is_edge(int query_and_class, int key, int keys) const {
    const Span plain = tile().sequence.band.transposed().seen_by_all(key, keys);
    return query_and_class & kMixedArrays || !plain.holds(query_and_class & ~kClassBits, kQueries);
  }

  JF_DEVICE void wait_for_step(uint32_t step) {
    sm80::wait_copies<0>();
    shared_.stages[step % 2].query.template settle<kWarpQueries>(warp_ * kWarpQueries);
    shared_.stages[step % 2].d_output.template settle<kWarpQueries>(warp_ * kWarpQueries);
    __syncthreads();
  }

  JF_DEVICE void add_dk_and_dv(uint32_t index) {
    const Stage& stage = shared_.stages[index % 2];
    const QueryStep& step = shared_.steps[index % kDescriptions];
    Scores p = {}, ds = {};
    if constexpr (Traits::kIsWide) add_other_scores(p, ds, step);
    const auto make_scores = [&] {
      sm80::add_product<T, kHeadSize>(&p, shared_.key.left_rows(own_row()),
                                      stage.query.right_rows(0));
      sm80::add_product<T, kValueSize>(&ds, value_.left(), stage.d_output.right_rows(0));
    };
    const auto use_gradients = [&] {
      if (column_part() == 0)
        shared_.exchanged[index % kExchanges].store(own_row(), sm80::rounded<T>(&ds));
      sm80::add_product<T, kQueries>(&dv_, sm80::rounded<T>(&p),
                                     stage.d_output.right_columns(own_column(dv_)));
      sm80::add_product<T, kQueries>(&dk_, sm80::rounded<T>(&ds),
                                     stage.query.right_columns(own_column(dk_)));
    };
    // With no branch between them, a plain step's arithmetic fills the gaps between its products.
    if constexpr (Policy::Logits::kMayBePlain) {
      if (shared_.is_plain[index % kDescriptions] && !stage.stats.has_huge_logits()) {
        make_scores();
        Policy::Logits::plain_weights(p, step.constants.logits.unit, stage.stats.lse);
        Policy::Logits::plain_gradients(p, ds, stage.stats.delta);
        return use_gradients();
      }
    }
    make_scores();
    const auto describe = [&] {
      const int where = step.query_and_class, key = tile().index * kKeys + own_row();
      return Keys::gradient_tile(work_, tile(), step, stage.stats, where, key, 0,
                                 is_edge(where, key, kWarpRows),
                                 column_part() == 0 && first_column() == 0);
    };
    policy().make_gradients(p, ds, step.constants, describe, FinishedProducts(), [] {});
    use_gradients();
  }

  JF_DEVICE void add_other_scores(Scores& p, Scores& ds, const QueryStep& step) const {
    const AttentionShape& shape = inputs().shape;
    const auto add = [&](Scores& sums, const HeadsOperand& of_keys, const HeadsOperand& of_queries,
                         int size) {
      add_other_columns(sums,
                        key_rows<T>(of_keys, size, tile().sequence, tile().key_head,
                                    tile().index * kKeys + own_row()),
                        query_rows<T>(of_queries, size, tile().sequence, step.head,
                                      step.query_and_class & ~kClassBits),
                        first_column());
    };
    add(p, inputs().key, inputs().query, shape.head_size);
    add(ds, inputs().value, params().d_output, shape.value_size);
  }

  JF_DEVICE void add_dq(uint32_t index) {
    const QueryStep& step = shared_.steps[index % kDescriptions];
    const int maker = first_column() / kPartColumns * kWarps + warp_;
    if (Traits::kIsWide && Traits::dq_column(maker) >= inputs().shape.head_size) return;
    const DqPart<Traits> part = work_.workspace.part(step.dq, maker);
    if (uniform(part.is_empty())) return;
    DqSums<Traits> dq = {};
    sm80::add_product<T, kKeys>(
        &dq, shared_.exchanged[index % kExchanges].left_columns(Traits::dq_row(warp_)),
        shared_.key.right_columns(Traits::dq_column(warp_)));
    Semaphore& semaphore =
        work_.workspace.semaphores[work_.workspace.semaphore_index(step.dq, maker)];
    if (params().reproducible) semaphore.wait_for(step.after);
    part.add(dq);
    if (params().reproducible) {
      __threadfence();
      __syncwarp();
      if (lane_index() == 0) semaphore.release(tile().index);
    }
  }

  template <typename Gradient>
  JF_DEVICE void write(const Gradient& sums, bool is_dv, float factor) const {
    Keys::with_target(work_, tile(), is_dv, own_row(), first_column() + own_column(sums),
                      [&](const auto& target) { store_rows(sums, {factor, factor}, target); });
  }

  const Job& work_;
  Shared& shared_;
  const uint32_t warp_;
  sm80::HeldRows<T, kValueSize> value_;
  Sums<kHeadSize / Traits::kColumnParts> dk_ = {};
  Sums<kValueSize / Traits::kColumnParts> dv_ = {};
};

}  // namespace jax_fused::portable
