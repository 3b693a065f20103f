// The Hopper forward pass, after FlashAttention-3 (Shah et al., 2024). Each consumer warpgroup
// takes 64 queries past the key tiles that they see, last first:
//
//   S = Q K^T;  P = online softmax of the policy's logits of S;  O = O * correction + P V
//
// and at the end divides O by each row's sum.
#pragma once

#include "kernels/attention/hopper/forward_block.cuh"

namespace jax_fused::hopper {

template <typename Types, typename Traits, typename Policy>
struct Forward : ForwardBlock<Types, Traits, Policy> {
  using Block = ForwardBlock<Types, Traits, Policy>;
  using Block::kDescriptions;
  using Block::kKeys;
  using Block::kQueryStages;
  using Block::kStages;
  using typename Block::Job;
  using typename Block::QueryTile;
  using typename Block::Shared;
  using typename Block::T;
  using Epilogue = typename Block::Tiles::Epilogue;
  using Logits = typename Policy::Logits;
  using Scores = sm90::Accumulator<kKeys>;
  // A consumer takes its count of steps for a Cursor, which only a power of two allows.
  static_assert((kStages & (kStages - 1)) == 0);

  // A step starts one key tile's scores and the previous one's output, then takes the softmax while
  // the next warpgroup has the tensor cores. Steps run on from one tile of queries into the next.
  class Consumer {
   public:
    JF_DEVICE Consumer(const Job& job, Shared& shared, int group)
        : job_(job), shared_(shared), row_(group * kGroupRows), ping_pong_(group) {}

    JF_DEVICE void run() {
      shared_.spoilt.clear();
      take_tiles();
      shared_.spoilt.redo(job_, row_, 0, Traits::kValueSize,
                          [&](int turn) { return Block::Tiles::describe(job_, turn); });
    }

   private:
    JF_DEVICE void take_tiles() {
      if (!open_tile()) return;
      wait_for_turn();
      start_scores();
      ping_pong_.pass();
      take_first_softmax<0>(look_at_step());
      round_weights();
      while (true) {
        bool accumulate = false;
        for (; steps_left_ > 0; accumulate = true) take_softmax(start_step(accumulate));
        ++tile_count_;
        if (!open_tile()) {
          ++step_;
          sum_last_weights();
          start_output(accumulate);
          finish_output();
          return write_last_tile(softmax_);
        }
        const KeyStep step = start_step(accumulate);
        const OnlineSoftmax<T> finished = softmax_;
        take_first_softmax<1>(step);
        finish_output();
        round_weights();
        write_last_tile(finished);
      }
    }

    // Without columns for their row sums, rounded weights are summed fastest between the
    // exponentials that make them. That takes registers, and a kernel without a branch for it. The
    // others sum at the next step's start.
    static constexpr bool kSumsAtOnce = !Block::kHasRowSumColumns &&
                                        Traits::kRemainder == Remainder::kAlways &&
                                        !Logits::kHasPolynomial;
    static constexpr bool kSumsLater = !Block::kHasRowSumColumns && !kSumsAtOnce;
    static constexpr bool kIsTight =
        __CUDACC_VER_MAJOR__ >= 13 && !Policy::kReadsPositions && !Logits::kAlwaysDrops &&
        (Logits::kHasPolynomial || Traits::kRemainder == Remainder::kIfGiven);

    // What is known of a step before its scores are.
    struct KeyStep {
      int key;
      int tile_class;
      bool is_edge;
      KeptEntries<kKeys, false> kept;
      SoftCapPolynomial cap;

      JF_DEVICE bool is_whole() const {
        return !is_edge && !(Policy::Mask::kHasRule && tile_class & kMixedRule);
      }
    };

    JF_DEVICE const QueryTile& tile() const { return shared_.tiles[tile_count_ % kDescriptions]; }
    JF_DEVICE sm90::Cursor<kQueryStages> query_at() const { return {tile_count_}; }
    JF_DEVICE sm90::Cursor<kStages> key_at() const { return {step_}; }
    JF_DEVICE sm90::Cursor<kStages> value_at() const { return {step_ - 1}; }

    JF_DEVICE void wait_for_turn() {
      shared_.keys.wait_full(key_at());
      ping_pong_.wait();
    }

