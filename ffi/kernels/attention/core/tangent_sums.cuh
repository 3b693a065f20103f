// The softmax of a forward pass that also carries tangents, and where its results go. With dz the
// tangent of the logits, P the weights before they are normalised, and m the mean of dz under the
// weights so far, each key tile adds
//
//   row_sum += rowsum(P);  dO += (m - m') O + (P * (dz - m')) V + P dV;  O += P V
//
// At the end both are divided by row_sum, and dLSE = m. Keys with a common offset give dz a large
// mean, and rounding P * dz would lose all else to it.
#pragma once

#include "kernels/attention/rows/head_rows.cuh"

namespace jax_fused {

struct TangentWork : ForwardWork {
  Tangents tangents;
  // Whether each has a tangent. A main loop can't spare the registers to test the pointers.
  bool moves_query;
  bool moves_key;
  bool moves_value;
  bool moves_scores;

  template <typename T, typename Traits>
  void plan(const AttentionTangentParams& given, int blocks) {
    ForwardWork::plan<T, Traits>(given, blocks);
    tangents = given.tangents;
    moves_query = tangents.query.data != nullptr;
    moves_key = tangents.key.data != nullptr;
    moves_value = tangents.value.data != nullptr;
    moves_scores = moves_query || moves_key;
  }
};

// The sums of a thread's two rows, in the columns of `Output`. `Work` is a TangentWork.
template <typename T, typename Traits, typename Policy, typename Work, typename Output>
class TangentSums {
 public:
  using Tiles = HeadRows<ElementTypes<T>, Traits, Policy, Work>;
  using Job = typename Tiles::Job;
  using Epilogue = typename Tiles::Epilogue;
  using QueryTile = typename Tiles::QueryTile;

  Output output;
  Output d_output;

  JF_DEVICE void clear() {
    softmax_.clear();
    means_[0] = means_[1] = 0;
    output = d_output = {};
  }

  // Turns Q K^T and its tangent into P and P * (dz - m), after dropout, and corrects the sums so
  // far. `step` is the first key plus the TileClass, and `row` the fragments' first within the
  // tile.
  template <typename Scores>
  JF_DEVICE void absorb(const Job& job, const QueryTile& tile, int row, int step, Scores& scores,
                        Scores& d_scores) {
    // The index is 0. Knowing that, ptxas would keep what rare tiles read of the job in registers.
    const Policy policy((&job)[step >> 31]);
    const int key = step & ~kClassBits;
    const auto origin = [&] {
      return TileOrigin<false>{tile.sequence, tile.head, tile.row + row, key};
    };
    const float scale = policy.logits.push(scores, d_scores, tile.constants.logits, origin());
    const Span inner = policy.inner_keys(tile.constants, tile.sequence, tile.row + row,
                                         Scores::kWarps * kWarpRows);
    const bool is_edge = uniform(step & kMixedArrays || !inner.holds(key, 4 * Scores::kPerRow));
    if (is_edge || (Policy::Mask::kHasRule && step & kMixedRule)) {
      policy.finish_logits(scores, tile.constants, origin(), step, is_edge);
      // A zero weight would not keep a hidden key's NaN out of the product.
      d_scores.for_each(
          [&](float& d, int r, int c) { d = scores.at(r, c) == -kInfinity<float> ? 0 : d; });
    }
    // Large weights would narrow the range of dz for which their product fits its type.
    constexpr float kRescaleThreshold = kIsNarrow ? 0 : 14;
    Correction correction = softmax_.template absorb<false, Policy::Logits::kMayHide>(
        scores, policy.logits.factor(tile.constants.logits), kRescaleThreshold);
    float shifts[2] = {};
    d_scores.for_each([&](float& d, int r, int c) {
      const float weight = scores.at(r, c);
      // Where a rule's logit hides its key, its derivative may be NaN.
      d = Policy::Logits::kHasRule && weight == 0 ? 0 : fmaf(d, scale, -means_[r]);
      shifts[r] = fmaf(weight, d, shifts[r]);
    });
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float row_sum = softmax_.row_sum(r), sum = sum_of_row(shifts[r]);
      shifts[r] = row_sum == 0 ? 0 : sum * reciprocal(row_sum);
      means_[r] += shifts[r];
    }
    d_scores.for_each([&](float& d, int r, int c) { d = scores.at(r, c) * (d - shifts[r]); });
    if constexpr (kIsNarrow) keep_in_range(scores, d_scores, correction);
    d_output.for_each([&](float& d, int r, int c) { d = fmaf(-shifts[r], output.at(r, c), d); });
    if (correction.is_needed) {
      correction.apply(output);
      correction.apply(d_output);
    }
    if (policy.logits.has_dropout()) {
      const auto kept = draw_kept<Scores>(policy.inputs.dropout, tile.constants.draws, origin());
      Epilogue::drop_weights(job.params, softmax_, scores, kept);
      kept.zero_others(d_scores);
    }
  }

