// Sums the rounded weights on the tensor cores, in eight more columns of their product with the
// values. That costs less than a product of its own, or than widening and adding each weight.
#pragma once

#include "kernels/attention/core/online_softmax.cuh"
#include "kernels/sm90/tile.cuh"

namespace jax_fused::hopper {

inline constexpr int kRowSumColumns = 8;

// A slab in which every entry is 1/4, so that a row's four lanes get a quarter of its sum each.
template <typename T, int kRows>
struct Quarters : sm90::SharedTile<T, kRows, sm90::kSlabColumns> {
  // For `threads` threads, before the first product.
  JF_DEVICE void fill(int thread, int threads) {
    const uint32_t pair = Pack<T, 2>::pair(0.25f, 0.25f);
#pragma unroll 1
    for (int i = thread; i < sizeof(*this) / sizeof(uint4); i += threads)
      reinterpret_cast<uint4*>(this)[i] = {pair, pair, pair, pair};
    sm90::fence_shared_proxies();
  }
};

// A tile of values whose product runs on into the quarters.
template <typename T, int kRows, int kColumns>
struct ValuesAndQuarters : sm90::SharedTile<T, kRows, kColumns> {
  Quarters<T, kRows> quarters;
};

// Gives the softmax the row sums that follow the first kColumns of `sums`, and returns those
// columns.
template <int kColumns, typename T>
JF_DEVICE sm90::Accumulator<kColumns> take_row_sums(
    OnlineSoftmax<T>& softmax, const sm90::Accumulator<kColumns + kRowSumColumns>& sums) {
  sm90::Accumulator<kColumns> output;
  output.for_each([&](float& sum, int r, int c) { sum = sums.at(r, c); });
  softmax.add_rounded({sums.at(0, output.kPerRow), sums.at(1, output.kPerRow)});
  return output;
}

}  // namespace jax_fused::hopper
