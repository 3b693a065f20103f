// The softmax and the results of a thread's two rows of an item.
#pragma once

#include "kernels/attention/query_tile.cuh"
#include "kernels/attention/row_of.cuh"
#include "kernels/attention/serving/item.cuh"

namespace jax_fused::serving {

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
  JF_DEVICE OnlineSoftmax::Correction absorb(Fragment& scores, Step step) {
    const Policy policy(job_);
    const bool is_edge = step.flags & Step::kIsEdge;
    const int tile_class = kVisible | (Policy::Mask::kHasRule ? step.flags & kMixedRule : 0);
    if (is_edge || tile_class != kVisible || !policy.logits.is_plain()) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        RowOf<Fragment> logits = {scores, r};
        const Row row = item_.row_at(job_, first_ + Fragment::row(r));
        const TileOrigin<false> at = {item_.sequence, row.head, row.query, step.key};
        const auto terms =
            policy.template describe<Pass::kForward>(item_.sequence, row.head, item_.scale);
        policy.logits.apply(logits, terms.logits, at, [] {});
        // A hidden step is masked as if it lay beyond the last key.
        const int key = step.is_hidden() ? item_.sequence.band.columns : step.key;
        policy.finish_logits(logits, terms, {at.sequence, at.head, at.row, key}, tile_class,
                             is_edge);
      }
    }
    return policy.template absorb<false>(softmax_, scores, item_.factor);
  }

  // `output` has the columns from `column` on.
  template <typename Fragment>
  JF_DEVICE void write(const Fragment& output, int column) const {
    const Params& params = job_.params;
    const AttentionShape& shape = params.inputs.shape;
    const int quad_lane = lane_index() % 4;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int own = first_ + Fragment::row(r);
      const Row row = item_.row_at(job_, own);
      const float sink = item_.has_sinks ? sink_of(params.inputs, item_.sequence.batch, row.head)
                                         : -kInfinity<float>;
      SplitLse lse;
      const float share = softmax_.finish(r, sink, lse);
      // A row that saw no key is zero, whatever the scale.
      const float factor = share == 0 ? 0 : share * item_.value_scale;
      const int width = own < item_.rows ? shape.value_size - column : 0;
      const bool writes_lse = own < item_.rows && column == 0 && quad_lane == 0;
      if (item_.first_partial < 0) {
        const int index = output_row(shape, item_.sequence, row.query, row.head);
        T* const first = static_cast<T*>(params.output) + int64_t{index} * shape.value_size;
        store_row(output, r, factor, first + column, width, quad_lane);
        if (writes_lse) write_lse(params, index, lse);
      } else {
        const int index = item_.first_partial + row.query * shape.heads + row.head;
        float* const first = job_.partial_outputs + int64_t{index} * shape.value_size;
        store_row(output, r, factor, first + column, width, quad_lane);
        if (writes_lse) job_.partial_residuals[index] = lse;
      }
    }
  }

 private:
  const Job& job_;
  const Item& item_;
  const int first_;
  OnlineSoftmax softmax_;
};

}  // namespace jax_fused::serving
