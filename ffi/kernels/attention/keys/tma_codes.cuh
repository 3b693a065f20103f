// Tiles in 8 bits (core/codes.h): their loading, and their products.
#pragma once

#include "kernels/attention/core/codes.h"
#include "kernels/attention/hopper/row_sum_columns.cuh"
#include "kernels/attention/keys/tma_rows.cuh"
#include "kernels/common/float8.cuh"

namespace jax_fused::hopper {

// Two codes take the place of one half-precision entry, for the TMA and for the tensor cores.
template <int kRows>
using CodePairs = sm90::SharedTile<uint16_t, kRows, kCodeTile / 2>;

template <int kRows>
struct QueryCodes : CodePairs<kRows> {
  static constexpr int kPlanes = QuantizedParams::kQueryPlanes;

  // A thread's two rows lie 8 apart. Here they lie side by side, so that one load brings both.
  alignas(8) float factors[kPlanes][kRows];

  static JF_DEVICE int place(uint32_t row) { return row / 16 * 16 + row % 8 * 2 + row / 8 % 2; }

  // These two are for a warpgroup's rows from `first` on.
  JF_DEVICE float2 units(int first) const { return own(factors[0] + first); }
  JF_DEVICE float2 offsets(int first) const { return own(factors[1] + first); }

 private:
  static JF_DEVICE float2 own(const float* rows) {
    return reinterpret_cast<const float2*>(rows)[sm90::warp_in_group() * 8 + lane_index() / 4];
  }
};

struct TmaQueryCodes : TmaRows {
  const float* factors;
  int heads;
  int tokens;

  // That of TmaRows, with the factors. Those beyond a length are zeros.
  template <bool kBanded, typename Pipeline, int kRows, int kStages>
  JF_DEVICE void feed(Pipeline& pipeline, sm90::Cursor<kStages>& at,
                      QueryCodes<kRows> (&tiles)[kStages], const RowsPlace& place) const {
    using Tile = QueryCodes<kRows>;
    const int lane = lane_index(), live = place.length - place.row - lane;
    const float* from = factors +
                        int64_t{place.batch * heads + place.head} * Tile::kPlanes * tokens +
                        (place.start + place.row + lane);
    pipeline.wait_empty(at);
#pragma unroll
    for (int plane = 0; plane < Tile::kPlanes; ++plane, from += tokens) {
      float* const to = tiles[at.stage()].factors[plane] + Tile::place(lane);
#pragma unroll
      for (int row = 0; row < kRows; row += kWarpSize)
        sm80::start_copy(to + row, from + row, row < live);
    }
    pipeline.full(at).await_copies();
    __syncwarp();
    TmaRows::feed<kBanded>(pipeline, at, tiles, place);
  }
};

// The keys or the values of a CodeTile, in shared memory.
template <typename Codes>
struct alignas(1024) SharedCodes : Codes {
  JF_DEVICE uint64_t descriptor(int k) const {
    return reinterpret_cast<const CodePairs<kCodeTile>*>(this)->rows_from(0).descriptor(k / 2);
  }
};

// Eight more channels give the sums of the weights. Each is 1 for sixteen keys and 0 for the
// others, as a float8 product drops what lies 14 bits below its greatest term.
struct ValueCodes : SharedCodes<CodeRows> {
  static constexpr int kPieces = kCodeTile / sizeof(uint4);

  alignas(1024) uint4 summing[kRowSumColumns][kPieces];

  // For `threads` threads, before the first product. The swizzle puts piece n of row n first.
  JF_DEVICE void fill_summing(int thread, int threads) {
#pragma unroll 1
    for (int i = thread; i < kRowSumColumns * kPieces; i += threads) {
      const uint32_t word = i % kPieces == 0 ? four_as_float8(1, 1, 1, 1) : 0;
      summing[i / kPieces][i % kPieces] = {word, word, word, word};
    }
    sm90::fence_shared_proxies();
  }
};

// It stands in for a TmaRows.
template <typename Codes>
struct TmaCodes {
  const char* first;  // the first tile's
  int heads;
  int slots;

  template <typename Tiles>
  JF_DEVICE void clear(Tiles&, int, int) const {}

