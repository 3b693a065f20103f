// Normalises a forward pass's output and stores it, with its remainder if that is wanted.
#pragma once

#include "kernels/attention/core/online_softmax.cuh"
#include "kernels/attention/core/params.h"
#include "kernels/attention/core/sequence.cuh"
#include "kernels/attention/core/store_rows.cuh"
#include "kernels/common/remainder.cuh"

namespace jax_fused {

// In base 2, and -inf without sinks.
JF_DEVICE float sink_of(const AttentionInputs& inputs, int batch, int head) {
  return inputs.sinks.data ? entry_of<float>(inputs.sinks, batch, head) * kLog2E
                           : -kInfinity<float>;
}

JF_DEVICE void write_lse(const Results& results, int row, SplitLse lse) {
  if (results.lse != nullptr) results.lse[row] = (lse.row_max + lse.log_sum) * (1 / kLog2E);
  if (results.split_lse != nullptr) results.split_lse[row] = lse;
}

// What a thread's two rows are multiplied by. Asking for the remainder changes no bit of the
// output, so the remainder also makes up for the difference between the two.
struct RowFactors {
  float output[2];
  float exact[2];
};

template <typename Output, Remainder kRemainder = Remainder::kIfGiven>
struct Epilogue {
  using Target = RowsTarget<Output>;

  static JF_DEVICE bool stores_remainder(const Results& results) {
    return kIsHalf<Output> &&
           (kRemainder == Remainder::kIfGiven ? results.output_remainder != nullptr
                                              : kRemainder == Remainder::kAlways);
  }

  // Whether the kernel must keep the row sums of the rounded weights. A float32 output has no
  // remainder, so it is always normalised by those sums.
  static JF_DEVICE bool sums_rounded_weights(const AttentionParams& params) {
    return !kIsHalf<Output> || stores_remainder(params);
  }

  // Applies dropout to weights that the softmax has just made.
  template <typename Softmax, typename Fragment, typename Kept>
  static JF_DEVICE void drop_weights(const AttentionParams& params, Softmax& softmax,
                                     Fragment& weights, const Kept& kept) {
    if (sums_rounded_weights(params)) softmax.add_dropped(weights, kept);
    kept.zero_others(weights);
  }

  // Sets the factors of row r, with `scale` in them, and gives its log-sum-exp.
  template <typename Softmax>
  static JF_DEVICE SplitLse finish(const AttentionParams& params, const Softmax& softmax, int r,
                                   float sink, float scale, RowFactors& factors) {
    SplitLse lse;
    factors.output[r] = softmax.finish(r, sink, params.inputs.options.exact_top, lse) * scale;
    factors.exact[r] =
        sums_rounded_weights(params) ? softmax.exact_factor(r, sink) * scale : factors.output[r];
    if (!kIsHalf<Output>) factors.output[r] = factors.exact[r];
    return lse;
  }

  template <typename Fragment>
  static JF_DEVICE void store(const Results& results, const Fragment& sums,
                              const RowFactors& factors, const Target& target) {
    if constexpr (kIsHalf<Output>) {
      if (stores_remainder(results)) {
        using Pair = Pack<Output, 2>;
        constexpr float kScale = kRemainderScale<Output>;
        const int64_t distance =
            static_cast<Output*>(results.output_remainder) - static_cast<Output*>(results.output);
        // Hiding the factors keeps the compiler from making all products before the branch.
        float factor[2] = {factors.output[0], factors.output[1]};
        if (kRemainder == Remainder::kIfGiven) asm volatile("" : "+f"(factor[0]), "+f"(factor[1]));
        return store_pairs<Fragment, 2>(target, distance, [&](int r, int c, uint32_t* words) {
          const float low = sums.at(r, c), high = sums.at(r, c + 1);
          words[0] = Pair::pair(low * factor[r], high * factor[r]);
          const float2 rounded = Pair::widened(words[0]);
          words[1] = Pair::pair(fmaf(low, factors.exact[r], -rounded.x) * kScale,
                                fmaf(high, factors.exact[r], -rounded.y) * kScale);
        });
      }
    }
    store_rows(sums, factors.output, target);
  }

  // The same place as `in_output`, in another array of the output's shape.
  static JF_DEVICE Target beside(const Results& results, Target in_output, void* array) {
    in_output.first =
        static_cast<Output*>(array) + (in_output.first - static_cast<Output*>(results.output));
    return in_output;
  }

  // For a whole warp: the output of rows that see no key.
  static JF_DEVICE void clear(const Results& results, const Target& target, int rows) {
    target.clear(rows);
    if (results.output_remainder != nullptr)
      beside(results, target, results.output_remainder).clear(rows);
  }
};

}  // namespace jax_fused
