// Streams a whole T x S bias through shared memory, for the forward pass. A slab is 128 bytes of
// each of a tile's 128 rows, so a step takes two slabs in half precision and four in float32.
#pragma once

#include "kernels/attention/core/sequence.cuh"
#include "kernels/attention/hopper/traits.h"
#include "kernels/sm80/instructions.cuh"
#include "kernels/sm90/pipeline.cuh"
#include "kernels/sm90/tile.cuh"
#include "kernels/sm90/tma.cuh"

namespace jax_fused::hopper {

inline constexpr int kBiasTile = 128;  // its rows, and its columns

// A base of a kernel's shared memory, so that it takes no room in a kernel with no slabs.
template <int kSlabs>
class BiasRing {
 public:
  using Cursor = sm90::Cursor<kSlabs>;

  JF_DEVICE void set_up_bias() { pipeline_.init(kConsumerWarps); }

  // For the producer's whole warp. The map takes all rows of the bias as one matrix. So a tile's
  // last rows may be another head's, but those belong to no query.
  JF_DEVICE void feed_bias(Cursor& at, const CUtensorMap& map, const BiasTable& bias,
                           const TileOrigin<false>& tile) {
    const int row = bias.rows.row(tile.sequence.batch, tile.head, tile.query());
    const int columns = bias.rows.dtype == DType::kF32 ? 32 : 64;
#pragma unroll 1
    for (int column = 0; column < kBiasTile; column += columns, at.advance()) {
      pipeline_.wait_empty(at);
      if (sm90::elect_one()) {
        sm90::load_box(slabs_[at.stage()], map, {tile.key() + column, row, 0, 0},
                       pipeline_.expect(at, sizeof(slabs_[0])));
      }
    }
  }

  // For a consumer, whose logits are those of the tile's rows from `row` on.
  JF_DEVICE void add_bias(sm90::Accumulator<kBiasTile>& logits, Cursor& at, DType dtype, int row) {
    dispatch<bf16, f16, float>(dtype, [&](auto type) {
      using Element = decltype(type);
      constexpr int kValues = sm90::kSlabRowBytes / sizeof(Element) / 2;  // of a thread, in a slab
#pragma unroll
      for (int first = 0; first < kBiasTile / 2; first += kValues, at.advance()) {
        pipeline_.wait_full(at);
        add_slab<Element>(logits.values + first, slabs_[at.stage()],
                          row + sm90::warp_in_group() * kWarpRows);
        pipeline_.release_after_loads(at);
      }
    });
  }

 private:
  static constexpr int kRowPieces = sm90::kSlabRowBytes / kVectorBytes;

  // The pieces of row r are permuted by xor with r % 8, as in an sm90::SharedTile.
  template <typename Element>
  static JF_DEVICE void add_slab(float* logits, const uint4 (&slab)[kBiasTile][kRowPieces],
                                 int row) {
    const uint32_t lane = lane_index();
    const auto add = [&](int i, float bias) { logits[i] = fmaf(bias, kLog2E, logits[i]); };
#pragma unroll
    for (int piece = 0; piece < kRowPieces; piece += 2) {
      if constexpr (kIsHalf<Element>) {
        const uint4 words = sm80::load_matrices<false>(
            sm90::shared_address(&slab[row + lane % 16][(piece + lane / 16) ^ lane % 8]));
        Pack<Element, 8> values;
        memcpy(&values, &words, sizeof(words));
#pragma unroll
        for (int i = 0; i < 8; ++i) add(4 * piece + i, values.template as<float>(i));
      } else {
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          const uint4& both = slab[row + lane / 4 + 8 * r][(piece + lane % 4 / 2) ^ lane / 4];
          const float2 pair = reinterpret_cast<const float2*>(&both)[lane % 2];
          add(2 * piece + 2 * r, pair.x);
          add(2 * piece + 2 * r + 1, pair.y);
        }
      }
    }
  }

  alignas(1024) uint4 slabs_[kSlabs][kBiasTile][kRowPieces];
  sm90::Pipeline<kSlabs> pipeline_;
};

template <>
class BiasRing<0> {
 public:
  struct Cursor {};
};

}  // namespace jax_fused::hopper
