// A bias in memory: adding it to a fragment of logits, fetching it early, and its gradient.
#pragma once

#include "kernels/attention/policy/gradient_tile.cuh"
#include "kernels/common/loads.cuh"
#include "kernels/common/pack.cuh"

namespace jax_fused {

template <typename Element>
JF_DEVICE Element* row_in(const BiasTable& table, int batch, int head, int query) {
  return static_cast<Element*>(const_cast<void*>(table.rows.data)) +
         int64_t{table.rows.row(batch, head, lesser(query, table.height - 1))} * table.width;
}

template <typename Element>
JF_DEVICE Element* entry_in(const BiasTable& table, const TileOrigin<false>& at) {
  return row_in<Element>(table, at.sequence.batch, at.head, at.query()) +
         lesser(at.key(), table.width - 1);
}

// `key` is a multiple of the group's size.
JF_DEVICE int column_in(const BiasTable& table, int key) {
  return lesser(key, table.width - BiasTable::kGroup);
}

// Calls visit(c, address, exists) with the place of entry (0, c) of a transposed fragment, and
// whether the table has that row. Entry (1, c) is 8 further on.
template <typename Element, typename Fragment, typename Visit>
JF_DEVICE void by_table_row(const BiasTable& table, const TileOrigin<true>& at, Visit visit) {
  Element* const first = row_in<Element>(table, at.sequence.batch, at.head, 0) +
                         column_in(table, at.key() + Fragment::first_row_of_warp()) +
                         lane_index() / 4;
  const int first_query = at.query() + Fragment::column(0);
  const uint32_t row_bytes = table.width * sizeof(Element);
  in_runs<Fragment::kPerRow, (Fragment::kPerRow > 16 ? 4 : 8)>([&](int c) {
    const int query = first_query + c / 2 * 8 + c % 2;
    const uint64_t offset = uint64_t{row_bytes} * uint32_t(lesser(query, table.height - 1));
    visit(c, reinterpret_cast<Element*>(reinterpret_cast<uintptr_t>(first) + offset),
          query < table.height);
  });
}

template <typename Element, typename Fragment, bool kTransposed>
JF_DEVICE void add_bias_of(Fragment& logits, const BiasTable& table,
                           const TileOrigin<kTransposed>& at) {
  const auto add = [&](int r, int c, float bias) {
    logits.at(r, c) = fmaf(bias, kLog2E, logits.at(r, c));
  };
  if constexpr (kTransposed) {
    by_table_row<const Element, Fragment>(table, at, [&](int c, const Element* address, bool) {
#pragma unroll
      for (int r = 0; r < 2; ++r) add(r, c, convert<float>(__ldg(address + 8 * r)));
    });
  } else {
    const Element* rows[Fragment::kRows];
#pragma unroll
    for (int r = 0; r < Fragment::kRows; ++r) {
      rows[r] =
          row_in<const Element>(table, at.sequence.batch, at.head, at.query() + Fragment::row(r)) +
          Fragment::column(0);
    }
    in_runs<Fragment::kRows * Fragment::kPerRow / 2, 64 / sizeof(Element)>([&](int i) {
      const int r = 2 * i / Fragment::kPerRow, c = 2 * i % Fragment::kPerRow;
      Pack<Element, 2> pair;
      pair.load(rows[r] + column_in(table, at.key() + c / 4 * BiasTable::kGroup) + c % 4 * 4);
      add(r, c, pair.template as<float>(0));
      add(r, c + 1, pair.template as<float>(1));
    });
  }
}

template <typename Fragment, bool kTransposed>
JF_DEVICE void add_bias(Fragment& logits, const BiasTable& bias,
                        const TileOrigin<kTransposed>& at) {
  dispatch<bf16, f16, float>(bias.rows.dtype,
                             [&](auto type) { add_bias_of<decltype(type)>(logits, bias, at); });
}

// Brings a warp's 16 rows of the bias into the L1 cache, while their scores are made.
template <typename Fragment>
JF_DEVICE void touch_bias(const BiasTable& bias, const TileOrigin<false>& at) {
  constexpr int kColumns = 4 * Fragment::kPerRow;
  const int lane = lane_index();
  const int query = at.query() + Fragment::first_row_of_warp() + lane / 2;
  const int key = at.key() + lane % 2 * kColumns / 2;
  const auto touch = [&](auto type, int column) {
    const auto* row = row_in<decltype(type)>(bias, at.sequence.batch, at.head, query);
    prefetch_to_l1(row + column_in(bias, column));
  };
  if (bias.rows.dtype != DType::kF32) return touch(f16{}, key);
  touch(float{}, key);
  touch(float{}, key + kColumns / 4);
}

// For a whole warp: brings a tile of the bias into the L2 cache, ahead of the threads that read it.
JF_DEVICE void prefetch_bias(const AttentionInputs& inputs, int batch, int head, Span queries,
                             Span keys) {
  const BiasTable& bias = inputs.bias;
  if (bias.rows.data == nullptr || bias.rows.query_stride == 0) return;
  const auto prefetch = [&](auto type) {
    using Element = decltype(type);
#pragma unroll 1
    for (int query = queries.begin + threadIdx.x % kWarpSize;
         query < lesser(queries.end, bias.height); query += kWarpSize) {
      const Element* row = row_in<const Element>(bias, batch, head, query);
#pragma unroll 1
      for (int key = keys.begin; key < lesser(keys.end, bias.width); key += 64 / sizeof(Element)) {
        prefetch_to_l2(row + key);
      }
    }
  };
  bias.rows.dtype == DType::kF32 ? prefetch(float{}) : prefetch(f16{});
}

template <typename Fragment>
JF_DEVICE void add_bias_gradient(Fragment& d_logits, const BiasTable& d_bias,
                                 const TileOrigin<true>& at) {
  if (d_bias.rows.query_stride == 0) {
    float sums[2] = {};
    d_logits.for_each([&](float& d_logit, int r, int) { sums[r] += d_logit; });
    float* row = row_in<float>(d_bias, at.sequence.batch, at.head, 0) +
                 column_in(d_bias, at.key() + Fragment::first_row_of_warp());
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float sum = sum_across<4>(sums[r]);
      if (lane_index() % 4 == 0) atomicAdd(row + lane_index() / 4 + 8 * r, sum);
    }
  } else {
    by_table_row<float, Fragment>(d_bias, at, [&](int c, float* address, bool exists) {
#pragma unroll
      for (int r = 0; r < 2; ++r) add_if(exists, address + 8 * r, d_logits.at(r, c));
    });
  }
}

}  // namespace jax_fused
