// The soft cap, ALiBi and the bias, on a fragment of scores; and the last two's gradients.
#pragma once

#include "kernels/attention/sequence.cuh"
#include "kernels/common/fragment.cuh"
#include "kernels/common/pack.cuh"

namespace jax_fused {

// Leaves tanh(scale * score / cap), good to 2^-11 of its value.
template <typename Fragment>
JF_DEVICE void squash(Fragment& scores, float scale_over_cap) {
  scores.for_each([&](float& score, int, int) {
    asm("tanh.approx.f32 %0, %1;" : "=f"(score) : "f"(score * scale_over_cap));
  });
}

// The cap as a polynomial, for logits under half of it, as nearly all are. That spares the
// special-function unit, which the exponentials keep busy. It is good to 2^-15 of its value.
class alignas(16) MildCap {
 public:
  MildCap() = default;

  // `unit` is the cap in base 2.
  JF_DEVICE MildCap(float scale_over_cap, float unit) {
    // The two bounds keep the powers within float32.
    reach_ = scale_over_cap > 1024 ? 0 : fminf(0.5f * reciprocal(scale_over_cap), 16384);
    const float square = scale_over_cap * scale_over_cap, slope = scale_over_cap * unit;
    terms_ = {slope, -0.33206915f * slope * square, 0.11644056f * slope * square * square};
  }

  // For a whole warp. `tops` are the greatest scores of a thread's rows.
  template <typename Fragment>
  JF_DEVICE bool reaches(const Fragment& scores, float2 tops) const {
    // Taken as unsigned, the greatest bits are those of the most negative score.
    uint32_t lowest[2] = {};
#pragma unroll
    for (int i = 0; i < 2 * Fragment::kPerRow; i += 2) {
      lowest[i / 2 % 2] = __vimax3_u32(lowest[i / 2 % 2], __float_as_uint(scores.values[i]),
                                       __float_as_uint(scores.values[i + 1]));
    }
    const float depth = -__uint_as_float(max(lowest[0], lowest[1]));
    return __all_sync(~0u, fmaxf(fmaxf(tops.x, tops.y), depth) < reach_);
  }

  // A base-2 logit, less `base`.
  JF_DEVICE float operator()(float score, float base) const {
    const float square = score * score;
    return fmaf(score, fmaf(fmaf(terms_.z, square, terms_.y), square, terms_.x), -base);
  }

