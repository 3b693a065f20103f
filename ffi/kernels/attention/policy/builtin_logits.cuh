// The logit of the built-in options, and its derivative:
//
//   z = scale * score;  z = cap * tanh(z / cap);  z += bias - slope * |position - key|
//
// Kernels hold logits in base 2, that is times log2(e), as the GPU's exponential is a power of two.
#pragma once

#include "kernels/attention/policy/alibi.cuh"
#include "kernels/attention/policy/bias.cuh"
#include "kernels/attention/policy/bias_fragments.cuh"
#include "kernels/attention/policy/dropout.cuh"
#include "kernels/attention/policy/soft_cap.cuh"

namespace jax_fused {

template <Features kFeatures>
class BuiltinLogits {
  static constexpr bool kGeneral = kFeatures == Features::kAny || kFeatures == Features::kInference;

 public:
  static constexpr bool kHasRule = false;
  // A forward kernel then adds the bias itself, after `apply`. A backward one is given it in the
  // order of its fragments.
  static constexpr bool kStreamsBias = kFeatures == Features::kBias;
  // Whether a logit can be so low that it hides its key.
  static constexpr bool kMayHide = kGeneral || kStreamsBias;
  static constexpr bool kHasPolynomial = kFeatures == Features::kCap;
  static constexpr bool kAlwaysDrops = kFeatures == Features::kDropout;
  static constexpr bool kLoadsOrDraws = kGeneral || kAlwaysDrops;
  static constexpr bool kPrefetches = kGeneral;
  static constexpr bool kMayBePlain = kGeneral || kFeatures == Features::kNone;

  struct Head {
    SoftCapPolynomial polynomial;
    float scale_over_cap;
    float unit;   // what makes base-2 logits of the scores, once they are capped
    float slope;  // in base 2, and 0 without ALiBi
  };

  template <typename Job>
  JF_DEVICE explicit BuiltinLogits(const Job& job) : inputs_(job.params.inputs) {}

  JF_DEVICE bool has_dropout() const {
    return kAlwaysDrops || (kFeatures == Features::kAny && inputs_.has_dropout());
  }

  // Whether the logits are just the scaled scores, with no dropout.
  JF_DEVICE bool is_plain() const {
    return kMayBePlain && (!kGeneral || inputs_.features() == Features::kNone);
  }

  template <Pass kPass>
  JF_DEVICE Head describe(const Sequence& sequence, int head, float scale) const {
    Head constants;
    constants.unit = (has_cap() ? inputs_.options.soft_cap : scale) * kLog2E;
    constants.scale_over_cap = has_cap() ? scale * reciprocal(inputs_.options.soft_cap) : 0;
    if (kHasPolynomial && kPass == Pass::kForward)
      constants.polynomial = {constants.scale_over_cap, constants.unit};
    const bool has_slopes = kGeneral && inputs_.slopes.data != nullptr;
    constants.slope =
        has_slopes ? entry_of<float>(inputs_.slopes, sequence.batch, head) * kLog2E : 0;
    return constants;
  }

  // What the softmax multiplies by after `apply`. Leaving the scale to it saves an instruction an
  // entry. It takes the maximum first, so the factor must be positive: 0 would make NaN of -inf.
  JF_DEVICE float factor(const Head& head) const {
    return has_biases() ? 1 : fmaxf(fabsf(head.unit), 1e-30f);
  }

  // Whether `factor` lacks something of the scale: its sign, or its being NaN.
  JF_DEVICE bool needs_sign(const Head& head) const { return !has_biases() && !(head.unit >= 0); }

  template <typename Fragment>
  JF_DEVICE void apply_sign(Fragment& scores, const Head& head) const {
    scores.for_each([sign = sign_of(head)](float& score, int, int) { score *= sign; });
  }

  JF_DEVICE void prefetch(const Head&, const Sequence& sequence, int head, Span queries,
                          Span keys) const {
    if (kGeneral) prefetch_bias(inputs_, sequence.batch, head, queries, keys);
  }

  // For a consumer that waits for its scores.
  template <typename Fragment>
  JF_DEVICE void touch(const TileOrigin<false>& at) const {
    if (has_bias()) touch_bias<Fragment>(inputs_.bias, at);
  }

  // `free_registers` is called before any loads that need many.
  template <typename Fragment, typename FreeRegisters>
  JF_DEVICE void apply(Fragment& scores, const Head& head, const TileOrigin<false>& at,
                       FreeRegisters free_registers) const {
    if (has_cap()) apply_tanh(scores, head);
    if (has_biases()) add_biases(scores, head, at, free_registers);
  }

  // Does `apply`, and takes the scores' tangents to those of the logits, but for the factor that it
  // returns, which is the scale.
  template <typename Fragment>
  JF_DEVICE float push(Fragment& scores, Fragment& d_scores, const Head& head,
                       const TileOrigin<false>& at) const {
    if (has_cap()) {
      apply_tanh(scores, head);
      d_scores.for_each([&](float& d, int r, int c) { d *= tanh_derivative(scores.at(r, c)); });
    }
    if (has_biases()) add_biases(scores, head, at, [] {});
    return has_cap() ? head.scale_over_cap * inputs_.options.soft_cap : head.unit * (1 / kLog2E);
  }

