// The portable forward pass, after FlashAttention-2 (Dao, 2023). A block takes one tile of rows at
// a time past the key tiles that it sees:
//
//   S = Q K^T;  P = online softmax of the policy's logits of S;  O = O * correction + P V
//
// Every warp both loads and computes. A step's values load while its scores are made, and the next
// step's keys while its output is.
#pragma once

#include "kernels/attention/keys/contiguous.cuh"
#include "kernels/attention/portable/traits.h"
#include "kernels/attention/rows/head_rows.cuh"
#include "kernels/attention/work/step_items.cuh"

namespace jax_fused::portable {

// `Rows` brings the tiles, the scheduler that hands them out, the source of keys and the policy.
template <typename Rows>
class MainLoop {
  using Traits = typename Rows::Traits;
  using Policy = typename Rows::Policy;
  using T = typename Rows::Types::Product;

  static constexpr int kHeadSize = Traits::kOwnHeadSize;
  static constexpr int kParts = Traits::kParts;
  static constexpr int kWarpQueries = kParts * kWarpRows;
  static constexpr int kKeys = Traits::kKeys;
  static constexpr int kWarpKeys = kKeys / Traits::kWarps;  // those that each warp loads

  using Place = typename Rows::Place;
  using Scores = Sums<kKeys>;
  using Kept = KeptEntries<kKeys, false>;
  using Output = Sums<Traits::kOwnValueSize / Traits::kColumnParts>;

 public:
  static constexpr int kWarps = Traits::kWarps;

  using Job = typename Rows::Job;

  struct Shared {
    sm80::SharedTile<T, Traits::kQueries, kHeadSize> query;
    sm80::SharedTile<T, kKeys, kHeadSize> key;
    sm80::SharedTile<T, kKeys, Traits::kOwnValueSize> value;
    typename Rows::Tile tile;  // Here it takes no registers.
    KeySource source;
  };
  static_assert(sizeof(Shared) <= sm80::kMaxSharedBytes);

  JF_DEVICE explicit MainLoop(const Job& job) : job_(job), shared_(shared_storage<Shared>()) {}

  JF_DEVICE void run() {
    if constexpr (!Job::kIsPersistent && !Place::kMayMiss) {
      if (uniform(!Rows::has_turn(job_, blockIdx.x))) return;
    }
    while (true) {
      if (uniform(warp()) == 0) {
        const auto described = Job::template take<Rows>(job_);
        if (threadIdx.x == 0) {
          shared_.tile = described;
          shared_.source = Rows::keys(job_, described);
        }
      }
      __syncthreads();
      if (Job::kIsPersistent && Rows::count(tile(), 0) == 0) return;
      take_tile();
      if (!Job::kIsPersistent) return;
      __syncthreads();
    }
  }

 private:
  // The deepest runs of a product with which ptxas doesn't spill.
  static constexpr bool kIsTight = kHeadSize == 128 && kIsHalf<T>;
  static constexpr int kScoreRun = kIsTight                              ? 32
                                   : kHeadSize == 128 || kHeadSize > 256 ? 64
                                                                         : kHeadSize;
  static constexpr int kOutputRun = kIsTight ? 16 : kKeys;

  JF_DEVICE const AttentionInputs& inputs() const { return job_.params.inputs; }
  static JF_DEVICE int warp() { return threadIdx.x / kWarpSize; }
  JF_DEVICE Policy policy() const { return Policy(job_); }
  JF_DEVICE const auto& tile() const { return shared_.tile; }
  JF_DEVICE int own_row() const { return warp() / Traits::kColumnParts * kWarpQueries; }
  JF_DEVICE int own_column() const { return warp() % Traits::kColumnParts * 4 * Output::kPerRow; }

