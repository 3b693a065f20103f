// The two products of a warp's 16 keys, from float8 that it widens in registers. Widening a whole
// tile in shared memory takes longer than its loading, which only many rows would earn back.
#pragma once

#include "kernels/attention/keys/gather.cuh"
#include "kernels/sm80/tile.cuh"
#include "kernels/sm90/tile.cuh"

namespace jax_fused {

// A lane reads four neighbouring float8 entries at a time, where a product expects two and two. So
// the queries and the output have their columns in that order too.
template <typename T, typename Input, int kSize>
class Float8Factors {
 public:
  struct Output : Sums<kSize> {
    static JF_DEVICE constexpr int ahead(int c) { return c / 4 * kPieceColumns + c % 4; }
    static JF_DEVICE int column(int c) { return ahead(c) + lane_index() % 4 * 4; }

    JF_DEVICE float at(int r, int c) const {
      return Sums<kSize>::at(r, c / 4 * 4 + c % 2 * 2 + c / 2 % 2);
    }
  };

  JF_DEVICE explicit Float8Factors(const SourceRows& queries) {
    const int first = lane_index() % 4 * sizeof(uint2);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int number = __shfl_sync(~0u, queries.own, Output::row(r));
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        const int at = first + piece * kPieceColumns * sizeof(T);
        const uint2 words = number >= 0 && at < queries.width
                                ? __ldg(reinterpret_cast<const uint2*>(queries.at(number) + at))
                                : uint2{};
        (r == 0 ? query_[piece].x : query_[piece].y) = as_product_type<T, Input>(words.x);
        (r == 0 ? query_[piece].z : query_[piece].w) = as_product_type<T, Input>(words.y);
      }
    }
  }

  // `rows` are the warp's own in a tile's first slab. They are free once `release` is called.
  template <typename Release>
  JF_DEVICE void add_scores(Sums<kWarpRows>& scores, const T* rows, Release release) const {
    for_each_piece<false>(rows, release, [&](int piece, uint32_t early_keys, uint32_t late_keys) {
      const uint4 words = widened<T>(early_keys, late_keys);
      sm80::multiply_add<T>(scores.values, query_[piece], words.x, words.y);
      sm80::multiply_add<T>(scores.values + 4, query_[piece], words.z, words.w);
    });
  }

  // `early` and `late` are the factors of this lane's two keys among the first and the last 8.
  template <typename Release, typename Factors = Unscaled>
  static JF_DEVICE void add_output(Output& output, uint4 weights, const T* rows, Release release,
                                   Factors early = {}, Factors late = {}) {
    for_each_piece<true>(rows, release, [&](int piece, uint32_t early_keys, uint32_t late_keys) {
      // A word is two columns of one key and of the next, and a product wants the keys in pairs.
      const auto by_column = [](uint32_t word) { return __byte_perm(word, 0, 0x3120); };
      const uint4 words = widened<T>(by_column(early_keys), by_column(late_keys), early, late);
      sm80::multiply_add<T>(output.values + 8 * piece, weights, words.x, words.z);
      sm80::multiply_add<T>(output.values + 8 * piece + 4, weights, words.y, words.w);
    });
  }

 private:
  static constexpr int kPieceColumns = kVectorBytes;
  static constexpr int kPieces = kSize / kPieceColumns;
  static_assert(kSize <= sm90::kSlabRowBytes);

  // Calls visit(piece, early_keys, late_keys) with a lane's words of the first and last 8 keys.
  template <bool kTransposed, typename Release, typename Visit>
  static JF_DEVICE void for_each_piece(const T* rows, Release release, Visit visit) {
    const uint32_t lane = lane_index();
    const uint32_t row = sm90::shared_address(rows) + lane % kWarpRows * sm90::kSlabRowBytes;
    uint4 words[kPieces / 2];
#pragma unroll
    for (int pair = 0; pair < kPieces / 2; ++pair) {
      const uint32_t piece = 2 * pair + lane / kWarpRows;
      words[pair] = sm80::load_matrices<kTransposed>(row + (piece ^ lane % 8) * kVectorBytes);
    }
    release();
#pragma unroll
    for (int pair = 0; pair < kPieces / 2; ++pair) {
      visit(2 * pair, words[pair].x, words[pair].y);
      visit(2 * pair + 1, words[pair].z, words[pair].w);
    }
  }

  uint4 query_[kPieces];
};

}  // namespace jax_fused