  JF_DEVICE void add_rounded(float2 sums) { softmax_.add_rounded(sums); }

  // The results of the rows from `first` on, in the columns from `column` on. Returns whether
  // the output is spoilt.
  JF_DEVICE bool write(const Job& job, const QueryTile& tile, int first, int column) {
    RowFactors factors = {};
    float sunk[2];  // what the sink's share leaves of each row's mean
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = first + Output::row(r);
      const float sink = Tiles::sink_of(tile, row);
      SplitLse lse;
      const float d_lse = means_[r] * softmax_.row_sum(r) * softmax_.finish(r, sink, true, lse);
      lse = Epilogue::finish(job.params, softmax_, r, sink, Tiles::boost(job), factors);
      sunk[r] =
          sink == -kInfinity<float> ? 0 : means_[r] * fast_exp2(sink - lse.row_max - lse.log_sum);
      if (column == 0 && threadIdx.x % 4 == 0) {
        Tiles::write_lse(job, tile, row, lse);
        write_d_lse(job, tile, row, d_lse);
      }
    }
    d_output.for_each([&](float& d, int r, int c) { d = fmaf(sunk[r], output.at(r, c), d); });
    const RowsTarget<T> target = Tiles::output_of(job, tile, first, column);
    store_rows(d_output, factors.output, Epilogue::beside(job.params, target, job.tangents.output));
    Epilogue::store(job.params, output, factors, target);
    return is_spoilt(checksum(softmax_, output));
  }

  // For a whole warp: the results of a tile that sees no key.
  static JF_DEVICE void write_empty(const Job& job, const QueryTile& tile) {
    Tiles::write_empty(job, tile);
    Epilogue::beside(job.params, Tiles::output_of(job, tile, 0), job.tangents.output)
        .clear(Traits::kQueries);
#pragma unroll 1
    for (int row = lane_index(); row < Traits::kQueries; row += kWarpSize)
      write_d_lse(job, tile, row, 0);
  }

 private:
  static constexpr bool kIsNarrow = std::is_same_v<T, f16>;

  // Where P * dz would overflow float16, raises the row's maximum until it doesn't. The weights
  // shrink with it, and are kept from going far under those of a normalised softmax.
  template <typename Scores>
  JF_DEVICE void keep_in_range(Scores& weights, Scores& products, Correction& correction) {
    constexpr float kMostBits = 15, kLeastRowSumBits = -6;
    float peaks[2] = {};
    products.for_each(
        [&](float& product, int r, int) { peaks[r] = fmaxf(peaks[r], fabsf(product)); });
    if (!__any_sync(~0u, fmaxf(peaks[0], peaks[1]) > 0x1p15f)) return;
    Correction shrinking;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float excess = __log2f(greatest_of_row(peaks[r])) - kMostBits;
      const float room = __log2f(softmax_.row_sum(r)) - kLeastRowSumBits;
      shrinking.factors[r] = softmax_.raise_row_max(r, fmaxf(fminf(excess, room), 0));
      correction.factors[r] *= shrinking.factors[r];
    }
    shrinking.apply(weights);
    shrinking.apply(products);
    correction.is_needed = true;
  }

  static JF_DEVICE void write_d_lse(const Job& job, const QueryTile& tile, int row, float d_lse) {
    if (job.tangents.lse != nullptr && tile.row + row < tile.sequence.queries.size)
      job.tangents.lse[Tiles::row_index(job, tile, row)] = d_lse;
  }

  OnlineSoftmax<T> softmax_;
  float means_[2];
};

}  // namespace jax_fused
