// The forward pass: its main loop, and its launch.
#pragma once

#include "kernels/attention/hopper/forward_block.cuh"

namespace jax_fused {

template <typename T, int kHeadSize, Extras kExtras>
struct Forward : ForwardBlock<T, kHeadSize, kExtras> {
  using Block = ForwardBlock<T, kHeadSize, kExtras>;
  using Block::kDescriptions;
  using Block::kGeneral;
  using Block::kKeys;
  using Block::kQueries;
  using Block::kQueryStages;
  using Block::kStages;
  using typename Block::Job;
  using typename Block::Shared;
  using Scores = sm90::Accumulator<kKeys>;

  // A step starts one key tile's scores and the previous one's output, then takes the softmax while
  // the next warpgroup has the tensor cores. Steps run on from one tile of queries into the next.
  class Consumer {
   public:
    JF_DEVICE Consumer(const Job& job, Shared& shared, int group)
        : job_(job), shared_(shared), row_(group * sm90::kWarpgroupRows), turns_(group) {}

    JF_DEVICE void run() {
      if (!open_tile()) return;
      wait_for_turn();
      start_scores();
      turns_.pass();
      take_softmax<true, 0>(look_at_step());
      weights_.assign(scores_);
      while (true) {
        bool accumulate = false;
        while (steps_left_ > 0) {
          const OnlineSoftmax::Correction correction =
              take_softmax<false, 1>(start_step(accumulate));
          finish_output();
          if (correction.is_needed) correction.apply(output_);
          weights_.assign(scores_);
          accumulate = true;
        }
        const OnlineSoftmax finished = softmax_;
        const QueryTile& finished_tile = tile();
        ++tile_count_;
        if (!open_tile()) {
          ++step_;
          start_output(accumulate);
          finish_output();
          return write(finished_tile, finished);
        }
        take_softmax<true, 1>(start_step(accumulate));
        finish_output();
        weights_.assign(scores_);
        write(finished_tile, finished);
      }
    }

   private:
    // What is known of a step before its scores are.
    struct Step {
      int key;
      int sight;
      bool is_edge;
      KeptEntries<kKeys, false> kept;
      MildCap cap;
    };

    JF_DEVICE const QueryTile& tile() const { return shared_.tiles[tile_count_ % kDescriptions]; }
    JF_DEVICE sm90::Cursor<kQueryStages> query_at() const { return {tile_count_}; }
    JF_DEVICE sm90::Cursor<kStages> key_at() const { return {step_}; }
    JF_DEVICE sm90::Cursor<kStages> value_at() const { return {step_ - 1}; }

    JF_DEVICE void wait_for_turn() {
      shared_.keys.wait_full(key_at());
      turns_.wait();
    }

    JF_DEVICE const AttentionInputs& inputs() const { return job_.params.inputs; }
    JF_DEVICE bool has_terms() const { return kGeneral && inputs().has_terms(); }

    // The maximum is taken before scaling. So a negative scale gives its sign to the scores, in the
    // branch that edge tiles take, and a NaN scale makes them NaN there.
    JF_DEVICE bool flips_scores() const { return !has_terms() && !(tile().unit >= 0); }

    JF_DEVICE bool open_tile() {
      shared_.queries.wait_full(query_at());
      steps_left_ = uniform(tile().steps.count);
      scale_ = has_terms() ? 1 : positive(tile().unit);
      const Span whole = flips_scores() ? Span{}
                                        : tile().sequence.band.seen_by_all(tile().row + row_,
                                                                           sm90::kWarpgroupRows);
      plain_ = {uniform(whole.begin), uniform(whole.end)};
      return steps_left_ > 0;
    }

    JF_DEVICE Step start_step(bool accumulate) {
      ++step_;
      wait_for_turn();
      start_scores();
      // The next product reads registers, so its start waits for this one's end. That wait hides
      // dropout's draws, and is otherwise best left empty.
      constexpr bool kLooksEarly = kExtras == Extras::kDropout || kGeneral;
      Step step;
      if (kLooksEarly) step = look_at_step();
      start_output(accumulate);
      turns_.pass();
      return kLooksEarly ? step : look_at_step();
    }

    JF_DEVICE void start_scores() {
      sm90::start_product<kHeadSize>(scores_, shared_.query[query_at().stage()].rows_from(row_),
                                     shared_.key[key_at().stage()].rows_from(0));
    }

    JF_DEVICE void start_output(bool accumulate) {
      shared_.values.wait_full(value_at());
      sm90::start_product(output_, weights_, shared_.value[value_at().stage()].columns_from(0),
                          accumulate);
    }

    JF_DEVICE void finish_output() {
      // This has ended already. But its loop keeps ptxas from moving the next wait ahead of the
      // softmax, which would then no longer overlap the product.
      shared_.values.wait_full(value_at());
      sm90::finish_products<0>(output_, scores_);
      shared_.values.release(value_at());
    }

