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
  static constexpr int kKeyWarps = kKeys / kWarpRows;
  static constexpr int kWarps = kHeadSize <= 128 ? kKeyWarps : 8;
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
  // A step is described one ahead, and is needed until its dQ is added.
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
    bool is_plain[kDescriptions];  // with no extras, and nothing hidden
    KeyTile tile;
    // The numbers of the rows with which the sequence starts.
    uint32_t first_query;
    uint32_t first_d_output;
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
      const auto first_of = [&](const BatchOperand& array) {
        return query_rows<T>(inputs().shape, array, 0, described.sequence, 0, 0).first;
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
        warp_ * kWarpKeys,
        place_of(warp_ * kWarpKeys).template keys<T>(inputs(), batch, tile().key_head));
    StepWalker walker(tile().steps.span);
    load_step(walker, 0);
    value_.load(place_of(own_row()).template values<T>(inputs(), batch, tile().key_head));
    sm80::wait_copies<0>();
    shared_.key.template settle<kWarpKeys>(warp_ * kWarpKeys);
    wait_for_step(0);
    const uint32_t count = uniform(tile().steps.count);
    // A step's dQ needs every warp's dS, and so follows the barrier. Half of the warps leave it to
    // the end of the next step, so that their products overlap the others' arithmetic.
    const bool lags = kExchanges > 1 && warp_ < kWarps / 2;
#pragma unroll 1
    for (uint32_t step = 0; step < count; ++step) {
      if (step > 0 && !lags) add_dq(step - 1);
      load_step(walker, step + 1);
      if (kExchanges == 1) __syncthreads();
      add_dk_and_dv(step);
      if (step > 0 && lags) add_dq(step - 1);
      wait_for_step(step + 1);
    }
    add_dq(count - 1);
  }

  JF_DEVICE void load_step(StepWalker& walker, uint32_t step) {
    auto [query, sight] = walker.take(inputs(), Keys::sight_at(work_, tile()));
    if (sight == 0) return;
    const AttentionShape& shape = inputs().shape;
    const Sequence& sequence = tile().sequence;
    const int head = Keys::take_head(work_, tile(), query);
    Stage& stage = shared_.stages[step % 2];
    const int row = warp_ * kWarpQueries, own = query + row;
    const auto rows = [&](const BatchOperand& array, int size, uint32_t of_first) {
      const uint32_t heads = shape.heads;
      return sm80::StridedRows<T>{static_cast<const T*>(array.data), size,
                                  of_first + own * heads + head, heads, sequence.band.rows - own};
    };
    stage.query.template load<kWarpQueries>(
        row, rows(inputs().query, shape.head_size, shared_.first_query));
    stage.d_output.template load<kWarpQueries>(
        row, rows(params().d_output, shape.value_size, shared_.first_d_output));
    if (warp_ == 0) {
      const QueryStep described = Keys::describe_step(work_, tile(), head, query, sight);
      if (lane_index() == 0) {
        shared_.steps[step % kDescriptions] = described;
        shared_.is_plain[step % kDescriptions] =
            inputs().extras() == Extras::kNone &&
            !is_edge(query + sight, tile().index * kKeys, kKeys);
      }
      if (const int piece = lane_index(); piece < sizeof(stage.terms) / kVectorBytes) {
        sm80::start_copy(
            __cvta_generic_to_shared(&stage.terms) + piece * kVectorBytes,
            reinterpret_cast<const uint4*>(work_.workspace.terms + described.index) + piece, true);
      }
    }
    sm80::commit_copies();
  }

  JF_DEVICE bool is_edge(int query_and_sight, int key, int keys) const {
    const Span plain = tile().sequence.band.transposed().seen_by_all(key, keys);
    return query_and_sight & kMixed || !plain.holds(query_and_sight & ~kSightBits, kQueries);
  }

  JF_DEVICE void wait_for_step(uint32_t step) {
    sm80::wait_copies<0>();
    shared_.stages[step % 2].query.template settle<kWarpQueries>(warp_ * kWarpQueries);
    shared_.stages[step % 2].d_output.template settle<kWarpQueries>(warp_ * kWarpQueries);
    __syncthreads();
  }

  JF_DEVICE void add_dk_and_dv(uint32_t index) {
    const Stage& stage = shared_.stages[index % 2];
    Scores p = {}, ds = {};
    const auto make_scores = [&] {
      sm80::add_product<T, kHeadSize>(&p, shared_.key.left_rows(own_row()),
                                      stage.query.right_rows(0));
      sm80::add_product<T, kHeadSize>(&ds, value_.left(), stage.d_output.right_rows(0));
    };
    const auto use_gradients = [&] {
      if (own_column() == 0)
        shared_.exchanged[index % kExchanges].store(own_row(), sm80::rounded<T>(&ds));
      sm80::add_product<T, kQueries>(&dv_, sm80::rounded<T>(&p),
                                     stage.d_output.right_columns(own_column()));
      sm80::add_product<T, kQueries>(&dk_, sm80::rounded<T>(&ds),
                                     stage.query.right_columns(own_column()));
    };
    // With no branch between them, a plain step's arithmetic fills the gaps between its products.
    if (shared_.is_plain[index % kDescriptions]) {
      make_scores();
      make_plain_weights(p, tile().scale, stage.terms.lse);
      make_plain_gradients(p, ds, stage.terms.delta);
      return use_gradients();
    }
    make_scores();
    const QueryStep& step = shared_.steps[index % kDescriptions];
    const int where = step.query_and_sight;
    const Corner<true> at = {tile().sequence, step.head, tile().index * kKeys + own_row(),
                             where & ~kSightBits};
    make_score_gradients(p, ds, work_, step, at, is_edge(where, at.row, kWarpRows),
                         draw_kept<Scores>(inputs(), step, at), tile().scale, stage.terms, 0);
    if (params().wants_terms() && own_column() == 0) add_term_gradients(ds, params(), at);
    use_gradients();
  }

  JF_DEVICE void add_dq(uint32_t index) {
    const QueryStep& step = shared_.steps[index % kDescriptions];
    const DqPart<Tiles> part = work_.workspace.part(step.dq, warp_);
    if (uniform(part.is_empty())) return;
    typename Tiles::Dq dq = {};
    sm80::add_product<T, kKeys>(
        &dq, shared_.exchanged[index % kExchanges].left_columns(Tiles::dq_row(warp_)),
        shared_.key.right_columns(Tiles::dq_column(warp_)));
    Progress& progress = work_.workspace.progress[work_.workspace.progress_index(step.dq, warp_)];
    if (params().reproducible) progress.wait_for(step.after);
    part.add(dq);
    if (params().reproducible) {
      __threadfence();
      __syncwarp();
      if (lane_index() == 0) progress.announce(tile().index);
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
__global__ void __launch_bounds__(Kernel::kWarps* kWarpSize, 1)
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
  return launch_backward<T, Module::kPortableBackward>(params, work.workspace, stream, [&] {
    return launch_with<Shared, Module::kPortableBackward, backward<Backward>>(
        work.schedule.tiles(), kWarps * kWarpSize, stream, work);
  });
}

}  // namespace jax_fused::portable
