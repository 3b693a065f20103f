// The softmax of a thread's two rows, as their logits arrive tile by tile (Milakov and Gimelshein,
// 2018). In base 2, for each tile:
//
//   row_max' = max(row_max, max z);  P = exp2(z - row_max')
//   row_sum' = row_sum * exp2(row_max - row_max') + sum P
//
// and the output so far is rescaled by the same exp2(row_max - row_max').
#pragma once

#include "kernels/common/fragment.cuh"
#include "kernels/common/logits.cuh"

namespace jax_fused {

// A logit that hides its key is treated like any other, as it has no weight beside a visible key.
// This says whether a row's greatest logit is such a one. The factor allows for rounding.
JF_DEVICE bool hides_row(float row_max) { return bias_hides(row_max * (1.000001f / kLog2E)); }

// A row's base-2 logit less `base`, where only a factor is still to be applied.
struct Scaled {
  float factor;

  JF_DEVICE float operator()(float score, float base, int) const {
    return fmaf(score, factor, -base);
  }
};

// What the earlier tiles' output must be multiplied by.
struct Correction {
  float factors[2];
  bool is_needed;  // by any lane of the warp

  template <typename Fragment>
  JF_DEVICE void apply(Fragment& output) const {
    output.for_each([&](float& sum, int r, int) { sum *= factors[r]; });
  }
};

// The weights are rounded to T for their product with the values.
template <typename T>
class OnlineSoftmax {
 public:
  // Rescaling the output is costly, so `row_max` is updated only when a logit passes it by more.
  // Float16 holds no larger weights, and the other types leave the rest of their range to values.
  static constexpr float kRescaleThreshold = std::is_same_v<T, f16> ? 15.875f : 56;

  // Starts with no keys, for a kernel that doesn't treat its first tile apart.
  JF_DEVICE void clear() {
    row_max_[0] = row_max_[1] = -kInfinity<float>;
    row_sum_[0] = row_sum_[1] = rounded_sum_ = 0;
  }

  // Turns scores into weights that aren't normalised. A logit is a score times `factor`, which is
  // positive. A `rescale_threshold` of 0 keeps `row_max` exact.
  template <bool kFirst, bool kMayHide, typename Fragment>
  JF_DEVICE Correction absorb(Fragment& scores, float factor, float rescale_threshold) {
    Correction correction;
    bool grew = false;
    float bases[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float tile_max = __fmul_rn(greatest_in_row(scores, r), factor);
      if (kMayHide && hides_row(tile_max)) tile_max = -kInfinity<float>;
      if constexpr (kFirst) {
        row_max_[r] = tile_max;
      } else {
        const bool grows = tile_max - row_max_[r] > rescale_threshold;
        correction.factors[r] = grows ? fast_exp2(row_max_[r] - tile_max) : 1;
        row_max_[r] = grows ? tile_max : row_max_[r];
        grew |= grows;
      }
      bases[r] = exponent_base(row_max_[r]);
    }
    rounded_sum_ = kFirst ? 0 : rounded_sum_ * of_own_row(correction.factors);
    lower_huge_logits(scores, factor, bases);
    float sums[2];
    exponentiate(scores, Scaled{factor}, bases, sums);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      row_sum_[r] = kFirst ? sums[r] : fmaf(row_sum_[r], correction.factors[r], sums[r]);
      // Forcing the sum here keeps the compiler from saving the weights in order to sum them later.
      asm volatile("" : "+f"(row_sum_[r]));
    }
    correction.is_needed = !kFirst && __any_sync(~0u, grew);
    return correction;
  }

  // For a whole warp: whether every row has seen a key, and none has huge logits.
  JF_DEVICE bool can_speculate(float factor) const {
    return __all_sync(~0u, fmaxf(fabsf(row_max_[0]), fabsf(row_max_[1])) < huge_logit(factor));
  }

  // A speculative `absorb`, which assumes that no row needs rescaling and so skips the search for
  // the maximum. The weights' sums tell whether that was so. If it was, the weights are the very
  // ones that `absorb` gives with kRescaleThreshold, so a row's results don't depend on its
  // neighbours. If not, this changes nothing and returns false.
  //
  // take(weights) comes before that is known, and may veto by returning false.
  template <typename Fragment, typename LogitLess, typename Take>
  JF_DEVICE bool speculate(const Fragment& scores, const LogitLess& logit_less, Take take) {
    constexpr float kJustUnderThreshold = std::is_same_v<T, f16> ? 57344 : 0x1p55f;
    Fragment weights = scores;
    float sums[2];
    exponentiate(weights, logit_less, row_max_, sums);
    const bool is_taken = take(weights);
    if (!__all_sync(~0u, is_taken && sums[0] + sums[1] <= kJustUnderThreshold)) return false;
    row_sum_[0] += sums[0];
    row_sum_[1] += sums[1];
    return true;
  }

  // These two are for a tile whose weights are made elsewhere, as shares of each row's greatest in
  // that tile. This one takes those logits, and leaves their weights.
  JF_DEVICE Correction absorb_tops(float (&tops)[2]) {
    const auto grows = [&](int r) { return tops[r] - row_max_[r] > kRescaleThreshold; };
    Correction correction = {{1, 1}, __any_sync(~0u, grows(0) || grows(1)) != 0};
#pragma unroll
    for (int r = 0; correction.is_needed && r < 2; ++r) {
      if (!grows(r)) continue;
      row_sum_[r] *= correction.factors[r] = fast_exp2(row_max_[r] - tops[r]);
      row_max_[r] = tops[r];
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) tops[r] = fast_exp2(tops[r] - exponent_base(row_max_[r]));
    return correction;
  }

