// Some entries of one row of attention's output, over the parts of the keys seen so far.
#pragma once

#include "kernels/common/logits.cuh"
#include "kernels/common/remainder.cuh"

namespace jax_fused {

// The parts of some entries of one row, which lie `stride` rows of `size` entries apart.
template <typename In>
struct Parts {
  const void* outputs;
  const void* remainders;  // may be null
  const void* residuals;
  bool are_split;  // whether the residuals are of type SplitLse
  int64_t first_residual;
  int64_t first_entry;
  int64_t stride;
  int64_t size;
};

template <typename Real, int kWidth>
class Merged {
 public:
  // `unit` takes logits to base 2.
  JF_DEVICE explicit Merged(Real unit) : unit_(unit) {}

  // A part whose weights sum to exp(row_max) * row_sum. An empty one may hold anything. A maximum
  // passes over NaN, so a part whose logits are all NaN differs from an empty one only in its
  // sum.
  JF_DEVICE void add(Real row_max, Real row_sum, const Real (&output)[kWidth]) {
    if (!is_empty(row_max, row_sum)) add_sums(row_max, row_sum, output, row_sum);
  }

  // Several parts are asked for at once, as each would otherwise wait for the memory by itself.
  // They also share one change of the maximum, as a short kernel's time is that of its
  // instructions.
  template <int kInFlight, typename In>
  JF_DEVICE void add_parts(const Parts<In>& from, int64_t count) {
    const bool has_remainders = kIsHalf<In> && from.remainders != nullptr;
    const bool are_split = std::is_same_v<Real, float> && from.are_split;
    const int64_t entries_apart = from.stride * from.size;
    int64_t place = from.first_residual, entry = from.first_entry;
#pragma unroll 1
    for (; count > 0; count -= kInFlight) {
      const int here = lesser<int64_t>(count, kInFlight);
      Pack<In, kWidth> packs[kInFlight], remainders[kInFlight];
      Real row_maxes[kInFlight] = {};
      float log_sums[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, place += from.stride, entry += entries_apart) {
        if (i >= here) break;
        packs[i].load(static_cast<const In*>(from.outputs) + entry);
        if (has_remainders) remainders[i].load(static_cast<const In*>(from.remainders) + entry);
        if (are_split) {
          const SplitLse lse = static_cast<const SplitLse*>(from.residuals)[place];
          row_maxes[i] = lse.row_max, log_sums[i] = lse.log_sum;
        } else {
          row_maxes[i] = static_cast<const Real*>(from.residuals)[place];
        }
      }
      Real highest = -kInfinity<Real>;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        highest = i < here ? fmax(highest, row_maxes[i]) : highest;
      const Real base = raise_to(highest);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (i >= here) break;
        const Real row_sum = fast_exp2(log_sums[i]);
        const Real weight = power((row_maxes[i] - base) * unit_) * row_sum;
        const bool counts = !is_empty(row_maxes[i], row_sum);
        row_sum_ = counts ? row_sum_ + weight : row_sum_;
#pragma unroll
        for (int e = 0; e < kWidth; ++e) {
          Real output = packs[i].template as<Real>(e);
          if (kIsHalf<In>) output = with_remainder<In>(output, remainders[i].template as<Real>(e));
          sums_[e] = counts ? sums_[e] + weight * output : sums_[e];
        }
      }
    }
  }

  // Takes in what the lane at this distance in xor holds.
  JF_DEVICE void add_lane(int distance) {
    const auto other = [&](Real own) { return __shfl_xor_sync(~0u, own, distance); };
    Real sums[kWidth];
#pragma unroll
    for (int e = 0; e < kWidth; ++e) sums[e] = other(sums_[e]);
    add_sums(other(row_max_), other(row_sum_), sums, 1);
  }

  // From the entry `index` on. `remainder` may be null.
  template <typename Out>
  JF_DEVICE void store(void* to, void* remainder, int64_t index) const {
    Real output[kWidth];
    const Real factor = row_sum_ == 0 ? 0 : reciprocal(row_sum_);
#pragma unroll
    for (int e = 0; e < kWidth; ++e) output[e] = sums_[e] * factor;
    store_with_remainder<Out>(output, to, remainder, index);
  }

  // In base e.
  JF_DEVICE Real lse() const {
    return (unit_ == 1 ? row_max_ * static_cast<Real>(M_LN2) : row_max_) + log(row_sum_);
  }

  // For logits in base 2.
  JF_DEVICE SplitLse split_lse() const { return {float(row_max_), __log2f(row_sum_)}; }

 private:
  static JF_DEVICE float power(float x) { return fast_exp2(x); }
  static JF_DEVICE double power(double x) { return exp2(x); }

  static JF_DEVICE bool is_empty(Real row_max, Real row_sum) {
    return row_max == -kInfinity<Real> && row_sum == row_sum;
  }

  // Makes the maximum at least this, and returns what the exponents now count from.
  JF_DEVICE Real raise_to(Real row_max) {
    const Real higher = fmax(row_max_, row_max), base = exponent_base(higher);
    const Real factor = power((row_max_ - base) * unit_);
    row_max_ = higher;
    row_sum_ *= factor;
#pragma unroll
    for (Real& sum : sums_) sum *= factor;
    return base;
  }

  JF_DEVICE void add_sums(Real row_max, Real row_sum, const Real (&sums)[kWidth], Real factor) {
    const Real other = power((row_max - raise_to(row_max)) * unit_);
    row_sum_ += other * row_sum;
#pragma unroll
    for (int e = 0; e < kWidth; ++e) sums_[e] += other * factor * sums[e];
  }

  const Real unit_;
  Real row_max_ = -kInfinity<Real>;
  Real row_sum_ = 0;
  Real sums_[kWidth] = {};
};

}  // namespace jax_fused
