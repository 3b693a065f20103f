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

// The two halves of `make_score_gradients`, for a problem without extras.
template <typename Fragment>
JF_DEVICE void make_plain_weights(Fragment& p, float scale, const float* lses) {
  const float unit = scale * kLog2E;
  by_query<Fragment, Fragment::kPerRow>(
      lses, [&](int r, int c, float lse) { p.at(r, c) = fast_exp2(fmaf(p.at(r, c), unit, -lse)); });
}

template <typename Fragment>
JF_DEVICE void make_plain_gradients(const Fragment& p, Fragment& ds, const float* deltas) {
  by_query<Fragment, Fragment::kPerRow>(
      deltas, [&](int r, int c, float delta) { ds.at(r, c) = p.at(r, c) * (ds.at(r, c) - delta); });
}

// For a problem whose one extra is the cap. `p` comes from `squash`, with -inf where it is hidden.
template <typename Fragment, int kQueries>
JF_DEVICE void make_capped_gradients(Fragment& p, Fragment& ds, float cap,
                                     const RowTerms<kQueries>& terms, int first) {
  by_query<Fragment, Fragment::kPerRow>(terms.delta + first, [&](int r, int c, float delta) {
    const float slope = __saturatef(fmaf(-p.at(r, c), p.at(r, c), 1));
    ds.at(r, c) = slope * (ds.at(r, c) - delta);
  });
  const float unit = cap * kLog2E;
  by_query<Fragment, Fragment::kPerRow>(terms.lse + first, [&](int r, int c, float lse) {
    p.at(r, c) = fast_exp2(fmaf(p.at(r, c), unit, -lse));
    ds.at(r, c) *= p.at(r, c);
  });
}

// What dropout keeps of a fragment, if there is any. It can be drawn before the scores arrive.
template <typename Fragment>
JF_DEVICE auto draw_kept(const AttentionInputs& inputs, const QueryStep& step,
                         const Corner<true>& at) {
  KeptEntries<4 * Fragment::kPerRow, true> kept;
  if (inputs.has_dropout()) {
    kept = kept.draw(inputs.dropout, step.draws, at.row + Fragment::first_row_of_warp(), at.column);
  }
  return kept;
}

// With every option. `p` comes as the scores and `ds` as dP. Neither leaves with its constant
// factor, which is dropout's boost and the scale. `first` is the fragment's query within the tile.
template <typename Fragment, typename Tiles>
JF_DEVICE void make_score_gradients(Fragment& p, Fragment& ds, const BackwardWork<Tiles>& work,
                                    const QueryStep& step, const Corner<true>& at, bool is_edge,
                                    const KeptEntries<4 * Fragment::kPerRow, true>& kept,
                                    const float& scale, const RowTerms<Tiles::kQueries>& terms,
                                    int first) {
  const AttentionBackwardParams& params = work.params;
  const AttentionInputs& inputs = params.inputs;
  if (inputs.has_dropout()) kept.zero_others(ds);
  by_query<Fragment>(terms.delta + first, [&](int r, int c, float delta) {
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
    const float* tops = work.workspace.tops + int64_t{step.index} * Tiles::kQueries + first;
    by_query<Fragment, 8>(tops, [&](int r, int c, float top) { p.at(r, c) -= top; });
    unit = 1;
  }
  by_query<Fragment>(terms.lse + first, [&](int r, int c, float lse) {
    p.at(r, c) = fast_exp2(fmaf(p.at(r, c), unit, -lse));
  });
  if (is_edge) visible_entries<Fragment>(inputs, at, step.query_and_sight).fill_others(p, 0);
  p.pin();
  ds.for_each([&](float& d, int r, int c) { d *= p.at(r, c); });
  if (inputs.has_dropout()) kept.zero_others(p);
}

}  // namespace jax_fused
