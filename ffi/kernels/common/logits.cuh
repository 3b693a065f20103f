// The arithmetic of logits and their softmax.
#pragma once

#include "kernels/common/dtype.cuh"
#include "kernels/common/logits.h"

namespace jax_fused {

inline constexpr float kLog2E = 1.4426950408889634f;

// Beyond this size, the last bit of a base-2 logit would show in its weight.
inline constexpr float kHugeLogit = 1024;

// One instruction, good to 2 ulp; what would be subnormal is 0.
JF_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

JF_DEVICE float exponential(float x) { return fast_exp2(x * kLog2E); }
JF_DEVICE double exponential(double x) { return exp(x); }

JF_DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));  // good to 1 ulp
  return x;
}
JF_DEVICE double reciprocal(double x) { return 1 / x; }

JF_DEVICE float larger_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// `ahead` is the query's position minus the key's.
template <typename Real>
JF_DEVICE Real with_alibi(Real logit, Real slope, Real ahead) {
  return logit - slope * abs(ahead);
}

// What to subtract from logits whose maximum is `row_max`: -inf - -inf would be NaN.
template <typename Real>
JF_DEVICE Real exponent_base(Real row_max) {
  return row_max == -kInfinity<Real> ? 0 : row_max;
}

}  // namespace jax_fused
