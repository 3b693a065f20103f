// The portable forward pass with tangents. A block takes one tile of queries past the key tiles
// that it sees, last first:
//
//   S = Q K^T;  dS = dQ K^T + Q dK^T;  P and dz from the policy's logits of S
//   O += P V;  dO += (P * (dz - its mean)) V + P dV
//
// core/tangent_sums.cuh has the softmax. The products of a tangent that is known to be zero are
// skipped. A step's values load while its scores are made, and the next step's keys while its
// output is.
#pragma once

#include "kernels/attention/core/tangent_sums.cuh"
#include "kernels/attention/keys/contiguous.cuh"
#include "kernels/attention/portable/traits.h"

namespace jax_fused::portable {

template <typename T, typename Traits, typename Policy>
class Tangent {
 public:
  static constexpr int kWarps = Traits::kWarps;
  static constexpr int kKeys = Traits::kKeys;

  using Accumulators = TangentSums<T, Traits, Policy, TangentWork, Sums<Traits::kColumns>>;
  using Tiles = typename Accumulators::Tiles;
  using Job = typename Tiles::Job;
  using QueryTile = typename Tiles::QueryTile;

  // A tile and its tangent. Each warp loads an equal share of their rows.
  template <int kRows, int kSize>
  struct DualTile {
    static constexpr int kShare = kRows / kWarps;

    sm80::SharedTile<T, kRows, kSize> primal;
    sm80::SharedTile<T, kRows, kSize> tangent;

    // rows_of(array, first) gives an array's rows from the tile's row `first` on.
    template <typename RowsOf>
    JF_DEVICE void load(int warp, const HeadsOperand& array, const HeadsOperand& d_array,
                        RowsOf rows_of) {
      const int first = warp * kShare;
      primal.template load<kShare>(first, rows_of(array, first));
      if (d_array.data != nullptr) tangent.template load<kShare>(first, rows_of(d_array, first));
      sm80::commit_copies();
    }

    JF_DEVICE void wait(int warp, bool moves) {
      sm80::wait_copies<0>();
      primal.template settle<kShare>(warp * kShare);
      if (moves) tangent.template settle<kShare>(warp * kShare);
      __syncthreads();
    }
  };

  struct Shared {
    DualTile<Traits::kQueries, Traits::kHeadSize> query;
    DualTile<kKeys, Traits::kHeadSize> key;
    DualTile<kKeys, Traits::kValueSize> value;
    QueryTile tile;  // Here it takes no registers.
  };
  static_assert(sizeof(Shared) <= sm80::kMaxSharedBytes);

  JF_DEVICE explicit Tangent(const Job& job)
      : job_(job), shared_(shared_storage<Shared>()), warp_(uniform(threadIdx.x / kWarpSize)) {}

  JF_DEVICE void run() {
    if (warp_ == 0) {
      const QueryTile described = Tiles::describe(job_, blockIdx.x);
      if (threadIdx.x == 0) shared_.tile = described;
    }
    __syncthreads();
    accumulators_.clear();
    if (uniform(tile().steps.count) > 0) take_steps();
    if (accumulators_.write(job_, tile(), own_row(), own_column()))
      redo_rows<Tiles>(job_, tile(), own_row(), own_column(), Traits::kColumns);
  }

 private:
  using Scores = Sums<kKeys>;

  // A product's runs are short enough for ptxas not to spill.
  static constexpr int kScoreRun = lesser(Traits::kHeadSize, 256 / int{sizeof(T)});

  JF_DEVICE const AttentionInputs& inputs() const { return job_.params.inputs; }
  JF_DEVICE const QueryTile& tile() const { return shared_.tile; }
  JF_DEVICE int own_row() const { return warp_ % Traits::kRowWarps * kWarpRows; }
  JF_DEVICE int own_column() const {
    return kWarps == Traits::kRowWarps ? 0 : warp_ / Traits::kRowWarps * Traits::kColumns;
  }

  JF_DEVICE int next_step(StepWalker& walker) const {
    return uniform(Tiles::next_step(job_, tile(), walker));
  }

  // For DualTile::load: a step's keys or values, which have `size` entries.
  JF_DEVICE auto key_rows(int step, int size) const {
    return [this, step, size](const HeadsOperand& array, int first) {
      return portable::key_rows<T>(array, size, tile().sequence, tile().key_head,
                                   (step & ~kClassBits) + first);
    };
  }

  JF_DEVICE void load_keys(int step) {
    shared_.key.load(warp_, inputs().key, job_.tangents.key,
                     key_rows(step, inputs().shape.head_size));
  }

  JF_DEVICE void take_steps() {
    const AttentionShape& shape = inputs().shape;
    shared_.query.load(warp_, inputs().query, job_.tangents.query,
                       [&](const HeadsOperand& array, int first) {
                         return query_rows<T>(array, shape.head_size, tile().sequence, tile().head,
                                              tile().row + first);
                       });
    StepWalker walker(tile().steps.span);
    int step = next_step(walker);
    load_keys(step);
    shared_.query.wait(warp_, job_.moves_query);
    do {
      shared_.key.wait(warp_, job_.moves_key);
      shared_.value.load(warp_, inputs().value, job_.tangents.value,
                         key_rows(step, shape.value_size));
      const int next = next_step(walker), key = step & ~kClassBits;
      // A warp with nothing to see only loads.
      const bool is_seen = uniform(Tiles::may_see(tile(), own_row(), kWarpRows, key));
      Scores scores = {}, d_scores = {};
      if (is_seen) {
        add_scores(scores, shared_.query.primal, shared_.key.primal);
        if (job_.moves_query) add_scores(d_scores, shared_.query.tangent, shared_.key.primal);
        if (job_.moves_key) add_scores(d_scores, shared_.query.primal, shared_.key.tangent);
      }
      shared_.value.wait(warp_, job_.moves_value);
      if (next != 0) load_keys(next);
      if (is_seen) {
        accumulators_.absorb(job_, tile(), own_row(), step, scores, d_scores);
        if (Accumulators::Epilogue::sums_rounded_weights(job_.params))
          accumulators_.add_rounded(sm80::row_sums<T, kKeys>(sm80::rounded<T>(&scores)));
        add_output(accumulators_.output, scores, shared_.value.primal);
        if (job_.moves_scores) add_output(accumulators_.d_output, d_scores, shared_.value.primal);
        if (job_.moves_value) add_output(accumulators_.d_output, scores, shared_.value.tangent);
      }
      step = next;
    } while (step != 0);
  }

  template <typename Queries, typename Keys>
  JF_DEVICE void add_scores(Scores& sums, const Queries& queries, const Keys& keys) const {
    sm80::add_product<T, Traits::kHeadSize, 1, kScoreRun>(&sums, queries.left_rows(own_row()),
                                                          keys.right_rows(0));
  }

  template <typename Values>
  JF_DEVICE void add_output(Sums<Traits::kColumns>& sums, const Scores& weights,
                            const Values& values) const {
    sm80::add_product<T, kKeys>(&sums, sm80::rounded<T>(&weights),
                                values.right_columns(own_column()));
  }

  const Job& job_;
  Shared& shared_;
  const int warp_;
  Accumulators accumulators_;
};

}  // namespace jax_fused::portable