  // `apply` and the scale's sign, for one entry.
  JF_DEVICE float at_entry(float score, const Head& head, const TileOrigin<false>& at) const {
    if (has_cap()) score = fast_tanh(score * head.scale_over_cap);
    if (!has_biases()) return needs_sign(head) ? score * sign_of(head) : score;
    score = __fmul_rn(score, head.unit);
    if (head.slope != 0) score = with_alibi(score, head.slope, distance_of(at));
    if (has_bias()) {
      dispatch<bf16, f16, float>(inputs_.bias.rows.dtype, [&](auto type) {
        const auto bias = __ldg(entry_in<const decltype(type)>(inputs_.bias, at));
        score = fmaf(convert<float>(bias), kLog2E, score);
      });
    }
    return score;
  }

  // Takes one logit's gradient to its score's, but for the scale, and may add to the others.
  JF_DEVICE float pull_entry(float score, float d_logit, const Head& head,
                             const TileOrigin<false>& at, const AttentionBackwardParams& params,
                             bool adds_gradients) const {
    const bool adds = adds_gradients && d_logit != 0;
    if (kGeneral && params.d_bias.rows.data != nullptr)
      add_if(adds, entry_in<float>(params.d_bias, at), d_logit);
    if (kGeneral && params.d_slopes.data != nullptr) {
      add_if(adds, slope_gradient_at(params.d_slopes, at.sequence, at.head, at.key()),
             with_alibi(0.f, d_logit, distance_of(at)));
    }
    if (!has_cap() || d_logit == 0) return d_logit;
    return d_logit * tanh_derivative(fast_tanh(score * head.scale_over_cap));
  }

  // With P = exp2(z - lse), dS = P * (dP - delta) * dz/dscore. See Policy::make_gradients.
  template <typename Fragment, typename Describe, typename Hide, typename Products,
            typename RoundWeights>
  JF_DEVICE void gradients(Fragment& p, Fragment& ds, const Head& head, const DrawSource& draws,
                           Describe tile, Hide hide, Products products,
                           RoundWeights round_weights) const {
    static_assert(kFeatures != Features::kDropout);
    // Every branch in a step costs time, so one does all that huge logits need.
    const auto lower_huge_logits = [&] {
      subtract_row_maxes(p, tile().row_max);
      limit_weights(p, tile().lse);
      zero_dp_of_sole_keys(ds, tile().lse);
    };
    if constexpr (kGeneral) {
      general_gradients(p, ds, head, draws, tile, hide, products, round_weights);
    } else if constexpr (kStreamsBias) {
      // The weights are made while dP is still on its way.
      touch_bias_fragments<Fragment>(inputs_.bias, tile().at);
      const bool is_huge = tile().has_huge_logits;
      products.wait_for_scores();
      add_biases(p, head, tile().at, [] {});
      add_bias_fragments(p, inputs_.bias, tile().at);
      if (is_huge) {
        products.wait_early();
        lower_huge_logits();
      }
      by_query<Fragment, 8>(
          tile().lse, [&](int r, int c, float lse) { p.at(r, c) = fast_exp2(p.at(r, c) - lse); });
      hide(0);
      p.pin();
      products.wait_for_both();
      by_query<Fragment, 8>(tile().delta, [&](int r, int c, float delta) {
        ds.at(r, c) = p.at(r, c) * (ds.at(r, c) - delta);
      });
      round_weights();
      const BiasTable& d_bias = tile().params.d_bias;
      if (d_bias.rows.data != nullptr) add_to_bias_fragments(ds, d_bias, tile().at);
    } else if constexpr (kFeatures == Features::kCap) {
      // The cap is taken while dP is still on its way.
      products.wait_for_scores();
      apply_tanh(p, head);
      hide(-kInfinity<float>);
      p.pin();
      products.wait_for_both();
      by_query<Fragment, Fragment::kPerRow>(tile().delta, [&](int r, int c, float delta) {
        // Saturating makes the derivative 0 where the key is hidden, and not -inf.
        ds.at(r, c) = __saturatef(tanh_derivative(p.at(r, c))) * (ds.at(r, c) - delta);
      });
      const float unit = inputs_.options.soft_cap * kLog2E;
      by_query<Fragment, Fragment::kPerRow>(tile().lse, [&](int r, int c, float lse) {
        p.at(r, c) = fast_exp2(fmaf(p.at(r, c), unit, -lse));
        ds.at(r, c) *= p.at(r, c);
      });
      round_weights();
    } else {
      // The weights are made while dP is still on its way.
      const bool is_huge = tile().has_huge_logits;
      if (is_huge) {
        products.wait_early();
        p.for_each([unit = head.unit](float& score, int, int) { score = __fmul_rn(score, unit); });
        lower_huge_logits();
      }
      const float unit = is_huge ? 1 : head.unit;
      products.wait_for_scores();
      plain_weights(p, unit, tile().lse);
      hide(0);
      p.pin();
      products.wait_for_both();
      plain_gradients(p, ds, tile().delta);
      round_weights();
    }
  }