  template <bool kBanded, typename Pipeline, typename Tile, int kStages, typename... Note>
  JF_DEVICE void feed(Pipeline& pipeline, sm90::Cursor<kStages>& at, Tile (&tiles)[kStages],
                      const RowsPlace& place, Note... note) const {
    const int slot = first_slot(place.start, place.sequence, kCodeTile) + place.row / kCodeTile;
    const int64_t tile = int64_t{place.batch * heads + place.head} * slots + slot;
    pipeline.wait_empty(at);
    if (sm90::elect_one()) {
      (note(at.stage()), ...);
      sm90::load_bytes(&tiles[at.stage()], first + tile * sizeof(CodeTile), sizeof(Codes),
                       pipeline.expect(at, sizeof(Codes)));
    }
    at.advance();
  }
};

using CodeScores = sm90::Accumulator<kCodeTile>;
using CodeOutput = sm90::Accumulator<kCodeTile + kRowSumColumns>;

// The sums of the codes' products, for a warpgroup's queries from `row` on.
class CodeSums {
 public:
  template <typename Queries>
  JF_DEVICE void start(const Queries& queries, int row, const SharedCodes<KeyCodes>& keys) {
    sm90::begin_products();
#pragma unroll
    for (int k = 0; k < kCodeTile; k += 32)
      sm90::multiply_int8(sums_, queries.rows_from(row).descriptor(k / 2), keys.descriptor(k),
                          k > 0);
    sm90::commit_products();
  }

  JF_DEVICE void pin() {
#pragma unroll
    for (int& sum : sums_) asm volatile("" : "+r"(sum)::"memory");
  }

  // Of this thread's columns. Integers are compared three at a time.
  JF_DEVICE float greatest(int r) const {
    int tops[2] = {at(r, 0), at(r, 1)};
#pragma unroll
    for (int c = 2; c < CodeScores::kPerRow; ++c) tops[c % 2] = greater(tops[c % 2], at(r, c));
    return greater(tops[0], tops[1]);
  }

  JF_DEVICE CodeScores as_floats() const {
    CodeScores scores;
    scores.for_each([&](float& score, int r, int c) { score = at(r, c); });
    return scores;
  }

  JF_DEVICE CodeScores times_units(const KeyCodes& keys) const {
    const auto* const of_keys = reinterpret_cast<const float4*>(keys.units) + lane_index() % 4;
    CodeScores scores;
    float4 four;
    scores.for_each([&](float& score, int r, int c) {
      if (r == 0 && c % 4 == 0) four = of_keys[c];
      const float units[] = {four.x, four.y, four.z, four.w};
      score = at(r, c) * units[c % 4];
    });
    return scores;
  }

 private:
  JF_DEVICE int at(int r, int c) const { return sums_[c / 2 * 4 + 2 * r + c % 2]; }

  int sums_[kCodeTile / 2];
};

// Weights in float8, as a left factor whose keys are in the order of `place_of_key`.
//
// A float8's bits, read as an integer, rise by 8 as it doubles. So a weight's bits are a rounded
// multiple of its logit, and need no exponential (Schraudolph, 1999). That takes a weight's mean
// error from 2.7% to 3.1%. At the greatest float8, 448, the shortcut has its mean factor, so the
// errors cancel among many keys and a row's greatest weight has none.
class WeightCodes {
 public:
  static constexpr float kLog2OfTop = 8.807354922f;  // of kLargestFloat8

  // A base-2 logit is a score times its row's unit. `tops` are the rows' greatest scores.
  JF_DEVICE void assign(const CodeScores& scores, const float (&units)[2], const float (&tops)[2]) {
    constexpr float kBitsOfTop = 126, kBitsOfDoubling = 8;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const int r = i % 2;
      const float factor = kBitsOfDoubling * units[r], first = fmaf(-tops[r], factor, kBitsOfTop);
      const auto at = [&](int c) {
        return __float2int_rn(fmaf(scores.at(r, i / 2 * 4 + c), factor, first));
      };
      // What is negative or NaN becomes 0.
      asm volatile(
          "{ .reg .b32 high; cvt.pack.sat.u8.s32.b32 high, %4, %3, 0; "
          "cvt.pack.sat.u8.s32.b32 %0, %2, %1, high; }"
          : "=r"(words_[i])
          : "r"(at(0)), "r"(at(1)), "r"(at(2)), "r"(at(3)));
    }
  }

  JF_DEVICE void start_product(CodeOutput& output, const ValueCodes& values) {
    sm90::begin_products();
#pragma unroll
    for (int k = 0; k < kCodeTile; k += 32)
      sm90::multiply_float8(output.values, words_ + k / 8, values.descriptor(k), k > 0);
    sm90::commit_products();
  }

 private:
  static constexpr int kWords = kCodeTile / 8;

  uint32_t words_[kWords];
};

}  // namespace jax_fused::hopper
