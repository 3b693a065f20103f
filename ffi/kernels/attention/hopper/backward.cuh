// The backward pass: its main loop, and its launch. Scores are formed transposed, with keys for
// rows, so that P and dS feed dV and dK straight from registers.
#pragma once

#include "kernels/attention/backward_rows.cuh"
#include "kernels/attention/hopper/backward_block.cuh"
#include "kernels/attention/hopper/dq_adder.cuh"
#include "kernels/attention/score_gradients.cuh"

namespace jax_fused {

template <typename T, int kHeadSize, Extras kExtras>
struct Backward : BackwardBlock<T, kHeadSize, kExtras == Extras::kAny> {
  static_assert(kExtras != Extras::kDropout);
  static constexpr bool kGeneral = kExtras == Extras::kAny;
  using Block = BackwardBlock<T, kHeadSize, kGeneral>;
  using Block::kExchanges;
  using Block::kKeys;
  using Block::kLags;
  using Block::kOutputStages;
  using Block::kQueries;
  using Block::kQueryStages;
  using Block::kSplitsKeys;
  using Block::kStagesDq;
  using typename Block::Job;
  using typename Block::Queries;
  using typename Block::Shared;
  using typename Block::Tiles;

  class Consumer {
    static constexpr int kOwnQueries = kSplitsKeys ? kQueries : kQueries / 2;
    static constexpr int kOwnColumns = kSplitsKeys ? kHeadSize : kHeadSize / 2;
    using Fragment = sm90::Accumulator<kOwnQueries>;

    // Where a step's dQ goes, and the buffer of its dS.
    struct Step {
      DqPlace dq;
      int after;
      sm90::Cursor<kExchanges> exchange;
    };

   public:
    JF_DEVICE Consumer(const Job& job, Shared& shared, int group)
        : job_(job),
          shared_(shared),
          group_(group),
          adder_(job.workspace, shared.heralds[group], job.params.reproducible) {}

    JF_DEVICE void run() {
      for (;; key_at_.advance()) {
        shared_.keys.wait_full(key_at_);
        steps_left_ = uniform(tile().steps.count);
        if (steps_left_ == 0) return adder_.finish();
        const Band band = tile().sequence.band.transposed();
        const Span whole = band.seen_by_all(first_key(), sm90::kWarpgroupRows);
        // Queries beyond the length have no weight by their terms, unless a bias there is NaN.
        const bool is_open = !kGeneral && whole.end == band.columns;
        plain_ = {uniform(whole.begin), uniform(is_open ? INT32_MAX : whole.end)};
        shared_.values.wait_full(key_at_);
        take_step<true>();
        while (steps_left_ > 0) take_step<false>();
        finish_tile();
      }
    }

   private:
    JF_DEVICE const KeyTile& tile() const { return shared_.tile; }
    JF_DEVICE const AttentionInputs& inputs() const { return job_.params.inputs; }
    JF_DEVICE int own_row() const { return kSplitsKeys ? group_ * sm90::kWarpgroupRows : 0; }
    JF_DEVICE int own_query() const { return kSplitsKeys ? 0 : group_ * kOwnQueries; }
    JF_DEVICE int own_column() const { return kSplitsKeys ? 0 : group_ * kOwnColumns; }
    JF_DEVICE int first_key() const { return tile().index * kKeys + own_row(); }

    // The next keys load while the results leave. The last dQ goes last, as the one before it may
    // still hold the stage.
    JF_DEVICE void finish_tile() {
      typename Tiles::Dq dq;
      if constexpr (kLags) {
        start_dq(dq, previous_);
        sm90::finish_products<0>(dq);
      }
      const KeyTile finished = tile();
      shared_.keys.release(key_at_);
      write(finished, dv_, true, kGeneral ? inputs().dropout.boost : 1);
      write(finished, dk_, false, finished.scale);
      if constexpr (kLags) add_dq(dq, previous_, finished);
      adder_.end_tile(finished.index);
    }

    template <bool kFirst>
    JF_DEVICE void take_step() {
      const Queries& query = shared_.query[query_at_.stage()];
      const Queries& d_output = shared_.d_output[d_output_at_.stage()];
      const auto& terms = shared_.terms[query_at_.stage()];
      auto& exchanged = shared_.exchanged[step_.exchange.stage()];
      Fragment p, ds;
      sm90::Rounded<T, kOwnQueries> rounded_p, rounded_ds;
      typename Tiles::Dq dq;
      const auto send = [&] {
        rounded_ds.store(exchanged[0], own_row(), own_query());
        if constexpr (!kSplitsKeys) rounded_p.store(exchanged[1], own_row(), own_query());
        sm90::publish_shared_stores();
        __syncwarp();
        if (sm90::elect_one()) shared_.exchanges[step_.exchange.stage()].arrive();
      };
      const auto release_d_output = [&] {
        shared_.d_outputs.release(d_output_at_);
        d_output_at_.advance();
      };

      shared_.queries.wait_full(query_at_);
      sm90::start_product<kHeadSize>(p, shared_.key[0].rows_from(own_row()),
                                     query.rows_from(own_query()));
      shared_.d_outputs.wait_full(d_output_at_);
      sm90::start_product<kHeadSize>(ds, shared_.value[0].rows_from(own_row()),
                                     d_output.rows_from(own_query()));
      make_gradients(p, rounded_p, ds, terms);
      rounded_ds.assign(ds);

      const auto note_step = [&] {
        const DqPlace place = shared_.steps[query_at_.stage()].dq;
        step_.dq = {uniform(place.strip), uniform(place.rows)};
        step_.after = uniform(shared_.steps[query_at_.stage()].after);
      };
      if constexpr (kLags) {
        sm90::start_product(dv_, rounded_p, d_output.columns_from(0), !kFirst);
        if constexpr (!kFirst) start_dq(dq, previous_);
        sm90::start_product(dk_, rounded_ds, query.columns_from(0), !kFirst);
        send();
        sm90::finish_products<1>(dv_, dq);
        release_d_output();
        if constexpr (!kFirst) add_dq(dq, previous_, tile());
        note_step();
      } else {
        send();
        start_dq(dq, step_);
        sm90::start_product<kQueries>(dv_, exchanged[1].rows_from(0),
                                      d_output.columns_from(own_column()), !kFirst);
        sm90::start_product<kQueries>(dk_, exchanged[0].rows_from(0),
                                      query.columns_from(own_column()), !kFirst);
        sm90::finish_products<2>(dq);
        note_step();
        add_dq(dq, step_, tile());
        sm90::finish_products<1>(dv_);
        release_d_output();
      }
      sm90::finish_products<0>(dk_);
      shared_.queries.release(query_at_);
      query_at_.advance();

      previous_ = step_;
      step_.exchange.advance();
    }