  // The two halves of `gradients` where `is_plain`.
  template <typename Fragment>
  static JF_DEVICE void plain_weights(Fragment& p, float unit, const float* lses) {
    by_query<Fragment, Fragment::kPerRow>(lses, [&](int r, int c, float lse) {
      p.at(r, c) = fast_exp2(fmaf(p.at(r, c), unit, -lse));
    });
  }

  template <typename Fragment>
  static JF_DEVICE void plain_gradients(const Fragment& p, Fragment& ds, const float* deltas) {
    by_query<Fragment, Fragment::kPerRow>(deltas, [&](int r, int c, float delta) {
      ds.at(r, c) = p.at(r, c) * (ds.at(r, c) - delta);
    });
  }

 private:
  JF_DEVICE bool has_cap() const {
    return kFeatures == Features::kCap || (kGeneral && inputs_.options.soft_cap != 0);
  }
  JF_DEVICE bool has_biases() const { return kStreamsBias || (kGeneral && inputs_.has_biases()); }
  JF_DEVICE bool has_bias() const {
    return kFeatures == Features::kAny && inputs_.bias.rows.data != nullptr;
  }

  static JF_DEVICE float sign_of(const Head& head) { return head.unit < 0 ? -1 : head.unit; }

  static JF_DEVICE float distance_of(const TileOrigin<false>& at) {
    return at.sequence.offset + at.query() - at.key();
  }

  static JF_DEVICE float tanh_derivative(float tanh) { return fmaf(-tanh, tanh, 1); }

  template <typename Fragment>
  static JF_DEVICE void apply_tanh(Fragment& scores, const Head& head) {
    const float scale_over_cap = head.scale_over_cap;
    scores.for_each([&](float& score, int, int) { score = fast_tanh(score * scale_over_cap); });
  }

  // Both passes must round these logits alike: beside a large bias, one unit in the last place is a
  // large factor in a weight. So the product is kept out of any fused multiply-add.
  template <typename Fragment, bool kTransposed, typename FreeRegisters>
  JF_DEVICE void add_biases(Fragment& scores, const Head& head, const TileOrigin<kTransposed>& at,
                            FreeRegisters free_registers) const {
    const float unit = head.unit, slope = head.slope;
    scores.for_each([&](float& score, int, int) { score = __fmul_rn(score, unit); });
    if (kGeneral && slope != 0) add_alibi(scores, slope, at);
    if (has_bias()) {
      free_registers();
      add_bias(scores, inputs_.bias, at);
    }
  }

  template <typename Fragment, typename Describe, typename Hide, typename Products,
            typename RoundWeights>
  JF_DEVICE void general_gradients(Fragment& p, Fragment& ds, const Head& head,
                                   const DrawSource& draws, Describe tile, Hide hide,
                                   Products products, RoundWeights round_weights) const {
    const AttentionBackwardParams& params = tile().params;
    KeptEntries<4 * Fragment::kPerRow, true> kept;
    if (has_dropout()) kept = draw_kept<Fragment>(inputs_.dropout, draws, tile().at);
    const bool is_huge = tile().has_huge_logits;
    products.wait_for_both();
    if (is_huge) zero_dp_of_sole_keys(ds, tile().lse);
    if (has_dropout()) kept.zero_others(ds);
    by_query<Fragment>(tile().delta, [&](int r, int c, float delta) {
      ds.at(r, c) = inputs_.dropout.boost * ds.at(r, c) - delta;
    });
    if (has_cap()) {
      apply_tanh(p, head);
      // The cap's derivative goes straight into dS, as there are no registers to keep it in.
      if (!params.wants_bias_gradients()) {
        ds.for_each([&](float& d, int r, int c) { d *= tanh_derivative(p.at(r, c)); });
      }
    }
    const bool has_logits = has_biases() || tile().has_huge_logits;
    if (has_logits) add_biases(p, head, tile().at, [] {});
    if (tile().has_huge_logits) {
      subtract_row_maxes(p, tile().row_max);
      limit_weights(p, tile().lse);
    }
    const float unit = has_logits ? 1 : head.unit;
    by_query<Fragment>(tile().lse, [&](int r, int c, float lse) {
      p.at(r, c) = fast_exp2(fmaf(p.at(r, c), unit, -lse));
    });
    hide(0);
    p.pin();
    ds.for_each([&](float& d, int r, int c) { d *= p.at(r, c); });
    if (has_dropout()) kept.zero_others(p);
    round_weights();
    if (!params.wants_bias_gradients() || !tile().adds_gradients) return;
    if (params.d_slopes.data != nullptr) add_slope_gradient(ds, params.d_slopes, tile().at);
    if (params.d_bias.rows.data != nullptr) add_bias_gradient(ds, params.d_bias, tile().at);
  }

  const AttentionInputs& inputs_;
};

}  // namespace jax_fused
