// A row depends only on the keys and values that it sees.
//
// A main loop multiplies hidden values too, by weights of zero, and adds a hiding bias to a hidden
// key's score. Neither stops a NaN. That can't be avoided cheaply, but it can be noticed. So a warp
// whose results aren't all finite makes them again, slowly, straight from global memory.
#pragma once

#include "kernels/attention/keys/key_place.cuh"
#include "kernels/attention/policy/policy.cuh"
#include "kernels/sm80/tile.cuh"

namespace jax_fused {

// Finite unless something has spoilt the output's first `width` columns. One of a thread's rows
// will do, as a value enters the product of every row.
template <typename Softmax, typename Output>
JF_DEVICE float checksum(const Softmax& softmax, const Output& output, int width = 1 << 16) {
  float sums[2] = {softmax.own_sum(0), softmax.own_sum(1)};
#pragma unroll
  for (int c = 0; c < Output::kPerRow; ++c) {
    if (c / 2 * 8 < width) sums[c % 2] += output.at(0, c);
  }
  return sums[0] + sums[1];
}

JF_DEVICE bool is_finite(float x) { return fabsf(x) < kInfinity<float>; }

// For a whole warp, given its lanes' checksums.
JF_DEVICE bool is_spoilt(float x) { return __builtin_expect(__any_sync(~0u, !is_finite(x)), 0); }

// The columns that are made again at a time. More would be faster, but lengthen every kernel.
inline constexpr int kCarefulColumns = 32;

template <typename Rows, int kGroupWarps>
class CarefulRows {
  using Input = typename Rows::Types::Input;
  using T = Input;  // A kernel's products may have less range, and have spoilt the rows by that.
  using Scores = Sums<kWarpRows, kGroupWarps>;
  using Output = Sums<kCarefulColumns, kGroupWarps>;

 public:
  const typename Rows::Job& job;
  const typename Rows::Tile& tile;
  const int first;
  const int column;

  JF_DEVICE void run() const {
    typename Rows::Softmax softmax;
    softmax.clear();
    Output output = {};
    StepWalker walker = Rows::walk(tile);
    int step = 0;
    // Once all rows have seen a NaN, as in a model that has diverged, nothing can change them.
#pragma unroll 1
    for (int part = 0; !__all_sync(~0u, isnan(softmax.row_sum(0)) & isnan(softmax.row_sum(1)));
         part = (part + kWarpRows) % Rows::kKeys) {
      if (part == 0 && (step = Rows::next_step(job, tile, walker)) == 0) break;
      __syncwarp();  // Without it, the tile's whole description would be held in registers.
      take_keys(step + part, softmax, output);
    }
    // No weight was rounded. Each of a row's four lanes adds its share.
    softmax.add_rounded({softmax.row_sum(0) / 4, softmax.row_sum(1) / 4});
    Rows::write(job, tile, first, column, softmax, output);
  }

 private:
  JF_DEVICE const AttentionInputs& inputs() const { return job.params.inputs; }

  // Two entries of a row, as the tensor cores would take them.
  static JF_DEVICE float2 pair_at(const SourceRows& rows, int number, int at, bool is_float8) {
    at *= is_float8 ? 1 : sizeof(Input);
    if (number < 0 || at >= rows.width) return {};
    const void* const address = rows.at(number) + at;
    if constexpr (kIsHalf<Input>) {
      if (!is_float8) return Pack<Input, 2>::widened(__ldg(static_cast<const uint32_t*>(address)));
      const float2 pair = float8_pair<false>(__ldg(static_cast<const uint16_t*>(address)));
      const float scale = rows.scale(number);
      return {pair.x * scale, pair.y * scale};
    } else {
      const float2 pair = __ldg(static_cast<const float2*>(address));
      return {sm80::as_multiplied(pair.x), sm80::as_multiplied(pair.y)};
    }
  }

  // A factor of 16 rows, with the 8 columns from `at` on and zeros for any others.
  static JF_DEVICE uint4 factor_at(const SourceRows& rows, int at, bool is_float8) {
    Sums<kWarpRows> entries = {};
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int number = __shfl_sync(~0u, rows.own, entries.row(r));
      const float2 pair = pair_at(rows, number, at + entries.column(0), is_float8);
      entries.at(r, 0) = pair.x, entries.at(r, 1) = pair.y;
    }
    return sm80::rounded<T>(&entries)(0, 0);
  }

  JF_DEVICE Scores scores_of(const SourceRows& keys) const {
    const SourceRows queries = Rows::queries(job, tile, first + Scores::first_row_of_warp());
    Scores scores = {};
#pragma unroll 1
    for (int at = 0; at < inputs().shape.head_size; at += 8) {
      const uint4 left = factor_at(queries, at, false);
      const uint4 right = factor_at(keys, at, Rows::Place::is_float8(inputs()));
      sm80::multiply_add<T>(scores.values, left, right.x, right.z);
      sm80::multiply_add<T>(scores.values + 4, left, right.y, right.w);
    }
    return scores;
  }

