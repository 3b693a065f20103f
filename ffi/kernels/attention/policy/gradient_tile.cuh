// What the backward pass tells a policy about one fragment of scores.
#pragma once

#include "kernels/attention/core/sequence.cuh"
#include "kernels/common/fragment.cuh"

namespace jax_fused {

enum class Pass { kForward, kBackward };

// The fragment is transposed: its rows are keys and its columns queries. The arrays have an entry
// for each column.
struct GradientTile {
  const AttentionBackwardParams& params;
  TileOrigin<true> at;
  int tile_class;
  bool is_edge;
  bool adds_gradients;   // false in a warp that repeats another's scores
  bool has_huge_logits;  // in any of the step's queries
  const float* lse;      // These three are those of a QueryStats.
  const float* delta;
  const float* row_max;
  bool is_row_max_shared = false;  // It lies in global memory otherwise.
};

// What the backward pass needs of one query. A weight is exp2(z - row_max - lse).
struct QueryStats {
  // As `lse`, this marks a query whose huge logits give one key all the weight. Its dP and delta
  // are equal but for their rounding, which a huge scale would blow up. So both count as zero.
  static constexpr uint32_t kHasSoleKey = 0x80000000;  // -0

  float row_max;  // 0 unless the logits are huge
  float lse;      // +inf for a query with no weights
  float delta;    // rowsum(O * dO) - dLSE
  bool is_huge;

  JF_DEVICE bool has_sole_key() const { return __float_as_uint(lse) == kHasSoleKey; }

  // A huge logit that is formed again may differ in its last bit, but no weight may pass 1, or
  // 2^kBoost where the log-sum-exp has been lowered to boost them all.
  template <int kBoost = 0>
  JF_DEVICE float weight_of(float logit) const {
    float exponent = logit - row_max - lse;
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(exponent) : "f"(float{kBoost}));
    return fast_exp2(exponent);
  }

  // `dot` is rowsum(O * dO). `given` counts only if the pass has a split log-sum-exp.
  static JF_DEVICE QueryStats of(const AttentionBackwardParams& params, float lse, SplitLse given,
                                 float dot, float d_lse) {
    if (lse == -kInfinity<float>) return {0, kInfinity<float>, 0, false};
    SplitLse split = {0, lse * kLog2E};
    const bool is_huge = fabsf(split.log_sum) > kHugeLogit && params.inputs.may_have_huge_logits();
    if (params.split_lse.data != nullptr && is_huge) split = given;
    if (split.log_sum != 0) return {split.row_max, split.log_sum, dot - d_lse, is_huge};
    return {split.row_max, __uint_as_float(is_huge ? kHasSoleKey : 0), (is_huge ? 0 : dot) - d_lse,
            is_huge};
  }
};

// For products that have ended already.
struct FinishedProducts {
  JF_DEVICE void wait_for_scores() const {}
  JF_DEVICE void wait_for_both() const {}
  JF_DEVICE void wait_early() const {}
};

// Calls visit(r, c, value) for each entry of a Fragment, with the value in `stats` of its query.
template <typename Fragment, int kRun = 16, typename Visit>
JF_DEVICE void by_query(const float* stats, Visit visit) {
  const float* own = stats + Fragment::column(0);
  in_runs<Fragment::kPerRow / 2, kRun / 2>([&](int pair) {
    const float2 both = *reinterpret_cast<const float2*>(own + 8 * pair);
#pragma unroll
    for (int i = 0; i < 4; ++i) visit(i / 2, 2 * pair + i % 2, i % 2 ? both.y : both.x);
  });
}

// Subtracts each row's maximum from logits that were rounded as in the forward pass.
template <typename Fragment>
JF_DEVICE void subtract_row_maxes(Fragment& logits, const float* row_maxes) {
  by_query<Fragment, 8>(row_maxes,
                        [&](int r, int c, float row_max) { logits.at(r, c) -= row_max; });
}

// After that, for huge logits: a score that is formed again may differ in its last bit, and its
// weight must not pass 1.
template <typename Fragment>
JF_DEVICE void limit_weights(Fragment& logits, const float* lses) {
  by_query<Fragment, 8>(
      lses, [&](int r, int c, float lse) { logits.at(r, c) = fminf(logits.at(r, c), lse); });
}

template <typename Fragment>
JF_DEVICE void zero_dp_of_sole_keys(Fragment& dp, const float* lses) {
  by_query<Fragment, 8>(lses, [&](int r, int c, float lse) {
    if (__float_as_uint(lse) == QueryStats::kHasSoleKey) dp.at(r, c) = 0;
  });
}

// The sum over each aligned group of `kLanes` lanes.
template <int kLanes>
JF_DEVICE float sum_across(float sum) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) sum += __shfl_xor_sync(~0u, sum, step);
  return sum;
}

// An atomic addition under a predicate, where `if` would cost a branch for each entry.
JF_DEVICE void add_if(bool condition, float* sum, float term) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p red.relaxed.gpu.global.add.f32 [%0], %1; }" ::"l"(
          sum),
      "f"(term), "r"(int{condition})
      : "memory");
}

}  // namespace jax_fused
