// The main loop's state for an item of up to 16 rows, which would leave most of a larger product
// idle. Each warp takes its own part of every step's keys past all rows, with its own online
// softmax. At the end the warps' parts are merged by their log-sum-exps.
//
// The caller makes the two products, from wherever its keys lie, into `Output`.
#pragma once

#include "kernels/attention/rows/group_rows.cuh"
#include "kernels/reduce/merged.cuh"
#include "kernels/sm80/tile.cuh"
#include "kernels/sm90/cluster.cuh"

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
    SplitLse merged[kRowsAtOnce];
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
  // With `keeps_them`, the results stay in shared memory for `write_with_cluster`.
  template <typename Meet>
  JF_DEVICE bool write(bool misses_pages, Outputs& outputs, Notes& notes, Meet meet,
                       bool keeps_them = false) {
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
      merge(first, outputs, notes, keeps_them);
    }
    return __any_sync(~0u, notes.is_spoilt[lane_index() % kWarps]);
  }

  // For all threads of a cluster of so many blocks, each of which has kept its part of the results.
  // Returns whether any of those is spoilt.
  JF_DEVICE bool write_with_cluster(int blocks, const Outputs& outputs, const Notes& notes) const {
    static_assert(kRowsAtOnce == kWarpRows && kMostClusteredSplits * kWarps <= kWarpSize);
    sm90::arrive_in_cluster();
    sm90::wait_for_cluster();
    const int lane = lane_index();
    const bool is_spoilt =
        lane < blocks * kWarps && sm90::of_block(notes, lane / kWarps).is_spoilt[lane % kWarps];
    const int thread = (warp_ * blocks + sm90::block_in_cluster()) * kWarpSize + lane;
    for_each_piece(0, thread, blocks * kWarps * kWarpSize, [&](int row, int column) {
      SplitLse lses[kMostClusteredSplits];
      float4 pieces[kMostClusteredSplits];
#pragma unroll
      for (int block = 0; block < kMostClusteredSplits; ++block) {
        lses[block] = sm90::of_block(notes.merged[row], lesser(block, blocks - 1));
        pieces[block] =
            sm90::of_block(piece_at(outputs, 0, row, column), lesser(block, blocks - 1));
      }
      Piece merged(1);
#pragma unroll
      for (int block = 0; block < kMostClusteredSplits; ++block) {
        if (block < blocks) add(merged, lses[block], pieces[block]);
      }
      store(merged, row, column);
    });
    const bool is_any_spoilt = __any_sync(~0u, is_spoilt);
    // A block's memory must outlive the others' reads.
    sm90::arrive_in_cluster();
    sm90::wait_for_cluster();
    return is_any_spoilt;
  }

 private:
  static constexpr int kWidth = 4;

  using Piece = Merged<float, kWidth>;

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

  static JF_DEVICE const float4& piece_at(const Outputs& outputs, int part, int row, int column) {
    return reinterpret_cast<const float4&>(outputs[part][row][place(row, column)]);
  }

  static JF_DEVICE void add(Piece& merged, SplitLse lse, float4 x) {
    merged.add(lse.row_max, fast_exp2(lse.log_sum), {x.x, x.y, x.z, x.w});
  }

  // Calls visit(row, column) for this thread's share of the rows from `first` on, counted from
  // that.
  template <typename Visit>
  JF_DEVICE void for_each_piece(int first, int thread, int threads, Visit visit) const {
    constexpr int kPieces = kSize / kWidth;
    const int pieces = lesser(item_.rows - first, kRowsAtOnce) * kPieces;
#pragma unroll 1
    for (int piece = thread; piece < pieces; piece += threads) {
      const int column = piece % kPieces * kWidth;
      if (column < job_.params.inputs.shape.value_size) visit(piece / kPieces, column);
    }
    __syncwarp();
  }

  JF_DEVICE void store(const Piece& merged, int own, int column) const {
    const Results& results = Rows::results(job_, item_);
    const int row = Rows::result_row(job_, item_, Rows::row_at(job_, item_, own));
    merged.template store<typename Rows::Types::Output>(
        results.output, results.output_remainder,
        int64_t{row} * job_.params.inputs.shape.value_size + column);
    if (column == 0) write_lse(results, row, merged.split_lse());
  }

  JF_DEVICE void merge(int first, Outputs& outputs, Notes& notes, bool keeps_them) const {
    for_each_piece(first, warp_ * kWarpSize + lane_index(), kWarps * kWarpSize,
                   [&](int row, int column) {
                     Piece merged(1);
#pragma unroll
                     for (int part = 0; part < kWarps; ++part)
                       add(merged, notes.lse[part][row], piece_at(outputs, part, row, column));
                     if (!keeps_them) return store(merged, first + row, column);
                     merged.template store<float>(outputs[0][row], nullptr, place(row, column));
                     if (column == 0) notes.merged[row] = merged.split_lse();
                   });
  }

  const Job& job_;
  const Item& item_;
  const int warp_;
  typename Rows::Softmax softmax_;
};

}  // namespace jax_fused::portable
