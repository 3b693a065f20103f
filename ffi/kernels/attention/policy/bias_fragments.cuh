// A bias and its gradient in the order of the backward pass's registers, so that a warp reads and
// adds to neighbouring addresses, four entries for each lane at a time.
//
// The table is transposed: its height counts keys and its width queries, both in multiples of 16.
// Each 16 of its rows are pieces of 8 queries, and each piece is the 32 lanes' four values of Sums.
// bias_order.cu makes this layout.
#pragma once

#include "kernels/attention/policy/bias.cuh"
#include "kernels/common/loads.cuh"

namespace jax_fused {

// A lane's values in the pieces of a transposed fragment.
template <typename Fragment>
class BiasPieces {
 public:
  static constexpr int kCount = Fragment::kPerRow / 2;

  JF_DEVICE BiasPieces(const BiasTable& table, const TileOrigin<true>& at)
      : entry_bytes_(table.rows.dtype == DType::kF32 ? 4 : 2) {
    const int key = at.key() + Fragment::first_row_of_warp();
    const int64_t entry = int64_t{table.rows.row(at.sequence.batch, at.head, key)} * table.width +
                          (int64_t{at.query()} * kWarpRows + 4 * lane_index());
    first_ = static_cast<char*>(const_cast<void*>(table.rows.data)) + entry * entry_bytes_;
    existing_ = key < table.height ? (table.width - at.query()) / kQueries : 0;
  }

  JF_DEVICE bool exists(int piece) const { return piece < existing_; }
  JF_DEVICE void* at(int piece) const { return first_ + piece * kEntries * entry_bytes_; }

  // The same where the type is known, which makes the offset a constant.
  template <typename Element>
  JF_DEVICE Element* at(int piece) const {
    return reinterpret_cast<Element*>(first_) + piece * kEntries;
  }

 private:
  static constexpr int kQueries = 8;
  static constexpr int kEntries = kQueries * kWarpRows;

  const int entry_bytes_;
  char* first_;
  int existing_;
};

// Brings a warp's pieces into the L1 cache, while their scores are made.
template <typename Fragment>
JF_DEVICE void touch_bias_fragments(const BiasTable& bias, const TileOrigin<true>& at) {
  const BiasPieces<Fragment> pieces(bias, at);
#pragma unroll
  for (int piece = 0; piece < BiasPieces<Fragment>::kCount; ++piece) {
    if (pieces.exists(piece)) prefetch_to_l1(pieces.at(piece));
  }
}

template <typename Fragment>
JF_DEVICE void add_bias_fragments(Fragment& logits, const BiasTable& bias,
                                  const TileOrigin<true>& at) {
  using Pieces = BiasPieces<Fragment>;
  const Pieces pieces(bias, at);
  dispatch<bf16, f16, float>(bias.rows.dtype, [&](auto type) {
    using Element = decltype(type);
    in_runs<Pieces::kCount, (kIsHalf<Element> ? 8 : 2)>([&](int piece) {
      Pack<Element, 4> values = {};
      if (pieces.exists(piece)) values.load(pieces.template at<Element>(piece));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& logit = logits.values[4 * piece + i];
        logit = fmaf(values.template as<float>(i), kLog2E, logit);
      }
    });
  });
}

// Only GPUs from sm_90 on add vectors.
template <typename Fragment>
JF_DEVICE void add_to_bias_fragments(const Fragment& d_logits, const BiasTable& d_bias,
                                     const TileOrigin<true>& at) {
  using Pieces = BiasPieces<Fragment>;
  const Pieces pieces(d_bias, at);
#pragma unroll
  for (int piece = 0; piece < Pieces::kCount; ++piece) {
    const float* const terms = d_logits.values + 4 * piece;
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %5, 0;"
        "@p red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4}; }" ::"l"(
            pieces.template at<float>(piece)),
        "f"(terms[0]), "f"(terms[1]), "f"(terms[2]), "f"(terms[3]), "r"(int{pieces.exists(piece)})
        : "memory");
  }
}

}  // namespace jax_fused
