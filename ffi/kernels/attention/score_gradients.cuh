// From transposed fragments of the scores and dP to the weights for dV, and dS.
#pragma once

#include "kernels/attention/key_tile.cuh"
#include "kernels/attention/logit_terms.cuh"

namespace jax_fused {

// Calls visit(r, c, term) for each entry of a Fragment, with the term of its query.
template <typename Fragment, int kRun = 16, typename Visit>
JF_DEVICE void by_query(const float* terms, Visit visit) {
  const float* own = terms + Fragment::column(0);
  in_runs<Fragment::kPerRow / 2, kRun / 2>([&](int pair) {
    const float2 both = *reinterpret_cast<const float2*>(own + 8 * pair);
#pragma unroll
    for (int i = 0; i < 4; ++i) visit(i / 2, 2 * pair + i % 2, i % 2 ? both.y : both.x);
  });
}

// What is hidden or dropped in a fragment. It can be found before the scores arrive.
template <int kQueries>
struct HiddenEntries {
  bool is_edge;
  EntrySet visible;
  KeptEntries<kQueries, true> kept;

  template <typename Fragment, bool kMayDrop>
  JF_DEVICE void find(const AttentionInputs& inputs, const QueryStep& step, const Corner<true>& at,
                      int sight, bool hides_any) {
    is_edge = hides_any;
    if (is_edge) visible = visible_entries<Fragment>(inputs, at, sight);
    if (kMayDrop && inputs.has_dropout()) {
      kept = kept.draw(inputs.dropout, step.draws, at.row + Fragment::first_row_of_warp(), at.column);
    }
  }
};

// From a fragment's first query on.
struct QueryTerms {
  const float* lse;
  const float* delta;
  const float* tops;
};

// With every option. `p` comes as the scores and `ds` as dP. Neither leaves with its constant
// factor, which is dropout's boost and the scale.
template <typename Fragment>
JF_DEVICE void make_score_gradients(Fragment& p, Fragment& ds, const AttentionBackwardParams& params,
                                    const QueryStep& step, const Corner<true>& at,
                                    const HiddenEntries<4 * Fragment::kPerRow>& hidden, float scale,
                                    const QueryTerms& terms) {
  const AttentionInputs& inputs = params.inputs;
  if (inputs.has_dropout()) hidden.kept.zero_others(ds);
  by_query<Fragment>(terms.delta, [&](int r, int c, float delta) {
    ds.at(r, c) = inputs.dropout.boost * ds.at(r, c) - delta;
  });
  float unit = scale * kLog2E;
  if (inputs.soft_cap != 0) {
    squash(p, scale * reciprocal(inputs.soft_cap));
    unit = inputs.soft_cap * kLog2E;
    // The cap's slope goes straight into dS, which spares its registers.
    if (!params.wants_terms()) {
      ds.for_each([&](float& d, int r, int c) { d *= fmaf(-p.at(r, c), p.at(r, c), 1); });
    }
  }
  if (inputs.has_terms()) {
    scale_with_alibi(p, unit, step.slope, at);
    if (inputs.bias.rows.data != nullptr) add_bias(p, inputs.bias, at);
    by_query<Fragment, 8>(terms.tops, [&](int r, int c, float top) { p.at(r, c) -= top; });
    unit = 1;
  }
  by_query<Fragment>(terms.lse, [&](int r, int c, float lse) {
    p.at(r, c) = fast_exp2(fmaf(p.at(r, c), unit, -lse));
  });
  if (hidden.is_edge) hidden.visible.fill_others(p, 0);
  p.pin();
  ds.for_each([&](float& d, int r, int c) { d *= p.at(r, c); });
  if (inputs.has_dropout()) hidden.kept.zero_others(p);
}

}  // namespace jax_fused