    // Turns the scores and dP, which are on their way, into the weights for dV, and dS.
    JF_DEVICE void make_gradients(Fragment& p, sm90::Rounded<T, kOwnQueries>& rounded_p,
                                  Fragment& ds, const RowTerms<kQueries>& terms) {
      const QueryStep& step = shared_.steps[query_at_.stage()];
      const int where = uniform(step.query_and_sight);
      const int query = (where & ~kSightBits) + own_query();
      const auto corner = [&] {
        return Corner<true>{tile().sequence, step.head, first_key(), query};
      };
      const bool is_edge = where & kMixed || !plain_.holds(query, kOwnQueries);
      const auto finish_dp = [&] {
        sm90::finish_products<0>(p, ds);
        if (--steps_left_ == 0) shared_.values.release(key_at_);
      };

      if constexpr (kGeneral) {
        const auto kept = draw_kept<Fragment>(inputs(), step, corner());
        finish_dp();
        make_score_gradients(p, ds, job_, step, corner(), is_edge, kept, tile().scale, terms,
                             own_query());
        rounded_p.assign(p);
        rounded_p.pin();
        if (job_.params.wants_terms()) add_term_gradients(ds, job_.params, corner());
      } else if constexpr (kExtras == Extras::kCap) {
        // The cap is taken while dP is still on its way.
        const float scale_over_cap = tile().scale * reciprocal(inputs().soft_cap);
        sm90::finish_products<1>(p);
        squash(p, scale_over_cap);
        if (is_edge)
          visible_entries<Fragment>(inputs(), corner(), where).fill_others(p, -kInfinity<float>);
        p.pin();
        finish_dp();
        make_capped_gradients(p, ds, inputs().soft_cap, terms, own_query());
        rounded_p.assign(p);
      } else {
        // The weights are made while dP is still on its way.
        const float scale = tile().scale;
        sm90::finish_products<1>(p);
        make_plain_weights(p, scale, terms.lse + own_query());
        if (is_edge) visible_entries<Fragment>(inputs(), corner(), where).fill_others(p, 0);
        p.pin();
        finish_dp();
        make_plain_gradients(p, ds, terms.delta + own_query());
        rounded_p.assign(p);
      }
    }

    JF_DEVICE void start_dq(typename Tiles::Dq& dq, const Step& step) const {
      shared_.exchanges[step.exchange.stage()].wait(step.exchange.parity());
      sm90::start_product<kKeys>(
          dq, shared_.exchanged[step.exchange.stage()][0].columns_from(Tiles::dq_row(group_)),
          shared_.key[0].columns_from(Tiles::dq_column(group_)));
    }

    JF_DEVICE void add_dq(const typename Tiles::Dq& dq, const Step& step, const KeyTile& tile) {
      const int warp = uniform(threadIdx.x / kWarpSize - 4);
      adder_.add(dq, shared_.dq[warp], step.dq, warp, tile.index, step.after);
    }

    JF_DEVICE void write(const KeyTile& tile, const sm90::Accumulator<kOwnColumns>& sums,
                         bool is_dv, float factor) const {
      Block::with_target(job_, tile, is_dv, own_row(), own_column(),
                         [&](const auto& target) { store_rows(sums, {factor, factor}, target); });
    }

    const Job& job_;
    Shared& shared_;
    const int group_;
    DqAdder<Tiles, kStagesDq> adder_;
    sm90::Cursor<1> key_at_;
    sm90::Cursor<kQueryStages> query_at_;
    sm90::Cursor<kOutputStages> d_output_at_;
    int steps_left_;
    Step step_;
    Step previous_;
    Span plain_;  // the queries that need no mask, for all of the warpgroup's keys
    sm90::Accumulator<kOwnColumns> dk_;
    sm90::Accumulator<kOwnColumns> dv_;
  };

  static cudaError_t launch(const AttentionBackwardParams& params, cudaStream_t stream) {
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
    JF_RETURN_IF_ERROR(job.d_output.describe(params.d_output, shape.queries, shape.heads,
                                             shape.value_size, kQueries));
    JF_RETURN_IF_ERROR(Block::plan(job, params, blocks));
    // Only the counter proves that an earlier tile's block is running, which ordered sums need.
    const bool counts = params.reproducible || job.schedule.tiles() > blocks;
    job.counter = counts ? job.workspace.counter : nullptr;
    return launch_backward<T, Module::kHopperBackward>(params, job.workspace, stream, [&] {
      return launch_persistent<Backward, Module::kHopperBackward>(
          job, lesser(blocks, job.schedule.tiles()), stream);
    });
  }
};

}  // namespace jax_fused
