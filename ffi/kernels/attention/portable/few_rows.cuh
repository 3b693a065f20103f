// The main loop's state for an item of up to 16 rows, which would leave most of a larger product
// idle. Each warp takes its own part of every step's keys past all rows, with its own online
// softmax. At the end the warps' parts are merged by their log-sum-exps.
//
// The caller makes the two products, from wherever its keys lie, into `Output`.
#pragma once

#include "kernels/attention/rows/group_rows.cuh"
#include "kernels/reduce/merged.cuh"
#include "kernels/sm80/tile.cuh"

namespace jax_fused::portable {

// The parts of kRowsAtOnce rows at a time pass through shared memory.
template <typename Rows, typename Output, int kWarps, int kRowsAtOnce>
class FewRows {
  using T = typename Rows::Types::Product;
  using Job = typename Rows::Job;
  using Item = typename Rows::Tile;

  static constexpr int kSize = 4 * Output::kPerRow;

 public:
  static constexpr int kWarpKeys = Rows::kKeys / kWarps;

  using Scores = Sums<kWarpKeys>;
  using Outputs = float[kWarps][kRowsAtOnce][kSize];

  struct Notes {
    SplitLse lse[kWarps][kRowsAtOnce];
    bool is_spoilt[kWarps];
  };

  Output output = {};

  JF_DEVICE FewRows(const Job& job, const Item& item, int warp)
      : job_(job), item_(item), warp_(warp) {
    softmax_.clear();
  }

  // Turns the scores of this warp's keys in the step from `key` on into their weights.
  JF_DEVICE void weigh(Scores& scores, int key, int step_class, bool is_edge) {
    Rows::make_logits(job_, item_, 0, key + warp_ * kWarpKeys, step_class, is_edge, scores);
    const Correction correction =
        typename Rows::Policy(job_).template absorb<false>(softmax_, scores, item_.factor);
    if (correction.is_needed) correction.apply(output);
    softmax_.add_rounded(sm80::row_sums<T, kWarpKeys>(sm80::rounded<T>(&scores)));
  }

  // For all the warps, for which meet() is a barrier. Returns whether the results are spoilt.
  template <typename Meet>
  JF_DEVICE bool write(bool misses_pages, Outputs& outputs, Notes& notes, Meet meet) {
    if (misses_pages) spoil_missing<Rows>(job_, item_, 0, softmax_);
    const bool is_own_spoilt = is_spoilt(checksum(softmax_, output));
    if (lane_index() == 0) notes.is_spoilt[warp_] = is_own_spoilt;
#pragma unroll
    for (int first = 0; first < kWarpRows; first += kRowsAtOnce) {
      if (first > 0 && first >= item_.rows) break;
      meet();
#pragma unroll
      for (int r = first / 8; r < (first + kRowsAtOnce) / 8; ++r) share(r, outputs, notes);
      meet();
      merge(first, outputs, notes);
    }
    return __any_sync(~0u, notes.is_spoilt[lane_index() % kWarps]);
  }

 private:
  // Columns are permuted by xor with the row, against bank conflicts.
  static JF_DEVICE int place(int row, int column) { return column ^ row % 4 * 8; }

  JF_DEVICE void share(int r, Outputs& outputs, Notes& notes) const {
    const int row = Scores::row(r) % kRowsAtOnce;
    const float sink = warp_ == 0
                           ? Rows::sink_of(job_, item_, Rows::row_at(job_, item_, Scores::row(r)))
                           : -kInfinity<float>;
    SplitLse lse;
    softmax_.finish(r, sink, job_.params.inputs.options.exact_top, lse);
    const float factor = Rows::scaled(item_, softmax_.exact_factor(r, sink));
    if (lane_index() % 4 == 0) notes.lse[warp_][row] = lse;
    const int first = Output::column(0);
#pragma unroll
    for (int c = 0; c < Output::kPerRow; c += 2) {
      reinterpret_cast<float2&>(outputs[warp_][row][place(row, first + Output::ahead(c))]) = {
          output.at(r, c) * factor, output.at(r, c + 1) * factor};
    }
  }

  JF_DEVICE void merge(int first, const Outputs& outputs, const Notes& notes) const {
    constexpr int kWidth = 4, kPieces = kSize / kWidth;
    const Results& results = Rows::results(job_, item_);
    const int size = job_.params.inputs.shape.value_size;
    const int pieces = lesser(item_.rows - first, kRowsAtOnce) * kPieces;
#pragma unroll 1
    for (int piece = warp_ * kWarpSize + lane_index(); piece < pieces;
         piece += kWarps * kWarpSize) {
      const int own = piece / kPieces, column = piece % kPieces * kWidth;
      if (column >= size) continue;
      Merged<float, kWidth> merged(1);
#pragma unroll
      for (int part = 0; part < kWarps; ++part) {
        const SplitLse lse = notes.lse[part][own];
        const float4 x = reinterpret_cast<const float4&>(outputs[part][own][place(own, column)]);
        merged.add(lse.row_max, fast_exp2(lse.log_sum), {x.x, x.y, x.z, x.w});
      }
      const int row = Rows::result_row(job_, item_, Rows::row_at(job_, item_, first + own));
      merged.template store<typename Rows::Types::Output>(results.output, results.output_remainder,
                                                          int64_t{row} * size + column);
      if (column == 0) write_lse(results, row, merged.split_lse());
    }
    __syncwarp();
  }

  const Job& job_;
  const Item& item_;
  const int warp_;
  typename Rows::Softmax softmax_;
};

}  // namespace jax_fused::portable
