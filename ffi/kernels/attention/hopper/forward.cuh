// The forward pass: its main loop, and its launch.
#pragma once

#include "kernels/attention/hopper/forward_block.cuh"

namespace jax_fused {

template <typename T, int kHeadSize, bool kGeneral>
struct Forward : ForwardBlock<T, kHeadSize, kGeneral> {
  using Block = ForwardBlock<T, kHeadSize, kGeneral>;
  using Block::kDescriptions;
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
      take_softmax<true, 0>();
      weights_.assign(scores_);
      while (true) {
        bool accumulate = false;
        while (steps_left_ > 0) {
          start_step(accumulate);
          const OnlineSoftmax::Correction correction = take_softmax<false, 1>();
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
        start_step(accumulate);
        take_softmax<true, 1>();
        finish_output();
        weights_.assign(scores_);
        write(finished_tile, finished);
      }
    }

   private:
    JF_DEVICE const QueryTile& tile() const { return shared_.tiles[tile_count_ % kDescriptions]; }
    JF_DEVICE sm90::Cursor<kQueryStages> query_at() const { return {tile_count_}; }
    JF_DEVICE sm90::Cursor<kStages> key_at() const { return {step_}; }
    JF_DEVICE sm90::Cursor<kStages> value_at() const { return {step_ - 1}; }

    JF_DEVICE void wait_for_turn() {
      shared_.keys.wait_full(key_at());
      turns_.wait();
    }

    JF_DEVICE const AttentionInputs& inputs() const { return job_.params.inputs; }
    JF_DEVICE bool has_cap() const { return kGeneral && inputs().soft_cap != 0; }
    JF_DEVICE bool has_terms() const { return kGeneral && inputs().has_terms(); }

    // The maximum is taken before scaling. So a negative scale gives its sign to the scores, in the
    // branch that edge tiles take.
    JF_DEVICE bool flips_scores() const { return !has_terms() && tile().unit < 0; }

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

    JF_DEVICE void start_step(bool accumulate) {
      ++step_;
      wait_for_turn();
      start_scores();
      start_output(accumulate);
      turns_.pass();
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

    template <bool kFirst, int kPending>
    JF_DEVICE OnlineSoftmax::Correction take_softmax() {
      // What doesn't need the scores is done while they are made.
      const int step = uniform(shared_.steps[key_at().stage()]);
      const int key = step & ~kSightBits;
      const auto corner = [&] {
        return Corner<false>{tile().sequence, tile().head, tile().row + row_, key};
      };
      const bool is_edge = step & kMixed || !plain_.holds(key, kKeys);
      EntrySet visible;
      if (is_edge) visible = visible_entries<Scores>(inputs(), corner(), step);
      if (kGeneral && inputs().bias.rows.data != nullptr)
        touch_bias<Scores>(inputs().bias, corner());
      typename DrawnAhead<kKeys>::Kept kept;
      if (Block::has_dropout(job_)) kept = shared_.dropout.take({step_});
      const bool is_only_capped = has_cap() && !has_terms() && !Block::has_dropout(job_) && !is_edge;
      MildCap cap;
      if (is_only_capped) cap = tile().mild_cap;

      sm90::finish_products<kPending>(scores_);
      shared_.keys.release(key_at());
      if (--steps_left_ == 0) {
        shared_.queries.release(query_at());
      }
      const auto finished = [&](OnlineSoftmax::Correction correction) {
        scores_.pin();
        return correction;
      };
      if (is_only_capped) {
        const float2 tops = OnlineSoftmax::tops_of(scores_);
        if (DEG == 0 || cap.reaches(scores_, tops))
          return finished(softmax_.template absorb<kFirst, false>(scores_, tops, cap));
      }
      if (has_cap()) squash(scores_, tile().scale_over_cap);
      if (has_terms()) {
        scale_with_alibi(scores_, tile().unit, tile().slope, corner());
        if (inputs().bias.rows.data != nullptr) {
          sm90::finish_products<0>(scores_);  // the loads need the last weights' registers
          add_bias(scores_, inputs().bias, corner());
        }
      }
      if (is_edge) {
        if (flips_scores()) scores_.for_each([](float& score, int, int) { score = -score; });
        visible.fill_others(scores_, -kInfinity<float>);
      }
#if DROP == 0
      const auto correction = softmax_.template absorb<kFirst, kGeneral>(scores_, scale_);
      if (Block::has_dropout(job_)) kept.zero_others(scores_);
      return finished(correction);
#else
      if (!Block::has_dropout(job_))
        return finished(softmax_.template absorb<kFirst, kGeneral>(scores_, scale_));
      // A softmax of its own lets the dropping fill the gaps between the exponentials.
      scores_.pin();
      const auto correction = softmax_.template absorb<kFirst, kGeneral>(scores_, scale_);
      kept.zero_others(scores_);
      return finished(correction);
#endif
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
    return launch_persistent<Forward>(job, lesser(blocks, job.schedule.tiles()), stream);
  }
};

}  // namespace jax_fused
