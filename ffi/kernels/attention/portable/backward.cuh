// The portable backward pass. A block keeps a tile of keys, and passes the query tiles that see it.
// Scores are formed transposed, so that P and dS feed dV and dK straight from registers. Only dS
// goes through shared memory, for dQ.
#pragma once

#include "kernels/attention/backward_rows.cuh"
#include "kernels/attention/portable/rows.cuh"
#include "kernels/attention/score_gradients.cuh"

namespace jax_fused::portable {

// A warp holds the values of 16 keys, and their dK and dV in some or all columns. Warps that share
// keys each form the same scores.
template <int kSize, int kEntryBytes>
struct BackwardTiles {
  static constexpr int kHeadSize = kSize;
  static constexpr int kRowBytes = kHeadSize * kEntryBytes;
  static constexpr int kKeys = lesser(128, 32768 / kRowBytes);
  static constexpr int kQueries = greater(16, 8192 / kRowBytes);
  static constexpr int kWarps = 8;
  static constexpr int kKeyWarps = kKeys / kWarpRows;
  static constexpr int kOwnColumns = kHeadSize * kKeyWarps / kWarps;

  static constexpr int kDqParts = kQueries / kWarpRows;
  using Dq = Sums<kHeadSize * kDqParts / kWarps>;
  static JF_DEVICE int dq_row(int warp) { return warp % kDqParts * kWarpRows; }
  static JF_DEVICE int dq_column(int warp) { return warp / kDqParts * 4 * Dq::kPerRow; }
};

template <typename T, int kHeadSize>
class Backward {
 public:
  using Tiles = BackwardTiles<kHeadSize, sizeof(T)>;
  using Work = BackwardWork<Tiles>;
  static constexpr int kWarps = Tiles::kWarps;
  static constexpr int kKeys = Tiles::kKeys;
  static constexpr int kQueries = Tiles::kQueries;
  // A second buffer of dS spares a barrier, where it fits.
  static constexpr int kExchanges = Tiles::kRowBytes < 1024 ? 2 : 1;
  // A step is described two ahead, and is needed until its dQ is added.
  static constexpr int kDescriptions = 4;

  struct Stage {
    sm80::SharedTile<T, kQueries, kHeadSize> query;
    sm80::SharedTile<T, kQueries, kHeadSize> d_output;
    RowTerms<kQueries> terms;
  };

  struct Shared {
    sm80::SharedTile<T, kKeys, kHeadSize> key;
    Stage stages[2];
    sm80::SharedTile<T, kKeys, kQueries> exchanged[kExchanges];
    QueryStep steps[kDescriptions];
    KeyTile tile;
  };
  static_assert(sizeof(Shared) <= sm80::kMaxSharedBytes);

  static cudaError_t launch(const AttentionBackwardParams& params, cudaStream_t stream);

  JF_DEVICE explicit Backward(const Work& work)
      : work_(work), shared_(shared_storage<Shared>()), warp_(uniform(threadIdx.x / kWarpSize)) {}

  JF_DEVICE void run() {
    if (warp_ == 0) {
      // A block may wait only for blocks that have started, and those hold the earlier turns.
      int turn = blockIdx.x;
      if (params().reproducible && threadIdx.x == 0) turn = atomicAdd(work_.workspace.counter, 1);
      const KeyTile described = Keys::describe(work_, work_.schedule.at(uniform(turn)));
      if (threadIdx.x == 0) shared_.tile = described;
    }
    __syncthreads();
    if (tile().steps.count > 0) take_steps();
    write(dv_, true, inputs().dropout.boost);
    write(dk_, false, tile().scale);
  }

 private:
  using Keys = KeyTiles<T, Tiles>;
  using Scores = Sums<kQueries>;
  // The rows that each warp loads.
  static constexpr int kWarpKeys = kKeys / kWarps;
  static constexpr int kWarpQueries = kQueries / kWarps;

  JF_DEVICE const AttentionBackwardParams& params() const { return work_.params; }
  JF_DEVICE const AttentionInputs& inputs() const { return work_.params.inputs; }
  JF_DEVICE const KeyTile& tile() const { return shared_.tile; }
  JF_DEVICE int own_row() const { return warp_ % Tiles::kKeyWarps * kWarpRows; }
  JF_DEVICE int own_column() const {
    return Tiles::kKeyWarps == kWarps ? 0 : warp_ / Tiles::kKeyWarps * Tiles::kOwnColumns;
  }

  JF_DEVICE void take_steps() {
    const auto place_of = [&](int row) {
      return KeyPlace(inputs(), tile().sequence, tile().index * kKeys + row + lane_index());
    };
    const int batch = tile().sequence.batch;
    shared_.key.template load<kWarpKeys>(
        warp_ * kWarpKeys, place_of(warp_ * kWarpKeys).template keys<T>(inputs(), batch, tile().key_head));
    StepWalker walker(tile().steps.span);
    load_step(walker, 0);
    value_.load(place_of(own_row()).template values<T>(inputs(), batch, tile().key_head));
    sm80::wait_copies<0>();
    shared_.key.template settle<kWarpKeys>(warp_ * kWarpKeys);
    wait_for_step(0);
    load_step(walker, 1);
    const uint32_t count = uniform(tile().steps.count);
#pragma unroll 1
    for (uint32_t step = 0; step < count; ++step) {
      add_dk_and_dv(step);
      wait_for_step(step + 1);
      load_step(walker, step + 2);
      add_dq(step);
      if (kExchanges == 1) __syncthreads();
    }
  }