  JF_DEVICE void add_shares(int r, float shares, float top) {
    row_sum_[r] = fmaf(shares, top, row_sum_[r]);
  }

  // For a term that all logits of row r have lacked.
  JF_DEVICE void add_to_logits(int r, float term) { row_max_[r] += term; }

  // These two keep a second sum for `exact_factor`, of the weights as their product sees them.
  // `sums` has each row's rounded weights, of this thread's columns.
  JF_DEVICE void add_rounded(float2 sums) {
    const bool is_odd = own_row() == 1;
    rounded_sum_ += (is_odd ? sums.y : sums.x) + __shfl_xor_sync(~0u, is_odd ? sums.x : sums.y, 1);
  }

  template <typename Fragment, typename Kept>
  JF_DEVICE void add_dropped(Fragment& weights, const Kept& kept) {
    float sums[2] = {};
    weights.for_each([&](float& weight, int r, int c) {
      if (!kept.has(r, c)) sums[r] += weight;
    });
    add_rounded({sums[0], sums[1]});
  }

  // Raises the maximum of row r by about `bits`, and gives the factor for the row's weights so far.
  JF_DEVICE float raise_row_max(int r, float bits) {
    const float raised = row_max_[r] + bits;
    const float factor = bits > 0 ? fast_exp2(row_max_[r] - raised) : 1;
    row_max_[r] = raised;
    row_sum_[r] *= factor;
    if (r == own_row()) rounded_sum_ *= factor;
    return factor;
  }

  // Makes NaN of the results of row r.
  JF_DEVICE void spoil(int r) { row_sum_[r] = kNan; }

  JF_DEVICE float row_max(int r) const { return row_max_[r]; }
  JF_DEVICE float own_sum(int r) const { return row_sum_[r]; }
  JF_DEVICE float row_sum(int r) const { return sum_of_row(row_sum_[r]); }

  // Gives the factor that normalises row r, 0 if it saw no key. `sink` is -inf if there is none.
  // A lagging maximum leaves a large sum, whose logarithm would lack the last bits. So unless it
  // is exact or huge, the maximum takes over all but one of the sum's powers of two.
  JF_DEVICE float finish(int r, float sink, bool is_exact, SplitLse& lse) const {
    const auto [factor, sum] = normaliser(r, row_sum(r), sink);
    const float row_max = fmaxf(row_max_[r], sink);
    const bool may_move = !is_exact && fabsf(row_max) < kHugeLogit;
    const int excess = may_move ? greater((__float_as_int(sum) >> 23) - 128, 0) : 0;
    lse = {row_max + excess, __log2f(sum * __int_as_float((127 - excess) << 23))};
    return factor;
  }

  // The same from the rounded weights. Only with this factor is the output a true mean of the
  // values, which keeps what they have in common to the last bit.
  JF_DEVICE float exact_factor(int r, float sink) const {
    // A row that is spoilt stays so.
    const float own = (r == own_row() ? rounded_sum_ : 0) + 0 * row_sum_[r];
    return normaliser(r, sum_of_row(own), sink).x;
  }

 private:
  static JF_DEVICE int own_row() { return lane_index() % 2; }
  static JF_DEVICE float of_own_row(const float (&each)[2]) {
    return own_row() ? each[1] : each[0];
  }

  // With a factor of 1 there is no product to round.
  static JF_DEVICE float huge_logit(float factor) {
    return factor == 1 ? kInfinity<float> : kHugeLogit;
  }

  // The maximum is a rounded product, and a fused multiply-add would leave that rounding in every
  // exponent. So a row whose maximum is huge has it subtracted from its rounded logits beforehand,
  // and its base becomes 0.
  template <typename Fragment>
  static JF_DEVICE void lower_huge_logits(Fragment& scores, float factor, float (&bases)[2]) {
    const float limit = huge_logit(factor);
    if (!__any_sync(~0u, fmaxf(fabsf(bases[0]), fabsf(bases[1])) > limit)) return;
    const float inverse = reciprocal(factor);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (!(fabsf(bases[r]) > limit)) continue;
#pragma unroll
      for (int c = 0; c < Fragment::kPerRow; ++c)
        scores.at(r, c) = (__fmul_rn(scores.at(r, c), factor) - bases[r]) * inverse;
      bases[r] = 0;
    }
    __syncwarp();
  }

  template <typename Fragment>
  static JF_DEVICE float greatest_in_row(const Fragment& scores, int r) {
    float maxes[2] = {scores.at(r, 0), scores.at(r, 1)};
#pragma unroll
    for (int c = 2; c < Fragment::kPerRow; ++c) maxes[c % 2] = fmaxf(maxes[c % 2], scores.at(r, c));
    return greatest_of_row(fmaxf(maxes[0], maxes[1]));
  }

  template <typename Fragment, typename LogitLess>
  static JF_DEVICE void exponentiate(Fragment& scores, const LogitLess& logit_less,
                                     const float (&bases)[2], float (&sums)[2]) {
    scores.for_each([&](float& score, int r, int c) {
      score = fast_exp2(logit_less(score, bases[r], r));
      sums[r] = c == 0 ? score : sums[r] + score;
    });
  }

  // The factor, and the sum with the sink in it.
  JF_DEVICE float2 normaliser(int r, float own, float sink) const {
    const float base = exponent_base(fmaxf(row_max_[r], sink));
    const float share = fast_exp2(row_max_[r] - base);
    const float row_sum = fmaf(own, share, fast_exp2(sink - base));
    return {row_sum == 0 ? 0 : share * reciprocal(row_sum), row_sum};
  }

  float row_max_[2];
  float row_sum_[2];  // of this thread's columns
  // Neighbouring lanes keep one row each, over the columns of both, which saves a register.
  float rounded_sum_;
};

}  // namespace jax_fused
