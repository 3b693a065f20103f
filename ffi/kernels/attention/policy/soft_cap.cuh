// The soft cap: z = cap * tanh(scale * score / cap).
#pragma once

#include "kernels/common/logits.cuh"

namespace jax_fused {

// One instruction, good to 2^-11 of its value.
JF_DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// The cap as a polynomial, for logits under half of it, as nearly all are. That spares the
// special-function unit, which the exponentials keep busy. It is good to 2^-15 of its value.
class alignas(16) SoftCapPolynomial {
 public:
  SoftCapPolynomial() = default;

  // `unit` is the cap in base 2.
  JF_DEVICE SoftCapPolynomial(float scale_over_cap, float unit) {
    // The two bounds keep the powers within float32.
    reach_ = scale_over_cap > 1024 ? 0 : fminf(0.5f * reciprocal(scale_over_cap), 16384);
    const float square = scale_over_cap * scale_over_cap, slope = scale_over_cap * unit;
    coefficients_ = {slope, -0.33206915f * slope * square, 0.11644056f * slope * square * square};
  }

  // Whether the polynomial is good for all of a thread's scores.
  template <typename Fragment>
  JF_DEVICE bool covers(const Fragment& scores) const {
    // The polynomial needs the squares anyway, and as integers three are compared at once.
    const auto square = [&](int i) { return __float_as_uint(scores.values[i] * scores.values[i]); };
    uint32_t greatest = 0;
#pragma unroll
    for (int i = 0; i < 2 * Fragment::kPerRow; i += 2)
      greatest = __vimax3_u32(greatest, square(i), square(i + 1));
    return __uint_as_float(greatest) < reach_ * reach_;
  }

  // A base-2 logit, less `base`.
  JF_DEVICE float operator()(float score, float base, int) const {
    const float square = score * score;
    return fmaf(score,
                fmaf(fmaf(coefficients_.z, square, coefficients_.y), square, coefficients_.x),
                -base);
  }

 private:
  float3 coefficients_;
  float reach_;
};

}  // namespace jax_fused