  JF_DEVICE void load_step(StepWalker& walker, uint32_t step) {
    auto [query, sight] = walker.take(inputs(), Keys::sight_at(work_, tile()));
    if (sight == 0) return;
    const AttentionShape& shape = inputs().shape;
    const Sequence& sequence = tile().sequence;
    const int head = Keys::take_head(work_, tile(), query);
    Stage& stage = shared_.stages[step % 2];
    const int row = warp_ * kWarpQueries, own = query + row + lane_index();
    stage.query.template load<kWarpQueries>(
        row, query_rows<T>(shape, inputs().query, shape.head_size, sequence, head, own));
    stage.d_output.template load<kWarpQueries>(
        row, query_rows<T>(shape, params().d_output, shape.value_size, sequence, head, own));
    // The warps take turns, so that none is always the last at the barrier.
    if (warp_ == step % kWarps) {
      const QueryStep described = Keys::describe_step(work_, tile(), head, query, sight);
      if (lane_index() == 0) shared_.steps[step % kDescriptions] = described;
      if (const int piece = lane_index(); piece < sizeof(stage.terms) / kVectorBytes) {
        sm80::start_copy(__cvta_generic_to_shared(&stage.terms) + piece * kVectorBytes,
                         reinterpret_cast<const uint4*>(work_.workspace.terms + described.index) + piece,
                         true);
      }
    }
    sm80::commit_copies();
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
    const int where = step.query_and_sight;
    const Corner<true> at = {tile().sequence, step.head, tile().index * kKeys + own_row(),
                             where & ~kSightBits};
    const Span plain = tile().sequence.band.transposed().seen_by_all(at.row, kWarpRows);
    const bool is_edge = where & kMixed || !plain.holds(at.column, kQueries);
    Scores p = {}, ds = {};
    sm80::add_product<T, kHeadSize>(&p, shared_.key.left_rows(own_row()), stage.query.right_rows(0));
    sm80::add_product<T, kHeadSize>(&ds, value_.left(), stage.d_output.right_rows(0));
    HiddenEntries<kQueries> hidden;
    hidden.template find<Scores, true>(inputs(), step, at, where, is_edge);
    const float* tops = work_.workspace.tops + int64_t{step.index} * kQueries;
    make_score_gradients(p, ds, params(), step, at, hidden, tile().scale,
                         {stage.terms.lse, stage.terms.delta, tops});
    if (own_column() == 0) {
      if (params().wants_terms()) add_term_gradients(ds, params(), at);
      shared_.exchanged[index % kExchanges].store(own_row(), sm80::rounded<T>(&ds));
    }
    sm80::add_product<T, kQueries>(&dv_, sm80::rounded<T>(&p),
                                   stage.d_output.right_columns(own_column()));
    sm80::add_product<T, kQueries>(&dk_, sm80::rounded<T>(&ds),
                                   stage.query.right_columns(own_column()));
  }

  JF_DEVICE void add_dq(uint32_t index) {
    const QueryStep& step = shared_.steps[index % kDescriptions];
    const int64_t part = int64_t{step.index} * kWarps + warp_;
    typename Tiles::Dq dq = {};
    sm80::add_product<T, kKeys>(&dq,
                                shared_.exchanged[index % kExchanges].left_columns(Tiles::dq_row(warp_)),
                                shared_.key.right_columns(Tiles::dq_column(warp_)));
    if (params().reproducible) work_.workspace.progress[part].wait_for(step.after);
    work_.workspace.dq[part].add(dq);
    if (params().reproducible) {
      __threadfence();
      __syncwarp();
      if (lane_index() == 0) work_.workspace.progress[part].announce(tile().index);
    }
  }

  JF_DEVICE void write(const Sums<Tiles::kOwnColumns>& sums, bool is_dv, float factor) const {
    Keys::with_target(work_, tile(), is_dv, own_row(), own_column(),
                      [&](const auto& target) { store_rows(sums, {factor, factor}, target); });
  }

  const Work& work_;
  Shared& shared_;
  const uint32_t warp_;
  sm80::HeldRows<T, kHeadSize> value_;
  Sums<Tiles::kOwnColumns> dk_ = {};
  Sums<Tiles::kOwnColumns> dv_ = {};
};

template <typename Kernel>
__global__ void __launch_bounds__(Kernel::kWarps * kWarpSize)
    backward(const __grid_constant__ typename Kernel::Work work) {
  Kernel(work).run();
}

template <typename T, int kHeadSize>
cudaError_t Backward<T, kHeadSize>::launch(const AttentionBackwardParams& params,
                                           cudaStream_t stream) {
  int multiprocessors;
  JF_RETURN_IF_ERROR(count_multiprocessors(&multiprocessors));
  Work work;
  JF_RETURN_IF_ERROR(Keys::plan(work, params, multiprocessors));
  return launch_backward<T>(params, work.workspace, stream, [&] {
    return launch_with<Shared, backward<Backward>>(work.schedule.tiles(), kWarps * kWarpSize, stream, work);
  });
}

}  // namespace jax_fused::portable