  // The 16 keys of `step`.
  JF_DEVICE void take_keys(int step, typename Rows::Softmax& softmax, Output& output) const {
    const int key = step & ~kClassBits;
    const KeySource source = Rows::keys(job, tile);
    const typename Rows::Place place(inputs(), source,
                                     Rows::position(job, tile, key + lane_index() % kWarpRows));
    const uint32_t missing = __ballot_sync(~0u, place.is_missing(inputs()));
    Scores logits[1] = {scores_of(place.template rows<false>(inputs(), source))};
    Scores& weights = logits[0];
    // The policy says what it hides of finite scores, and only the others' NaN comes back.
    uint32_t spoilt = 0, hidden = 0;
    weights.for_each([&](float& score, int r, int c) {
      if (is_finite(score) && !(missing >> Scores::column(c) & 1)) return;
      spoilt |= 1 << (4 * r + c);
      score = 0;
    });
    Rows::make_logits(job, tile, first, step, logits);
    weights.for_each([&](float& logit, int r, int c) {
      const bool is_hidden = hides_row(logit);
      hidden |= is_hidden << (4 * r + c);
      logit = is_hidden ? -kInfinity<float> : spoilt >> (4 * r + c) & 1 ? kNan : logit;
    });
    softmax.template absorb<false, false>(weights, Rows::factor(job, tile), 0).apply(output);
    if constexpr (Rows::kMayDrop) {
      if (typename Rows::Policy(job).logits.has_dropout())
        Rows::template draw<Scores>(job, tile, first, key).zero_others(weights);
    }
    // A negative weight marks a hidden key.
    weights.for_each([&](float& weight, int r, int c) {
      if (hidden >> (4 * r + c) & 1) weight = -1;
    });
    add_values(weights, place.template rows<true>(inputs(), source), output);
  }

  JF_DEVICE void add_values(const Scores& weights, const SourceRows& values, Output& output) const {
#pragma unroll 1
    for (int key = 0; key < kWarpRows; ++key) {
      const int number = __shfl_sync(~0u, values.own, key);
      const auto weight_in = [&](int r) {
        const auto of = [&](int c) { return key % 2 ? weights.at(r, c + 1) : weights.at(r, c); };
        return __shfl_sync(~0u, key < 8 ? of(0) : of(2), key % 8 / 2, 4);
      };
      const float weight[2] = {weight_in(0), weight_in(1)};
#pragma unroll
      for (int c = 0; c < Output::kPerRow; c += 2) {
        const float2 pair =
            pair_at(values, number, column + Output::column(c), Rows::Place::is_float8(inputs()));
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          if (weight[r] < 0) continue;
          output.at(r, c) += weight[r] * pair.x;
          output.at(r, c + 1) += weight[r] * pair.y;
        }
      }
    }
  }
};

// For a whole warp: makes `count` columns from `column` on again, of the rows from `first` on.
template <typename Rows, int kGroupWarps = 1>
JF_DEVICE void redo_rows(const typename Rows::Job& job, const typename Rows::Tile& tile, int first,
                         int column, int count) {
  const int end = lesser(column + count, job.params.inputs.shape.value_size);
#pragma unroll 1
  for (; column < end; column += kCarefulColumns) {
    __syncwarp();
    CarefulRows<Rows, kGroupWarps>{job, tile, first, column}.run();
  }
}

// The spoilt tiles of a persistent kernel's warps, which are made again at its end. Within its loop
// that code would cost registers. Each warp's tiles form a list: this has the turn of the last,
// whose spoilt output has the turn of the one before.
template <typename Rows, int kWarps, int kGroupWarps>
class SpoiltTiles {
  using Job = typename Rows::Job;
  using Tile = typename Rows::Tile;

 public:
  JF_DEVICE void clear() { last() = -1; }

  // For a warp that has written the rows from `first` on, in the columns from `column` on.
  JF_DEVICE void add_if(bool is_spoilt, const Job& job, const Tile& tile, int first, int column) {
    if (!is_spoilt || lane_index() != 0) return;
    if (Rows::count(tile, own(first)) <= 0 || column >= job.params.inputs.shape.value_size) return;
    link(job, tile, first, column) = last();
    last() = tile.turn;
  }

  // describe(turn) gives a tile.
  template <typename Describe>
  JF_DEVICE void redo(const Job& job, int first, int column, int count, Describe describe) {
#pragma unroll 1
    for (int turn = uniform(last()); turn >= 0;) {
      const Tile& tile = describe(turn);
      turn = uniform(link(job, tile, first, column));
      redo_rows<Rows, kGroupWarps>(job, tile, first, column, count);
    }
  }

 private:
  JF_DEVICE int& last() { return last_[thread_index() / kWarpSize % kWarps]; }

  static JF_DEVICE int own(int first) { return first + Sums<8, kGroupWarps>::first_row_of_warp(); }

  static JF_DEVICE volatile int& link(const Job& job, const Tile& tile, int first, int column) {
    return *reinterpret_cast<volatile int*>(Rows::output_of(job, tile, own(first), column).first);
  }

  int last_[kWarps];
};

}  // namespace jax_fused
