// The Hopper forward pass with both products in 8 bits (core/codes.h).
//
// Those take half the time, so there are three warpgroups to keep the tensor cores busy. Float8 has
// little range, so each step's weights are shares of their row's greatest in that step.
#pragma once

#include "kernels/attention/hopper/forward_block.cuh"

namespace jax_fused::hopper {

template <typename Types, typename Traits, typename Policy>
struct Quantized : ForwardBlock<Types, Traits, Policy> {
  using Block = ForwardBlock<Types, Traits, Policy>;
  using Block::kDescriptions;
  using Block::kKeys;
  using typename Block::Job;
  using typename Block::QueryTile;
  using typename Block::Shared;
  using Cursor = sm90::Cursor<Traits::kStages>;
  using Softmax = typename Block::Tiles::Softmax;
  static_assert(std::is_same_v<typename Policy::Logits, BuiltinLogits<Features::kNone>>);
  static_assert(kKeys == kCodeTile && Traits::kValueSize == kCodeTile);

  class Consumer {
   public:
    JF_DEVICE Consumer(const Job& job, Shared& shared, int group)
        : job_(job), shared_(shared), row_(group * kGroupRows), turns_(group) {}

    JF_DEVICE void run() {
      shared_.spoilt.clear();
      for (; open_tile(); ++tile_count_) {
        softmax_.clear();
        output_ = {};
        for (int step = wait_for_step(at_); steps_left_ > 0;) step = take_step(step);
        decode();
        shared_.queries.release(query_at());
        Block::Tiles::write(job_, tile(), row_, 0, softmax_, output_);
        shared_.spoilt.add_if(is_spoilt(checksum(softmax_, output_)), job_, tile(), row_, 0);
        __syncwarp();
      }
      shared_.spoilt.redo(job_, row_, 0, Traits::kValueSize,
                          [&](int turn) { return Block::Tiles::describe(job_, turn); });
    }

   private:
    JF_DEVICE const QueryTile& tile() const { return shared_.tiles[tile_count_ % kDescriptions]; }
    JF_DEVICE sm90::Cursor<Traits::kQueryStages> query_at() const { return {tile_count_}; }
    JF_DEVICE const auto& queries() const { return shared_.query[query_at().stage()]; }
    JF_DEVICE const auto& keys() const { return shared_.key[at_.stage()]; }
    JF_DEVICE Policy policy() const { return Policy(job_); }

    JF_DEVICE bool open_tile() {
      shared_.queries.wait_full(query_at());
      steps_left_ = uniform(tile().steps.count);
      const Span whole =
          policy().inner_keys(tile().constants, tile().sequence, tile().row + row_, kGroupRows);
      inner_ = {uniform(whole.begin), uniform(whole.end)};
      has_rows_ = uniform(Block::Tiles::count(tile(), row_)) > 0;
      return steps_left_ > 0;
    }

    // Gives the step's first key, and its TileClass for this warpgroup's rows.
    JF_DEVICE int wait_for_step(Cursor at) {
      shared_.keys.wait_full(at);
      const int step = uniform(shared_.steps[at.stage()]), key = step & ~kClassBits;
      if (!has_rows_) return key;
      if ((step & kClassBits) == kVisible) return step;
      return key +
             uniform(policy().mask.classify(tile().sequence, tile().head, tile().row + row_, key));
    }

    // The warpgroups start their products with the values in turns, which keeps them out of step.
    template <typename Start>
    JF_DEVICE void in_turn(Start start) {
      shared_.keys.release(at_);
      shared_.values.wait_full(at_);
      turns_.wait();
      start();
      turns_.pass();
    }

    // Returns the next step, if there is one.
    JF_DEVICE int take_step(int step) {
      Cursor next_at = at_;
      next_at.advance();
      const auto look_ahead = [&] { return --steps_left_ > 0 ? wait_for_step(next_at) : 0; };
      if (step & kVisible) {
        float tops[2];
        WeightCodes weights = weigh(step, tops);
        // A float8 product cuts each term to the 14 bits of its sum, which would shrink a long one.
        CodeOutput own;
        const float unit = unit_of_tile(static_cast<uint32_t>(step) / kKeys);
        in_turn([&] { weights.start_product(own, shared_.value[at_.stage()]); });
        step = look_ahead();
        sm90::finish_products<0>(own);
#pragma unroll
        for (int r = 0, c = output_.kPerRow; r < 2; ++r)
          softmax_.add_shares(r, own.at(r, c) + own.at(r, c + 1), tops[r]);
        output_.for_each(
            [&](float& sum, int r, int c) { sum = fmaf(own.at(r, c), tops[r] * unit, sum); });
      } else {
        in_turn([] {});
        step = look_ahead();
      }
      shared_.values.release(at_);
      at_ = next_at;
      return step;
    }

