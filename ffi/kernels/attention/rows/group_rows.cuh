// The softmax and the results of a thread's two rows of an item.
#pragma once

#include "kernels/attention/rows/query_tile.cuh"
#include "kernels/attention/rows/row_of.cuh"
#include "kernels/attention/rows/item.cuh"

namespace jax_fused::serving {

// Numbers a thread's two rows 0 and 1. An item's rows aren't evenly spaced in the output, so each
// thread stores its two as a tile of their own.
template <typename Fragment>
struct OwnRows {
  static constexpr int kPerRow = Fragment::kPerRow;
  const Fragment& fragment;

  static JF_DEVICE int row(int r) { return r; }
  JF_DEVICE float at(int r, int c) const { return fragment.at(r, c); }
};

template <typename T, typename Policy, typename Job>
class ItemRows {
 public:
  // The fragments hold the item's rows from `first` on.
  JF_DEVICE ItemRows(const Job& job, const Item& item, int first)
      : job_(job), item_(item), first_(first) {
    softmax_.clear();
  }

  // Turns a step's scores into weights that aren't normalised.
  template <typename Fragment>
  JF_DEVICE Correction absorb(Fragment& scores, KeyBlock step) {
    make_logits(scores, step);
    return Policy(job_).template absorb<false>(softmax_, scores, item_.factor);
  }

  // The same in two halves, for a kernel that has registers for the rounded weights beside the
  // scores, and can so take the speculative softmax.
  template <typename Fragment>
  JF_DEVICE void make_logits(Fragment& scores, KeyBlock step) const {
    const Policy policy(job_);
    const bool is_edge = step.is_edge();
    const int tile_class = kVisible | (Policy::Mask::kHasRule ? step.flags & kMixedRule : 0);
    if (is_edge || tile_class != kVisible || !policy.logits.is_plain()) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        RowOf<Fragment> logits = {scores, r};
        const Row row = item_.row_at(job_, first_ + Fragment::row(r));
        const TileOrigin<false> at = {item_.sequence, row.head, row.query, step.key};
        const auto constants =
            policy.template describe<Pass::kForward>(item_.sequence, row.head, item_.scale);
        policy.logits.apply(logits, constants.logits, at, [] {});
        // A hidden step is masked as if it lay beyond the last key.
        const int key = step.is_hidden() ? item_.sequence.band.columns : step.key;
        policy.finish_logits(logits, constants, {at.sequence, at.head, at.row, key}, tile_class,
                             is_edge);
      }
    }
  }

  template <typename Fragment, typename Weights>
  JF_DEVICE Correction weigh(Fragment& logits, Weights& rounded) {
    return Policy(job_).weigh(softmax_, logits, item_.factor, rounded, speculates_);
  }

  JF_DEVICE OnlineSoftmax<T>& softmax() { return softmax_; }

  // For a whole warp, after the last step.
  template <typename Traits, typename Fragment>
  JF_DEVICE void spoil_if_pages_miss() {
    if (!uniform(item_.misses_pages)) return;
    ItemSteps<Traits, Policy, Job> steps(job_, item_);
    for (KeyBlock step = {}; !step.is_last() && !(step = steps.take()).is_hidden();) {
      spoil_rows_with_missing_keys(
          Policy(job_), item_.table, item_.sequence, item_.scale,
          {step.key, step.key + Traits::kKeys},
          [&](int r) { return item_.row_at(job_, first_ + Fragment::row(r)); }, softmax_);
    }
  }

  // Gives the factor of the output's row r, and its log-sum-exp. Of several that share an item's
  // keys, only one takes the sinks.
  template <typename Fragment>
  JF_DEVICE float finish(int r, bool takes_sinks, SplitLse& lse) const {
    const Row row = item_.row_at(job_, first_ + Fragment::row(r));
    const float sink = takes_sinks && item_.has_sinks
                           ? sink_of(job_.params.inputs, item_.sequence.batch, row.head)
                           : -kInfinity<float>;
    const float share = softmax_.finish(r, sink, lse);
    // A row that saw no key is zero, whatever the scale.
    return share == 0 ? 0 : share * item_.value_scale;
  }

  // `output` has the columns from `column` on.
  template <typename Fragment>
  JF_DEVICE void write(const Fragment& output, int column) const {
    const Params& params = job_.params;
    const AttentionShape& shape = params.inputs.shape;
    float factors[2];
    int indices[2];
    int rows = 0;  // The second row lies after the first, so a count tells which of them exist.
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int own = first_ + Fragment::row(r);
      SplitLse lse;
      factors[r] = finish<Fragment>(r, true, lse);
      indices[r] = item_.result_row(job_, own);
      rows += own < item_.rows;
      if (own < item_.rows && column == 0 && lane_index() % 4 == 0)
        item_.write_residual(job_, indices[r], lse);
    }
    const OwnRows<Fragment> sums = {output};
    const int64_t start = int64_t{indices[0]} * shape.value_size + column;
    const int64_t stride = (int64_t{indices[1]} - indices[0]) * shape.value_size;
    const int width = shape.value_size - column;
    if (item_.is_partial()) {
      store_rows<float>(sums, factors, {job_.partial_outputs + start, stride, rows, width});
    } else {
      store_rows<T>(sums, factors, {static_cast<T*>(params.output) + start, stride, rows, width});
    }
  }

 private:
  const Job& job_;
  const Item& item_;
  const int first_;
  OnlineSoftmax<T> softmax_;
  bool speculates_ = false;
};

}  // namespace jax_fused::serving