 private:
  float3 terms_;
  float reach_;
};

// Calls visit(entry, distance): the query's position minus the key's, or its negative.
template <typename Fragment, bool kTransposed, typename Visit>
JF_DEVICE void by_distance(Fragment& fragment, const Corner<kTransposed>& at, Visit visit) {
  int first = at.row - at.column - Fragment::column(0) +
              (kTransposed ? -at.sequence.offset : at.sequence.offset);
  asm volatile("" : "+r"(first));  // or one call's distances would be kept for the next
  const float rows[2] = {static_cast<float>(first + Fragment::row(0)),
                         static_cast<float>(first + Fragment::row(1))};
  fragment.for_each(
      [&](float& entry, int r, int c) { visit(entry, rows[r] - (c / 2 * 8 + c % 2)); });
}

template <typename Element>
JF_DEVICE Element* row_in(const BiasTable& table, int batch, int head, int query) {
  return static_cast<Element*>(const_cast<void*>(table.rows.data)) +
         int64_t{table.rows.row(batch, head, lesser(query, table.height - 1))} * table.width;
}

// `key` is a multiple of the group's size.
JF_DEVICE int column_in(const BiasTable& table, int key) {
  return lesser(key, table.width - BiasTable::kGroup);
}

// Calls visit(c, address, exists) with the place of entry (0, c) of a transposed fragment, and
// whether the table has that row. Entry (1, c) is 8 further on.
template <typename Element, typename Fragment, typename Visit>
JF_DEVICE void by_table_row(const BiasTable& table, const Corner<true>& at, Visit visit) {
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
                           const Corner<kTransposed>& at) {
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

// In base 2, and 0 without ALiBi.
JF_DEVICE float slope_of(const AttentionInputs& inputs, int batch, int head) {
  return inputs.slopes.data ? entry_of<float>(inputs.slopes, batch, head) * kLog2E : 0;
}

// In base 2, and -inf without sinks.
JF_DEVICE float sink_of(const AttentionInputs& inputs, int batch, int head) {
  return inputs.sinks.data ? entry_of<float>(inputs.sinks, batch, head) * kLog2E
                           : -kInfinity<float>;
}

// Makes base-2 logits of `unit * scores` and ALiBi.
template <typename Fragment, bool kTransposed>
JF_DEVICE void scale_with_alibi(Fragment& scores, float unit, float slope,
                                const Corner<kTransposed>& at) {
  scores.for_each([&](float& score, int, int) { score = __fmul_rn(score, unit); });
  if (slope == 0) return;
  by_distance(scores, at,
              [&](float& logit, float distance) { logit = with_alibi(logit, slope, distance); });
}

// A bias that hides its key is added like any other, as it gives no weight beside a visible key.
// This says whether a row's greatest logit is such a one. The factor allows for rounding.
JF_DEVICE bool hides_row(float top) { return bias_hides(top * (1.000001f / kLog2E)); }

template <typename Fragment, bool kTransposed>
JF_DEVICE void add_bias(Fragment& logits, const BiasTable& bias, const Corner<kTransposed>& at) {
  dispatch<bf16, f16, float>(bias.rows.dtype,
                             [&](auto type) { add_bias_of<decltype(type)>(logits, bias, at); });
}

// All of the above at once.
template <typename Fragment>
JF_DEVICE void make_logits(Fragment& scores, const AttentionInputs& inputs, float scale_over_cap,
                           float unit, float slope, const Corner<false>& at) {
  if (inputs.soft_cap != 0) squash(scores, scale_over_cap);
  scale_with_alibi(scores, unit, slope, at);
  if (inputs.bias.rows.data != nullptr) add_bias(scores, inputs.bias, at);
}

// Brings a warp's 16 rows of the bias on into the L1 cache, while their scores are made.
template <typename Fragment>
JF_DEVICE void touch_bias(const BiasTable& bias, const Corner<false>& at) {
  constexpr int kColumns = 4 * Fragment::kPerRow;
  const int lane = lane_index();
  const int query = at.query() + Fragment::first_row_of_warp() + lane / 2;
  const int key = at.key() + lane % 2 * kColumns / 2;
  const auto touch = [&](auto type, int column) {
    const auto* row = row_in<decltype(type)>(bias, at.sequence.batch, at.head, query);
    asm volatile("prefetch.global.L1 [%0];" ::"l"(row + column_in(bias, column)));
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
        asm volatile("prefetch.global.L2 [%0];" ::"l"(row + key));
      }
    }
  };
  bias.rows.dtype == DType::kF32 ? prefetch(float{}) : prefetch(f16{});
}

// An atomic addition under a predicate, where `if` would cost a branch for each entry.
JF_DEVICE void add_if(bool condition, float* sum, float term) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p red.relaxed.gpu.global.add.f32 [%0], %1; }" ::"l"(
          sum),
      "f"(term), "r"(int{condition})
      : "memory");
}

// Adds a fragment of the logits' gradient to those of the bias and the slopes.
template <typename Fragment>
JF_DEVICE void add_term_gradients(Fragment& d_logits, const AttentionBackwardParams& params,
                                  const Corner<true>& at) {
  const auto across = [](float sum, int lanes) {
#pragma unroll
    for (int step = 1; step < lanes; step *= 2) sum += __shfl_xor_sync(~0u, sum, step);
    return sum;
  };
  if (params.d_slopes.data != nullptr) {
    float sum = 0;
    by_distance(d_logits, at,
                [&](float& d_logit, float distance) { sum = with_alibi(sum, d_logit, distance); });
    sum = across(sum, kWarpSize);
    float* d_slopes = static_cast<float*>(const_cast<void*>(params.d_slopes.data));
    if (lane_index() == 0)
      atomicAdd(d_slopes + params.d_slopes.row(at.sequence.batch, at.head, 0), sum);
  }
  const BiasTable& d_bias = params.d_bias;
  if (d_bias.rows.data == nullptr) return;
  if (d_bias.rows.query_stride == 0) {
    float sums[2] = {};
    d_logits.for_each([&](float& d_logit, int r, int) { sums[r] += d_logit; });
    float* row = row_in<float>(d_bias, at.sequence.batch, at.head, 0) +
                 column_in(d_bias, at.key() + Fragment::first_row_of_warp());
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float sum = across(sums[r], 4);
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