    JF_DEVICE Corner<false> corner(int key) const {
      return {tile().sequence, tile().head, tile().row + row_, key};
    }

    JF_DEVICE Step look_at_step() {
      const int where = uniform(shared_.steps[key_at().stage()]);
      Step step;
      step.key = where & ~kSightBits;
      step.is_edge = where & kMixed || !plain_.holds(step.key, kKeys);
      step.sight = where & kSightBits;
      if (kGeneral && inputs().bias.rows.data != nullptr)
        touch_bias<Scores>(inputs().bias, corner(step.key));
      if (Block::has_dropout(job_)) {
        const int row = tile().row + row_ + Scores::first_row_of_warp();
        step.kept = step.kept.draw(inputs().dropout, tile().draws, row, step.key);
        step.kept.pin();
      }
      if (kExtras == Extras::kCap) step.cap = tile().mild_cap;
      return step;
    }

    template <bool kFirst, int kPending>
    JF_DEVICE OnlineSoftmax::Correction take_softmax(const Step& step) {
      sm90::finish_products<kPending>(scores_);
      shared_.keys.release(key_at());
      if (--steps_left_ == 0) shared_.queries.release(query_at());
      OnlineSoftmax::Correction correction;
      const bool tries_polynomial = kExtras == Extras::kCap && !step.is_edge;
      const float2 tops = tries_polynomial ? OnlineSoftmax::tops_of(scores_) : float2{};
      if (tries_polynomial && step.cap.reaches(scores_, tops)) {
        correction = softmax_.template absorb<kFirst, false>(scores_, tops, step.cap);
      } else {
        make_logits(step);
        correction = softmax_.template absorb<kFirst, kGeneral>(scores_, scale_);
      }
      if (Block::has_dropout(job_)) step.kept.zero_others(scores_);
      scores_.pin();
      return correction;
    }

    // Less the factor `scale_`.
    JF_DEVICE void make_logits(const Step& step) {
      if (Block::has_cap(job_)) squash(scores_, tile().scale_over_cap);
      if (has_terms()) {
        scale_with_alibi(scores_, tile().unit, tile().slope, corner(step.key));
        if (inputs().bias.rows.data != nullptr) {
          sm90::finish_products<0>(scores_);  // the loads need the last weights' registers
          add_bias(scores_, inputs().bias, corner(step.key));
        }
      }
      if (step.is_edge) {
        if (flips_scores()) {
          const float sign = tile().unit < 0 ? -1 : tile().unit;
          scores_.for_each([sign](float& score, int, int) { score *= sign; });
        }
        visible_entries<Scores>(inputs(), corner(step.key), step.sight)
            .fill_others(scores_, -kInfinity<float>);
      }
    }

    JF_DEVICE void write(const QueryTile& tile, const OnlineSoftmax& softmax) {
      Block::write(job_, tile, row_, softmax, output_);
      // Shows ptxas that the lanes meet again. It would else keep the main loop's descriptors out
      // of the uniform registers, and fetch each one between two products.
      __syncwarp();
    }

    const Job& job_;
    Shared& shared_;
    const int row_;  // the warpgroup's first, within a tile
    const sm90::Turns<kConsumerGroups> turns_;
    uint32_t step_ = 0;  // with the next, it gives the place in every pipeline
    uint32_t tile_count_ = 0;
    int steps_left_;
    Span plain_;  // the keys that are inside the band for all of the warpgroup's rows
    float scale_;
    OnlineSoftmax softmax_;
    Scores scores_;
    sm90::Rounded<T, kKeys> weights_;
    sm90::Accumulator<kHeadSize> output_;
  };

  static cudaError_t launch(const AttentionParams& params, cudaStream_t stream) {
    const AttentionInputs& in = params.inputs;
    const AttentionShape& shape = in.shape;
    int blocks;
    JF_RETURN_IF_ERROR(count_multiprocessors(&blocks));
    Job job;
    JF_RETURN_IF_ERROR(
        job.query.describe(in.query, shape.queries, shape.heads, shape.head_size, kQueries));
    JF_RETURN_IF_ERROR(
        job.key.describe(in.key, shape.keys, shape.key_heads, shape.head_size, kKeys));
    JF_RETURN_IF_ERROR(
        job.value.describe(in.value, shape.keys, shape.key_heads, shape.value_size, kKeys));
    Block::plan(job, params, blocks);
    job.counter = nullptr;
    if (!job.is_even && job.schedule.tiles() > blocks) {
      if (params.workspace_bytes < sizeof(int)) return cudaErrorInvalidValue;
      job.counter = static_cast<int*>(params.workspace);
      JF_RETURN_IF_ERROR(cudaMemsetAsync(job.counter, 0, sizeof(int), stream));
    }
    return launch_persistent<Forward, Module::kHopperForward>(
        job, lesser(blocks, job.schedule.tiles()), stream);
  }
};

}  // namespace jax_fused
