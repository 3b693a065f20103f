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
    if (row_max != -kInfinity<Real> || row_sum != row_sum)
      add_sums(row_max, row_sum, output, row_sum);
  }

  // Several parts are asked for at once, as each would otherwise wait for the memory by itself.
  template <int kInFlight, typename In>
  JF_DEVICE void add_parts(const Parts<In>& from, int64_t count) {
#pragma unroll 1
    for (int64_t done = 0; done < count; done += kInFlight) {
      Pack<In, kWidth> packs[kInFlight], remainders[kInFlight];
      Real row_maxes[kInFlight];
      float log_sums[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        row_maxes[i] = -kInfinity<Real>;
        if (done + i >= count) continue;
        const int64_t down = (done + i) * from.stride, place = from.first_residual + down;
        const int64_t entry = from.first_entry + down * from.size;
        packs[i].load(static_cast<const In*>(from.outputs) + entry);
        if (kIsHalf<In> && from.remainders != nullptr)
          remainders[i].load(static_cast<const In*>(from.remainders) + entry);
        if (std::is_same_v<Real, float> && from.are_split) {
          const SplitLse lse = static_cast<const SplitLse*>(from.residuals)[place];
          row_maxes[i] = lse.row_max, log_sums[i] = lse.log_sum;
        } else {
          row_maxes[i] = static_cast<const Real*>(from.residuals)[place];
        }
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        Real output[kWidth];
#pragma unroll
        for (int e = 0; e < kWidth; ++e) {
          output[e] = packs[i].template as<Real>(e);
          if (kIsHalf<In>)
            output[e] = with_remainder<In>(output[e], remainders[i].template as<Real>(e));
        }
        add(row_maxes[i], fast_exp2(log_sums[i]), output);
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

  JF_DEVICE void add_sums(Real row_max, Real row_sum, const Real (&sums)[kWidth], Real factor) {
    const Real higher = fmax(row_max_, row_max), base = exponent_base(higher);
    const Real own = power((row_max_ - base) * unit_), other = power((row_max - base) * unit_);
    row_max_ = higher;
    row_sum_ = own * row_sum_ + other * row_sum;
#pragma unroll
    for (int e = 0; e < kWidth; ++e) sums_[e] = own * sums_[e] + other * factor * sums[e];
  }

  const Real unit_;
  Real row_max_ = -kInfinity<Real>;
  Real row_sum_ = 0;
  Real sums_[kWidth] = {};
};

}  // namespace jax_fused