  JF_DEVICE void take_tile() {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      softmax_[part].clear();
      output_[part] = {};
    }
    StepWalker walker = Rows::walk(tile());
    if (const int step = next_step(walker); step != 0) take_steps(walker, step);
    const int column = Rows::first_column(job_) + own_column();
    float sum = 0;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const int first = own_row() + part * kWarpRows;
      if constexpr (Place::kMayMiss) {
        if (tile().misses_pages) spoil_missing<Rows>(job_, tile(), first, softmax_[part]);
      }
      Rows::write(job_, tile(), first, column, softmax_[part], output_[part]);
      sum += checksum(softmax_[part], output_[part]);
    }
    if (!is_spoilt(sum)) return;
#pragma unroll 1
    for (int first = own_row(); first < own_row() + kWarpQueries; first += kWarpRows)
      redo_rows<Rows>(job_, tile(), first, column, 4 * Output::kPerRow);
  }

  JF_DEVICE int own_key(int step) const { return (step & ~kClassBits) + warp() * kWarpKeys; }

  JF_DEVICE int next_step(StepWalker& walker) {
    const int step = uniform(Rows::next_step(job_, tile(), walker));
    if (Place::kMayMiss && step != 0)
      place_ = {inputs(), shared_.source,
                Rows::position(job_, tile(), own_key(step) + lane_index() % kWarpKeys)};
    return step;
  }

  // Rows that lie evenly apart need no address of their own, which spares registers.
  template <bool kValues, typename To>
  JF_DEVICE void load(To& to, int step) {
    const int row = warp() * kWarpKeys;
    if constexpr (Place::kMayMiss) {
      if (!kValues && place_.is_missing(inputs())) shared_.tile.misses_pages = true;
      const SourceRows from = place_.template rows<kValues>(inputs(), shared_.source);
      gather<kWarpKeys>(to, row).start(from, Place::is_float8(inputs()));
      if (Place::is_scaled(inputs())) scale_ = from.scale(from.own);
    } else {
      to.template load<kWarpKeys>(row,
                                  shared_.source.template from<T, kValues>(inputs(), own_key(step)),
                                  kValues ? Rows::first_column(job_) : 0);
    }
    sm80::commit_copies();
  }

  template <typename To>
  JF_DEVICE void wait_for(To& keys_or_values) {
    sm80::wait_copies<0>();
    const auto copy = gather<kWarpKeys>(keys_or_values, warp() * kWarpKeys);
    if constexpr (kIsHalf<T> && Place::kMayMiss) {
      Place::is_scaled(inputs()) ? copy.settle_scaled(scale_)
                                 : copy.settle(Place::is_float8(inputs()));
    } else {
      copy.settle();
    }
    __syncthreads();
  }

  JF_DEVICE void take_steps(StepWalker& walker, int step) {
    constexpr int kLoadedQueries = Traits::kQueries / kWarps;
    const auto queries = gather<kLoadedQueries>(shared_.query, warp() * kLoadedQueries);
    queries.start(Rows::queries(job_, tile(), warp() * kLoadedQueries));
    load<false>(shared_.key, step);
    sm80::wait_copies<0>();
    queries.settle();
    do {
      wait_for(shared_.key);
      load<true>(shared_.value, step);
      const int next = next_step(walker), key = step & ~kClassBits;
      // A warp with nothing to see only loads: a short sequence may share a batch with long ones.
      const bool is_seen = uniform(Rows::may_see(tile(), own_row(), kWarpQueries, key));
      // Dropout is drawn before the scores, while there are registers for it.
      Kept kept[kParts] = {};
      if constexpr (Rows::kMayDrop) {
        if (policy().logits.has_dropout()) {
#pragma unroll
          for (int part = 0; part < kParts; ++part)
            kept[part] =
                Rows::template draw<Scores>(job_, tile(), own_row() + part * kWarpRows, key);
        }
      }
      Scores scores[kParts] = {};
      if (is_seen) {
        sm80::add_product<T, kHeadSize, kParts, kScoreRun>(
            scores, shared_.query.left_rows(own_row()), shared_.key.right_rows(0));
        if constexpr (kHeadSize < Traits::kHeadSize) {
          add_other_columns(scores[0],
                            query_rows<T>(inputs().query, inputs().shape.head_size, tile().sequence,
                                          tile().head, tile().row + own_row()),
                            shared_.source.template from<T, false>(inputs(), key), 0);
        }
      }
      wait_for(shared_.value);
      if (next != 0) load<false>(shared_.key, next);
      if (is_seen) {
        take_softmax(scores, step, kept);
        sm80::add_product<T, kKeys, kParts, kOutputRun>(output_, sm80::rounded<T>(scores),
                                                        shared_.value.right_columns(own_column()));
      }
      step = next;
    } while (step != 0);
  }

  JF_DEVICE void take_softmax(Scores (&scores)[kParts], int step, const Kept (&kept)[kParts]) {
    Rows::make_logits(job_, tile(), own_row(), step, scores);
    const float factor = Rows::factor(job_, tile());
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
        Rows::Epilogue::drop_weights(job_.params, softmax_[part], scores[part], kept[part]);
    }
    if (Rows::Epilogue::sums_rounded_weights(job_.params)) {
#pragma unroll
      for (int part = 0; part < kParts; ++part)
        softmax_[part].add_rounded(sm80::row_sums<T, kKeys>(sm80::rounded<T>(scores + part)));
    }
  }

  const Job& job_;
  Shared& shared_;
  Place place_;  // of this lane's key in the step that is loading
  float scale_;  // of that key or its value, if each has one
  typename Rows::Softmax softmax_[kParts];
  Output output_[kParts];
};

template <typename Types, typename Traits, typename Policy>
using Forward = MainLoop<HeadRows<Types, Traits, Policy, ForwardWork>>;

template <typename Types, typename Traits, typename Policy>
using Serving = MainLoop<GroupRows<Types, Traits, Policy, serving::StepWork>>;

}  // namespace jax_fused::portable
