// Decoding from float8 pages. Widening a whole slot in shared memory takes longer than its loading,
// and an item of up to 16 rows would then use a quarter of a warpgroup's product at the most. So
// each of the eight warps takes 16 of a step's keys past all rows, and widens them in registers.
// At the end their parts are merged by their log-sum-exps.
#pragma once

#include "kernels/attention/rows/group_rows.cuh"
#include "kernels/attention/keys/gather.cuh"
#include "kernels/reduce/merged.cuh"
#include "kernels/sm80/tile.cuh"
#include "kernels/sm90/tile.cuh"

namespace jax_fused::hopper {

// A lane reads four neighbouring float8 entries at a time, where a product expects two and two. So
// the queries and the output have their columns in that order too.
template <typename T, int kSize, typename Policy, typename Job>
class FewRows {
 public:
  static constexpr int kWarps = 8;
  static constexpr int kWarpKeys = 16;
  static constexpr int kHalf = kWarpRows / 2;  // the rows that are merged at a time

  using Slot = sm90::SharedTile<T, kWarps * kWarpKeys, kSize>;
  using Outputs = float[kWarps][kHalf][kSize];
  using Residuals = SplitLse[kWarps][kHalf];

  JF_DEVICE FewRows(const Job& job, const serving::Item& item, int warp)
      : job_(job), item_(item), warp_(warp), rows_(job, item, 0) {
    const serving::SourceRows from = serving::query_rows<T>(job, item, 0);
    const int first = lane_index() % 4 * sizeof(uint2);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int number = __shfl_sync(~0u, from.own, Scores::row(r));
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        const int at = first + piece * kPieceColumns * sizeof(T);
        const uint2 words = number >= 0 && at < from.width
                                ? __ldg(reinterpret_cast<const uint2*>(from.at(number) + at))
                                : uint2{};
        (r == 0 ? query_[piece].x : query_[piece].y) = words.x;
        (r == 0 ? query_[piece].z : query_[piece].w) = words.y;
      }
    }
  }

  // The slot is free once `release` is called.
  template <typename Release>
  JF_DEVICE void take_keys(const Slot& keys, serving::KeyBlock step, Release release) {
    Scores scores = {};
    for_each_piece<false>(keys, release, [&](int piece, uint32_t early_keys, uint32_t late_keys) {
      const uint4 words = widened<T>(early_keys, late_keys);
      sm80::multiply_add<T>(scores.values, query_[piece], words.x, words.y);
      sm80::multiply_add<T>(scores.values + 4, query_[piece], words.z, words.w);
    });
    const auto correction = rows_.absorb(scores, {step.key + warp_ * kWarpKeys, step.flags});
    if (correction.is_needed) correction.apply(output_);
    weights_ = sm80::rounded<T>(&scores)(0, 0);
  }

  template <typename Release>
  JF_DEVICE void take_values(const Slot& values, Release release) {
    for_each_piece<true>(values, release, [&](int piece, uint32_t early_keys, uint32_t late_keys) {
      // A word is two columns of one key and of the next, and a product wants the keys in pairs.
      const auto by_column = [](uint32_t word) { return __byte_perm(word, 0, 0x3120); };
      const uint4 words = widened<T>(by_column(early_keys), by_column(late_keys));
      sm80::multiply_add<T>(output_.values + 8 * piece, weights_, words.x, words.z);
      sm80::multiply_add<T>(output_.values + 8 * piece + 4, weights_, words.y, words.w);
    });
  }

  template <typename Traits>
  JF_DEVICE void spoil_if_pages_miss() {
    rows_.template spoil_if_pages_miss<Traits, Scores>();
  }

  // meet() is a barrier for all the warps.
  template <typename Meet>
  JF_DEVICE void write(Outputs& outputs, Residuals& residuals, Meet meet) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (r * kHalf >= item_.rows) break;
      SplitLse lse;
      const float factor = rows_.template finish<Scores>(r, warp_ == 0, lse);
      const int row = Scores::row(0), quad_lane = lane_index() % 4;
      meet();
      if (quad_lane == 0) residuals[warp_][row] = lse;
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        const auto entry = [&](int c) { return output_.at(r, 4 * piece + c) * factor; };
        reinterpret_cast<float4*>(outputs[warp_][row])[4 * piece + quad_lane] = {
            entry(0), entry(2), entry(1), entry(3)};
      }
      meet();
      if (r * kHalf + warp_ < item_.rows) merge_row(r * kHalf + warp_, outputs, residuals);
      __syncwarp();
    }
    meet();
  }

 private:
  using Scores = Sums<kWarpKeys>;

  static constexpr int kPieceColumns = kVectorBytes;
  static constexpr int kPieces = kSize / kPieceColumns;
  static_assert(kSize <= sm90::kSlabRowBytes && kWarps == kHalf);

  // Calls visit(piece, early_keys, late_keys) with a lane's words of its warp's 8 and 8 keys.
  template <bool kTransposed, typename Release, typename Visit>
  JF_DEVICE void for_each_piece(const Slot& slot, Release release, Visit visit) const {
    const uint32_t lane = lane_index();
    const uint32_t row = sm90::shared_address(slot.slabs[0][warp_ * kWarpKeys + lane % kWarpKeys]);
    uint4 words[kPieces / 2];
#pragma unroll
    for (int pair = 0; pair < kPieces / 2; ++pair) {
      const uint32_t piece = 2 * pair + lane / kWarpKeys;
      words[pair] = sm80::load_matrices<kTransposed>(row + (piece ^ lane % 8) * kVectorBytes);
    }
    release();
#pragma unroll
    for (int pair = 0; pair < kPieces / 2; ++pair) {
      visit(2 * pair, words[pair].x, words[pair].y);
      visit(2 * pair + 1, words[pair].z, words[pair].w);
    }
  }

  JF_DEVICE void merge_row(int own, const Outputs& outputs, const Residuals& residuals) const {
    constexpr int kWidth = 4;
    const int column = lane_index() * kWidth, size = job_.params.inputs.shape.value_size;
    if (column >= size) return;
    Merged<float, kWidth> merged(1);
#pragma unroll
    for (int part = 0; part < kWarps; ++part) {
      const SplitLse lse = residuals[part][warp_];
      const float4 x = *reinterpret_cast<const float4*>(&outputs[part][warp_][column]);
      merged.add(lse.row_max, fast_exp2(lse.log_sum), {x.x, x.y, x.z, x.w});
    }
    float output[kWidth];
    merged.finish(output);
    const int row = item_.result_row(job_, own);
    const int64_t entry = int64_t{row} * size + column;
    if (item_.is_partial()) {
      Pack<float, kWidth>::of(output).store(job_.partial_outputs + entry);
    } else {
      Pack<T, kWidth>::of(output).store(static_cast<T*>(job_.params.output) + entry);
    }
    if (column == 0) item_.write_residual(job_, row, merged.split_lse());
  }

  const Job& job_;
  const serving::Item& item_;
  const int warp_;
  serving::ItemRows<T, Policy, Job> rows_;
  uint4 query_[kPieces];
  uint4 weights_;
  Sums<kSize> output_ = {};
};

}  // namespace jax_fused::hopper