    JF_DEVICE Policy policy() const { return Policy(job_); }

    JF_DEVICE bool open_tile() {
      shared_.queries.wait_full(query_at());
      steps_left_ = uniform(tile().steps.count);
      factor_ = policy().logits.factor(tile().constants.logits);
      const Span whole =
          policy().inner_keys(tile().constants, tile().sequence, tile().row + row_, kGroupRows);
      inner_ = {uniform(whole.begin), uniform(whole.end)};
      return steps_left_ > 0;
    }

    JF_DEVICE KeyStep start_step(bool accumulate) {
      ++step_;
      wait_for_turn();
      start_scores();
      // The next product reads registers, so it can't start until this one ends. Dropout's draws
      // fit into that wait. Without them it is faster to start the product first.
      sum_last_weights();
      constexpr bool kLooksEarly = Logits::kLoadsOrDraws;
      KeyStep step;
      if (kLooksEarly) step = look_at_step();
      start_output(accumulate);
      ping_pong_.pass();
      return kLooksEarly ? step : look_at_step();
    }

    JF_DEVICE void round_weights() {
      weights_.assign(scores_);
      if (kSumsAtOnce) softmax_.add_rounded(weights_.row_sums());
    }

    JF_DEVICE void sum_last_weights() {
      if (kSumsLater && Epilogue::sums_rounded_weights(job_.params))
        softmax_.add_rounded(weights_.row_sums());
    }

    JF_DEVICE void start_scores() {
      // Unless the row is hidden from it, the compiler keeps the queries' descriptors in registers.
      // A kernel with one stage can't spare those, nor under CUDA 13 one with built-in options.
      const int row = kQueryStages == 1 || kIsTight ? uniform(row_) : row_;
      sm90::start_product<Traits::kKeyColumns>(scores_,
                                               shared_.query[query_at().stage()].rows_from(row),
                                               shared_.key[key_at().stage()].rows_from(0));
    }

    JF_DEVICE void start_output(bool accumulate) {
      shared_.values.wait_full(value_at());
      sm90::start_product(output_, weights_, shared_.value[value_at().stage()].columns_from(0),
                          accumulate);
    }

    JF_DEVICE void finish_output() {
      // This wait returns at once. It is here because its loop keeps ptxas from moving the next
      // wait ahead of the work on the scores, which would then no longer overlap the product.
      shared_.values.wait_full(value_at());
      sm90::finish_products<0>(output_, scores_);
      shared_.values.release(value_at());
    }

    JF_DEVICE TileOrigin<false> origin(int key) const {
      return {tile().sequence, tile().head, tile().row + row_, key};
    }

    JF_DEVICE KeyStep look_at_step() {
      const int where = uniform(shared_.steps[key_at().stage()]);
      KeyStep step;
      step.key = where & ~kClassBits;
      step.is_edge = where & kMixedArrays || !inner_.holds(step.key, kKeys);
      step.tile_class = where & kClassBits;
      policy().logits.template touch<Scores>(origin(step.key));
      if (policy().logits.has_dropout()) {
        step.kept =
            draw_kept<Scores>(policy().inputs.dropout, tile().constants.draws, origin(step.key));
        step.kept.pin();
      }
      if constexpr (Logits::kHasPolynomial) step.cap = tile().constants.logits.polynomial;
      return step;
    }

    template <int kPending>
    JF_DEVICE void finish_scores() {
      sm90::finish_products<kPending>(scores_);
      shared_.keys.release(key_at());
      if (--steps_left_ == 0) shared_.queries.release(query_at());
    }

    JF_DEVICE void make_logits(const KeyStep& step) {
      // Once the previous tile's product has ended, the registers of its weights are free.
      policy().logits.apply(scores_, tile().constants.logits, origin(step.key),
                            [&] { sm90::finish_products<0>(scores_); });
      if constexpr (Block::kStreamsBias)
        shared_.add_bias(scores_, bias_at_, policy().inputs.bias.rows.dtype, row_);
      // Testing here keeps the origin's loads out of the common path.
      if (!step.is_whole()) {
        policy().finish_logits(scores_, tile().constants, origin(step.key), step.tile_class,
                               step.is_edge);
      }
    }