    // `tops` gets what each row's weights are to be multiplied by.
    JF_DEVICE WeightCodes weigh(int step, float (&tops)[2]) {
      CodeSums sums;
      sums.start(queries(), uniform(row_), keys());
      const float2 of_rows = queries().units(row_);
      const float of_keys = __int_as_float(uniform(__float_as_int(keys().shared_unit)));
      const int key = step & ~kClassBits;
      const bool is_edge = step & kMixedArrays || !inner_.holds(key, kKeys);
      const bool may_hide = is_edge || (Policy::Mask::kHasRule && step & kMixedRule);
      WeightCodes weights;
      const auto assign = [&](const CodeScores& scores, const float (&units)[2]) {
        weights.assign(scores, units, tops);
        tops[0] *= units[0], tops[1] *= units[1];
      };
      sm90::finish_products<0>(sums);
      if (!may_hide && of_keys != 0) {
#pragma unroll
        for (int r = 0; r < 2; ++r) tops[r] = greatest_of_row(sums.greatest(r));
        assign(sums.as_floats(), {of_rows.x * of_keys, of_rows.y * of_keys});
      } else {
        CodeScores scores = sums.times_units(keys());
        if (may_hide)
          policy().mask.hide(scores, -kInfinity<float>, tile().constants.mask,
                             Block::Tiles::origin(tile(), row_, key), step, is_edge);
        // A NaN has no code, so it must reach the row by way of the greatest score.
        scores.for_each([&](float score, int r, int c) {
          tops[r] = c == 0 ? score : larger_or_nan(tops[r], score);
        });
#pragma unroll
        for (int i = 0; i < 4; ++i)
          tops[i % 2] = larger_or_nan(tops[i % 2], __shfl_xor_sync(~0u, tops[i % 2], 1 + i / 2));
        // A row of zeros has a unit of 0, which would make NaN of a hidden score.
        assign(scores, {of_rows.x == 0 ? 1 : of_rows.x, of_rows.y == 0 ? 1 : of_rows.y});
      }
      const Correction correction = softmax_.absorb_tops(tops);
      if (correction.is_needed) correction.apply(output_);
      return weights;
    }

    // Gives the sums the values' units and means, and the rows their offsets.
    JF_DEVICE void decode() {
      const int size = job_.params.inputs.shape.value_size, own = lane_index() % 4 * 2;
      const int64_t first =
          size * statistics_row(job_.params.inputs, tile().sequence, tile().key_head) + own;
      const float sums[] = {softmax_.row_sum(0), softmax_.row_sum(1)};
#pragma unroll
      for (int column = 0; column < kCodeTile; column += 8) {
        const auto pair_in = [&](const float* array) {
          return column < size ? __ldg(reinterpret_cast<const float2*>(array + first + column))
                               : float2{};
        };
        const float2 units = pair_in(job_.value_units), means = pair_in(job_.value_means);
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          float &low = output_.at(r, column / 4), &high = output_.at(r, column / 4 + 1);
          low = fmaf(low, units.x, sums[r] * means.x);
          high = fmaf(high, units.y, sums[r] * means.y);
        }
      }
      const float2 offsets = queries().offsets(row_);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        // The rounding of a huge logit could take a weight out of float8's range.
        if (fabsf(exponent_base(softmax_.row_max(r))) > kHugeLogit) softmax_.spoil(r);
        softmax_.add_to_logits(r, (r == 0 ? offsets.x : offsets.y) - WeightCodes::kLog2OfTop);
      }
    }

    const Job& job_;
    Shared& shared_;
    const int row_;  // the warpgroup's first, within a tile
    const sm90::PingPong<Block::kGroups> turns_;
    Cursor at_;
    uint32_t tile_count_ = 0;
    int steps_left_;
    Span inner_;  // the keys that are inside the band for all of the warpgroup's rows
    bool has_rows_;
    Softmax softmax_;
    CodeScores output_;
  };
};

}  // namespace jax_fused::hopper
