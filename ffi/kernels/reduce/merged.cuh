// Some entries of one row of attention's output, over the parts of the keys seen so far.
#pragma once

#include "kernels/common/logits.cuh"

namespace jax_fused {

template <typename Real, int kWidth>
class Merged {
 public:
  // `unit` takes logits to base 2.
  JF_DEVICE explicit Merged(Real unit) : unit_(unit) {}

  // A part whose weights sum to exp(top) * total. An empty one may hold anything. A maximum
  // passes over NaN, so a part whose logits are all NaN differs from an empty one only in its
  // total.
  JF_DEVICE void add(Real top, Real total, const Real (&output)[kWidth]) {
    if (top != -kInfinity<Real> || total != total) add_sums(top, total, output, total);
  }

  // Takes in what the lane at this distance in xor holds.
  JF_DEVICE void add_lane(int distance) {
    const auto other = [&](Real own) { return __shfl_xor_sync(~0u, own, distance); };
    Real sums[kWidth];
#pragma unroll
    for (int e = 0; e < kWidth; ++e) sums[e] = other(sums_[e]);
    add_sums(other(top_), other(total_), sums, 1);
  }

  JF_DEVICE void finish(Real (&output)[kWidth]) const {
    const Real factor = total_ == 0 ? 0 : reciprocal(total_);
#pragma unroll
    for (int e = 0; e < kWidth; ++e) output[e] = sums_[e] * factor;
  }

  // In base e.
  JF_DEVICE Real lse() const {
    return (unit_ == 1 ? top_ * static_cast<Real>(M_LN2) : top_) + log(total_);
  }

  // For logits in base 2.
  JF_DEVICE SplitLse split_lse() const { return {float(top_), __log2f(total_)}; }

 private:
  static JF_DEVICE float power(float x) { return fast_exp2(x); }
  static JF_DEVICE double power(double x) { return exp2(x); }

  JF_DEVICE void add_sums(Real top, Real total, const Real (&sums)[kWidth], Real factor) {
    const Real higher = fmax(top_, top), base = exponent_base(higher);
    const Real own = power((top_ - base) * unit_), other = power((top - base) * unit_);
    top_ = higher;
    total_ = own * total_ + other * total;
#pragma unroll
    for (int e = 0; e < kWidth; ++e) sums_[e] = own * sums_[e] + other * factor * sums[e];
  }

  const Real unit_;
  Real top_ = -kInfinity<Real>;
  Real total_ = 0;
  Real sums_[kWidth] = {};
};

}  // namespace jax_fused
