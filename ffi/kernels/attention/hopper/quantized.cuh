// The Hopper forward pass with both products in 8 bits (core/codes.h).
//
// Those take half the time, and the softmax as long as ever. Two warpgroups would leave the tensor
// cores idle, so there are three.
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
        pass_turn();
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
    // A row's base-2 logit less `base`.
    struct InUnits {
      float2 units;

      JF_DEVICE float operator()(float score, float base, int r) const {
        return fmaf(score, r == 0 ? units.x : units.y, -base);
      }
    };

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
      inner_ = {uniform(whole.begin), 0};
      inner_end_ = uniform(whole.end);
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

    // A turn at the tensor cores is one step's output and the next one's scores.
    JF_DEVICE void take_turn() {
      shared_.keys.release(at_);
      shared_.values.wait_full(at_);
      turns_.wait();
      has_turn_ = true;
    }

    JF_DEVICE void pass_turn() {
      if (has_turn_) turns_.pass();
      has_turn_ = false;
    }

    // Returns the next step, if there is one.
    JF_DEVICE int take_step(int step) {
      Cursor next_at = at_;
      next_at.advance();
      const auto look_ahead = [&] { return --steps_left_ > 0 ? wait_for_step(next_at) : 0; };
      if (step & kVisible) {
        WeightCodes weights = weigh(step);
        take_turn();
        // A float8 product cuts each term to the 14 bits of its sum, which would shrink a long one.
        CodeScores own;
        const float unit = unit_of_tile(static_cast<uint32_t>(step) / kKeys);
        weights.start_product(own, shared_.value[at_.stage()]);
        step = look_ahead();
        sm90::finish_products<0>(own);
        output_.for_each([&](float& sum, int r, int c) { sum = fmaf(own.at(r, c), unit, sum); });
      } else {
        pass_turn();
        take_turn();
        step = look_ahead();
      }
      shared_.values.release(at_);
      at_ = next_at;
      return step;
    }

    JF_DEVICE WeightCodes weigh(int step) {
      CodeSums sums;
      sums.start(queries(), uniform(row_), keys());
      pass_turn();
      const float2 units = queries().units(row_);
      const float unit = __int_as_float(uniform(__float_as_int(keys().shared_unit)));
      const int key = step & ~kClassBits;
      const bool is_edge = step & kMixedArrays || !inner_.holds(key, kKeys);
      const bool may_hide = is_edge || (Policy::Mask::kHasRule && step & kMixedRule);
      sm90::finish_products<0>(sums);
      CodeScores scores;
      float row_sums[2];
      if (!may_hide && unit != 0) {
        scores = sums.as_floats();
        softmax_.weigh_as_before(scores, InUnits{{units.x * unit, units.y * unit}}, row_sums);
      } else if (!may_hide) {
        scores = sums.times_units(keys());
        softmax_.weigh_as_before(scores, InUnits{units}, row_sums);
      } else {
        scores = sums.times_units(keys());
        policy().mask.hide(scores, -kInfinity<float>, tile().constants.mask,
                           Block::Tiles::origin(tile(), row_, key), step, is_edge);
        // A row of zeros has a unit of 0, which would make NaN of a hidden score.
        const InUnits in_units = {{units.x == 0 ? 1 : units.x, units.y == 0 ? 1 : units.y}};
        const bool have_started = softmax_.start_rows(scores, in_units);
        softmax_.weigh_as_before(scores, in_units, row_sums);
        inner_.end = uniform(have_started) ? inner_end_ : 0;
      }
      const Correction correction = softmax_.fit_float8(scores, row_sums);
      if (correction.is_needed) correction.apply(output_);
      WeightCodes weights;
      weights.assign(scores);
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
        softmax_.add_to_logits(r, r == 0 ? offsets.x : offsets.y);
      }
    }

    const Job& job_;
    Shared& shared_;
    const int row_;  // the warpgroup's first, within a tile
    const sm90::PingPong<Block::kGroups> turns_;
    bool has_turn_ = false;
    Cursor at_;
    uint32_t tile_count_ = 0;
    int steps_left_;
    // The keys that are inside the band for all of the warpgroup's rows. It gets its end only once
    // each of the warp's rows has seen a key.
    Span inner_;
    int inner_end_;
    bool has_rows_;
    Softmax softmax_;
    CodeScores output_;
  };
};

}  // namespace jax_fused::hopper