    template <bool kFirst>
    JF_DEVICE Correction absorb(const KeyStep& step) {
      const auto correction = policy().template absorb<kFirst>(softmax_, scores_, factor_);
      // A branch within the speculation, on dropout or on the sum of what it drops, would keep both
      // the scores and the weights in registers.
      const bool has_branch = Logits::kAlwaysDrops ? Epilogue::sums_rounded_weights(job_.params)
                                                   : policy().logits.has_dropout();
      speculates_ =
          policy().should_speculate(softmax_, factor_, correction.is_needed) && !has_branch;
      if (policy().logits.has_dropout())
        Epilogue::drop_weights(job_.params, softmax_, scores_, step.kept);
      scores_.pin();
      return correction;
    }

    template <int kPending>
    JF_DEVICE void take_first_softmax(const KeyStep& step) {
      finish_scores<kPending>();
      make_logits(step);
      absorb<true>(step);
      fits_polynomial_ = true;
    }

    // Speculation must leave the scores as they are, so it needs the registers of the last weights.
    JF_DEVICE void take_softmax(const KeyStep& step) {
      finish_scores<1>();
      if constexpr (Logits::kHasPolynomial) {
        finish_output();
        if (speculates_ && fits_polynomial_ && step.is_whole()) {
          if (speculate(step, step.cap)) return;
          fits_polynomial_ = __all_sync(~0u, step.cap.covers(scores_));
        }
        make_logits(step);
      } else {
        make_logits(step);
        finish_output();
        if (speculates_ && speculate(step, Scaled{factor_})) return;
      }
      const Correction correction = absorb<false>(step);
      if (correction.is_needed) correction.apply(output_);
      round_weights();
    }

    template <typename LogitLess>
    JF_DEVICE bool speculate(const KeyStep& step, const LogitLess& logit_less) {
      float2 sums = {};
      const bool holds = softmax_.speculate(scores_, logit_less, [&](Scores& weights) {
        if (Logits::kAlwaysDrops) step.kept.zero_others(weights);
        weights_.assign(weights);
        if constexpr (kSumsAtOnce) {
          sums = weights_.row_sums();
          asm volatile("" : "+f"(sums.x), "+f"(sums.y));
        }
        weights_.pin();
        return !Logits::kHasPolynomial || step.cap.covers(scores_);
      });
      scores_.pin();
      if (kSumsAtOnce && holds) softmax_.add_rounded(sums);
      return holds;
    }

    JF_DEVICE void write_last_tile(OnlineSoftmax<T> softmax) {
      const QueryTile& tile = shared_.tiles[(tile_count_ - 1) % kDescriptions];
      if constexpr (Block::kHasRowSumColumns) {
        const auto output = take_row_sums<Traits::kValueColumns>(softmax, output_);
        Block::Tiles::write(job_, tile, row_, 0, softmax, output);
      } else {
        Block::Tiles::write(job_, tile, row_, 0, softmax, output_);
      }
      const bool needs_redo = is_spoilt(checksum(softmax, output_, Traits::kValueColumns));
      shared_.spoilt.add_if(needs_redo, job_, tile, row_, 0);
      // This shows ptxas that the lanes have converged. Otherwise it keeps the main loop's
      // descriptors out of the uniform registers, and has to fetch one between every two products.
      __syncwarp();
    }

    const Job& job_;
    Shared& shared_;
    const int row_;  // the warpgroup's first, within a tile
    const sm90::PingPong<kConsumerGroups> ping_pong_;
    uint32_t step_ = 0;  // with the next, it gives the place in every pipeline
    uint32_t tile_count_ = 0;
    typename Block::Bias::Cursor bias_at_;
    int steps_left_;
    Span inner_;  // the keys that are inside the band for all of the warpgroup's rows
    float factor_;
    bool speculates_;
    bool fits_polynomial_;
    OnlineSoftmax<T> softmax_;
    Scores scores_;
    sm90::Rounded<T, kKeys> weights_;
    sm90::Accumulator<Traits::kValueColumns + Block::kHasRowSumColumns * kRowSumColumns> output_;
  };
};

}  // namespace jax_fused::hopper
