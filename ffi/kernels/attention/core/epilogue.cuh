// Normalises a forward pass's output and stores it, with its remainder if that is wanted.
#pragma once

#include "kernels/attention/core/online_softmax.cuh"
#include "kernels/attention/core/params.h"
#include "kernels/attention/core/store_rows.cuh"
#include "kernels/common/remainder.cuh"

namespace jax_fused {

template <typename T, Remainder kRemainder>
JF_DEVICE bool stores_remainder(const AttentionParams& params) {
  return kIsHalf<T> && (kRemainder == Remainder::kIfGiven ? params.output_remainder != nullptr
                                                          : kRemainder == Remainder::kAlways);
}

// Whether the kernel must keep the row sums of the rounded weights. A float32 output has no
// remainder, so it is always normalised by those sums.
template <typename T, Remainder kRemainder = Remainder::kIfGiven>
JF_DEVICE bool sums_rounded_weights(const AttentionParams& params) {
  return !kIsHalf<T> || stores_remainder<T, kRemainder>(params);
}

// Applies dropout to weights that the softmax has just made.
template <typename T, typename Fragment, typename Kept>
JF_DEVICE void drop_weights(const AttentionParams& params, OnlineSoftmax<T>& softmax,
                            Fragment& weights, const Kept& kept) {
  if (sums_rounded_weights<T>(params)) softmax.add_dropped(weights, kept);
  kept.zero_others(weights);
}

// What a thread's two rows are multiplied by. Asking for the remainder changes no bit of the
// output, so the remainder also makes up for the difference between the two.
struct RowFactors {
  float output[2];
  float exact[2];

  // Sets those of row r, and gives its log-sum-exp. `boost` is dropout's.
  template <Remainder kRemainder = Remainder::kIfGiven, typename T>
  JF_DEVICE SplitLse finish(const AttentionParams& params, const OnlineSoftmax<T>& softmax, int r,
                            float sink, float boost) {
    SplitLse lse;
    output[r] = softmax.finish(r, sink, lse) * boost;
    exact[r] =
        sums_rounded_weights<T, kRemainder>(params) ? softmax.exact_factor(r, sink) * boost : 0;
    if (!kIsHalf<T>) output[r] = exact[r];
    return lse;
  }
};

template <typename Params>
JF_DEVICE void write_lse(const Params& params, int row, SplitLse lse) {
  if (params.lse != nullptr) params.lse[row] = (lse.row_max + lse.log_sum) * (1 / kLog2E);
  if (params.split_lse != nullptr) params.split_lse[row] = lse;
}

// The same place as `in_output`, in another array of the output's shape.
template <typename T>
JF_DEVICE RowsTarget<T> beside_output(const AttentionParams& params, RowsTarget<T> in_output,
                                      void* array) {
  in_output.first = static_cast<T*>(array) + (in_output.first - static_cast<T*>(params.output));
  return in_output;
}

template <Remainder kRemainder = Remainder::kIfGiven, typename T, typename Fragment>
JF_DEVICE void store_output(const AttentionParams& params, const Fragment& sums,
                            const RowFactors& factors, const RowsTarget<T>& target) {
  if constexpr (kIsHalf<T>) {
    if (stores_remainder<T, kRemainder>(params)) {
      using Pair = Pack<T, 2>;
      const int64_t distance =
          static_cast<T*>(params.output_remainder) - static_cast<T*>(params.output);
      return store_pairs<Fragment, 2>(target, distance, [&](int r, int c, uint32_t* words) {
        const float low = sums.at(r, c), high = sums.at(r, c + 1);
        words[0] = Pair::pair(low * factors.output[r], high * factors.output[r]);
        const float2 rounded = Pair::widened(words[0]);
        words[1] = Pair::pair(fmaf(low, factors.exact[r], -rounded.x) * kRemainderScale<T>,
                              fmaf(high, factors.exact[r], -rounded.y) * kRemainderScale<T>);
      });
    }
  }
  store_rows(sums, factors.output, target);
}

// For a whole warp: the output of rows that see no key.
template <typename T>
JF_DEVICE void clear_output(const AttentionParams& params, const RowsTarget<T>& target, int rows) {
  target.clear(rows);
  if (params.output_remainder != nullptr)
    beside_output(params, target, params.output_remainder).clear(rows);
}

}  // namespace jax_fused
