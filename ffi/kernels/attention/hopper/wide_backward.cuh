// The Hopper backward pass for heads above 256. A launch makes 256 columns of each gradient. A
// block keeps a tile of keys and values, and passes the query tiles that see it:
//
//   S^T = K Q^T;  dP^T = V dO^T;  P, dS = the policy's weights and gradients
//   dV += P^T dO;  dK += dS^T Q;  dQ += dS K
//
// The keys and values fill most of shared memory, so Q and dO pass through it slab by slab. The
// launch's own slabs come last, and stay for dV and dK. Each warpgroup forms the scores of half of
// the queries, and then half of the columns of the gradients.
#pragma once

#include "kernels/attention/hopper/backward_block.cuh"
#include "kernels/attention/hopper/dq_adder.cuh"
#include "kernels/attention/hopper/slab_ring.cuh"

namespace jax_fused::hopper {

// An array's slabs, as those whose columns this launch makes and the others.
struct SlabParts {
  int first_own;
  int own;
  int others;

  JF_DEVICE SlabParts(const TmaRows& rows, int first_column)
      : first_own(first_column / sm90::kSlabColumns),
        own(clamped(rows.slabs - first_own, 0, kPartSlabs)),
        others(rows.slabs - own) {}

  JF_DEVICE int other(int i) const { return i < first_own ? i : i + own; }
};

template <typename T, typename Traits, typename Policy>
struct WideBackward {
  using Job = WithOperands<BackwardJob<Traits>, typename Policy::Operands>;
  using Tiles = KeyTiles<T, Traits, Policy, Job>;
  using QueryStep = typename Tiles::QueryStep;
  using Ring = SlabRing<T, 2 * kPartSlabs + 1>;

  static constexpr int kKeys = Traits::kKeys;
  static constexpr int kQueries = Traits::kQueries;
  static constexpr int kSteps = 2;
  static constexpr int kGroups = kConsumerGroups;
  static constexpr bool kMayBeBanded = false;
  static constexpr int kProducerRegisters = 56;

  struct Shared {
    sm90::SharedTile<T, kKeys, Traits::kHeadSize> key[1];
    sm90::SharedTile<T, kKeys, Traits::kValueSize> value;
    typename Ring::Slots slots;
    sm90::SharedTile<T, kKeys, kQueries> weights;
    sm90::SharedTile<T, kKeys, kQueries> d_scores;
    RowStats<kQueries> stats[kSteps];
    QueryStep descriptions[kSteps];
    KeyTile tile;
    KeyTile next_tile;
    sm90::Pipeline<1, sm90::Readers::kLanes> keys;  // with the values
    sm90::Pipeline<kSteps, sm90::Readers::kLanes> steps;
    typename Ring::Pipeline slabs;
  };

  // Products take only the slabs that a head has, so there are none to clear.
  static JF_DEVICE void clear_tiles(const Job&, Shared&, int, int) {}

  static JF_DEVICE void set_up(const Job&, Shared& shared) {
    shared.keys.init(kConsumerWarps);
    shared.steps.init(kConsumerWarps);
    shared.slabs.init(kConsumerWarps);
  }

  static JF_DEVICE void use_spare_warp(const Job&, Shared&, int) {}

  static JF_DEVICE void write_if_empty(const Job& job, int turn) {
    if (job.first_column == 0) write_keys_if_empty<Tiles>(job, job.scheduler.at(turn));
  }

  template <bool>
  class Producer {
   public:
    JF_DEVICE Producer(const Job& job, Shared& shared)
        : job_(job), shared_(shared), ring_{shared.slots, shared.slabs} {}

    JF_DEVICE void run() {
      PrologueBarrier().pass();
      TileFetcher fetcher(job_.counter);
      for (int turn; (turn = fetcher.take()) < job_.scheduler.tiles();) {
        keep_in(shared_.next_tile, Tiles::describe(job_, job_.scheduler.at(turn)));
        if (next().steps.count > 0) {
          load_keys();
          next().steps.template for_each<false>(
              Tiles::class_at(job_, next()), [&](int step, int tile_class) {
                const int head = Tiles::take_head(job_, next(), step);
                load_step(head, step, tile_class);
              });
        }
        fetcher.ask();
      }
      shared_.keys.wait_empty(key_at_);
      if (sm90::elect_one()) {
        shared_.tile.steps.count = 0;  // tells the consumers to end
        shared_.keys.expect(key_at_, 0);
      }
    }

   private:
    JF_DEVICE const KeyTile& next() const { return shared_.next_tile; }

    JF_DEVICE void load_keys() {
      const RowsPlace place =
          RowsPlace::of_keys(next().sequence, next().key_head, next().index * kKeys);
      shared_.keys.wait_empty(key_at_);
      const int of_keys = job_.key.template copy_or_count<false>(shared_.key[0], place);
      const int of_values = job_.value.template copy_or_count<false>(shared_.value, place);
      if (sm90::elect_one()) {
        shared_.tile = next();
        sm90::Mbarrier& barrier = shared_.keys.expect(key_at_, of_keys + of_values);
        if (of_keys > 0) job_.key.load(shared_.key[0], place, barrier);
        if (of_values > 0) job_.value.load(shared_.value, place, barrier);
      }
      key_at_.advance();
    }

    JF_DEVICE void load_step(int head, int query, int tile_class) {
      const QueryStep step = Tiles::describe_step(job_, next(), head, query, tile_class);
      const int key = next().index * kKeys;
      Policy(job_).prefetch(step.constants, next().sequence, head, {query, query + kQueries},
                            {key, key + kKeys}, tile_class);
      shared_.steps.wait_empty(step_at_);
      if (sm90::elect_one()) {
        constexpr int kBytes = sizeof(RowStats<kQueries>);
        shared_.descriptions[step_at_.stage()] = step;
        sm90::load_bytes(&shared_.stats[step_at_.stage()], job_.workspace.stats + step.index,
                         kBytes, shared_.steps.expect(step_at_, kBytes));
      }
      step_at_.advance();
      const RowsPlace place = RowsPlace::of_queries(next().sequence, head, query);
      feed<false>(job_.d_output, place);
      feed<false>(job_.query, place);
      feed<true>(job_.d_output, place);
      feed<true>(job_.query, place);
    }

    template <bool kOwn>
    JF_DEVICE void feed(const TmaRows& rows, const RowsPlace& place) {
      const SlabParts parts(rows, job_.first_column);
#pragma unroll 1
      for (int i = 0; i < (kOwn ? parts.own : parts.others); ++i)
        ring_.feed(rows, place, kOwn ? parts.first_own + i : parts.other(i));
    }

    const Job& job_;
    Shared& shared_;
    Ring ring_;
    sm90::Cursor<1> key_at_;
    sm90::Cursor<kSteps> step_at_;
  };

  class Consumer {
   public:
    JF_DEVICE Consumer(const Job& job, Shared& shared, int group)
        : job_(job),
          shared_(shared),
          ring_{shared.slots, shared.slabs},
          group_(group),
          adder_(job.workspace, nullptr, job.params.reproducible) {}

    JF_DEVICE void run() {
      for (sm90::Cursor<1> key_at;; key_at.advance()) {
        shared_.keys.wait_full(key_at);
        int steps_left = uniform(shared_.tile.steps.count);
        if (steps_left == 0) return;
#pragma unroll
        for (int i = 0; i < kGroupSlabs; ++i) dk_[i] = dv_[i] = {};
        do {
          take_step();
        } while (--steps_left > 0);
        const KeyTile finished = shared_.tile;
        shared_.keys.release(key_at);
        write(finished, dv_, true, job_.params.inputs.dropout.boost);
        write(finished, dk_, false, finished.scale);
        adder_.end_tile(finished.index);
      }
    }

   private:
    static constexpr int kGroupSlabs = kPartSlabs / kConsumerGroups;
    static constexpr int kOwnQueries = kQueries / kConsumerGroups;
    using Fragment = sm90::Accumulator<kOwnQueries>;
    using Gradient = sm90::Accumulator<sm90::kSlabColumns>[kGroupSlabs];

    JF_DEVICE int own_query() const { return group_ * kOwnQueries; }
    JF_DEVICE int own_column(int i) const {
      return job_.first_column + (group_ * kGroupSlabs + i) * sm90::kSlabColumns;
    }

    static JF_DEVICE void meet_other_group() { sm90::meet<kConsumerWarps * kWarpSize>(1); }

    JF_DEVICE void take_step() {
      const SlabParts of_output(job_.d_output, job_.first_column);
      const SlabParts of_query(job_.query, job_.first_column);
      Fragment p = {}, ds = {};
      add_scores<false>(ds, shared_.value, of_output);
      add_scores<false>(p, shared_.key[0], of_query);
      typename Ring::Cursor kept = ring_.at;
      add_scores<true>(ds, shared_.value, of_output);
      add_scores<true>(p, shared_.key[0], of_query);
      shared_.steps.wait_full(step_at_);
      exchange_gradients(p, ds);

      // Where a slab doesn't exist, the product reads another and its result isn't stored.
      start_gradient(dv_, shared_.weights, kept, 0);
      start_gradient(dk_, shared_.d_scores, kept, of_output.own);
      sm90::finish_products<kGroupSlabs>(dv_[0], dv_[1]);
      ring_.release(kept, of_output.own);
      sm90::finish_products<0>(dk_[0], dk_[1]);
      ring_.release(kept, of_query.own);
      add_dq();
      shared_.steps.release(step_at_);
      step_at_.advance();
    }

    template <bool kOwn, typename Tile>
    JF_DEVICE void add_scores(Fragment& sums, const Tile& tile, const SlabParts& parts) {
      ring_.template add_products<kOwn>(
          sums,
          [&](int i) { return tile.rows_from(0, kOwn ? parts.first_own + i : parts.other(i)); },
          own_query(), kOwn ? parts.own : parts.others);
    }

    // Turns the scores and dP into the weights and dS, and shares those with the other warpgroup.
    JF_DEVICE void exchange_gradients(Fragment& p, Fragment& ds) {
      const KeyTile& tile = shared_.tile;
      const QueryStep& step = shared_.descriptions[step_at_.stage()];
      const int where = uniform(step.query_and_class), key = tile.index * kKeys;
      const Span inner = tile.sequence.band.transposed().seen_by_all(key, kKeys);
      const bool is_edge =
          where & kMixedArrays || !inner.holds((where & ~kClassBits) + own_query(), kOwnQueries);
      const auto describe = [&] {
        return Tiles::gradient_tile(job_, tile, step, shared_.stats[step_at_.stage()], where, key,
                                    own_query(), is_edge, job_.first_column == 0);
      };
      sm90::Rounded<T, kOwnQueries> rounded_p, rounded_ds;
      Policy(job_).make_gradients(p, ds, step.constants, describe, FinishedProducts(),
                                  [&] { rounded_p.assign(p); });
      rounded_ds.assign(ds);
      meet_other_group();
      rounded_p.store(shared_.weights, 0, own_query());
      rounded_ds.store(shared_.d_scores, 0, own_query());
      sm90::fence_shared_proxies();
      meet_other_group();
    }

    JF_DEVICE void start_gradient(Gradient& sums, const sm90::SharedTile<T, kKeys, kQueries>& left,
                                  typename Ring::Cursor kept, int first) {
#pragma unroll
      for (int i = 0; i < kGroupSlabs; ++i) {
        const auto& slab = ring_.after(kept, first + group_ * kGroupSlabs + i);
        sums[i].pin();
        sm90::start_product<kQueries>(sums[i], left.rows_from(0), slab.columns_from(0), true);
      }
    }

    JF_DEVICE void add_dq() {
      const QueryStep& step = shared_.descriptions[step_at_.stage()];
#pragma unroll 1
      for (int i = 0; i < kGroupSlabs && own_column(i) < job_.params.inputs.shape.head_size; ++i) {
        DqSums<Traits> dq;
        sm90::start_product<kKeys>(dq, shared_.d_scores.columns_from(0),
                                   shared_.key[0].columns_from(own_column(i)));
        sm90::finish_products<0>(dq);
        const int warp = own_column(i) / Traits::kDqColumns * Traits::kDqGroupWarps +
                         uniform(sm90::warp_in_group());
        adder_.add(dq, nullptr, {uniform(step.dq.strip), uniform(step.dq.rows)}, warp,
                   shared_.tile.index, uniform(step.after));
      }
    }

    JF_DEVICE void write(const KeyTile& tile, const Gradient& sums, bool is_dv,
                         float factor) const {
#pragma unroll
      for (int i = 0; i < kGroupSlabs; ++i) {
        Tiles::with_target(job_, tile, is_dv, 0, own_column(i), [&](const auto& target) {
          store_rows(sums[i], {factor, factor}, target);
        });
      }
    }

    const Job& job_;
    Shared& shared_;
    Ring ring_;
    const int group_;
    DqAdder<Traits> adder_;
    sm90::Cursor<kSteps> step_at_;
    Gradient dk_;
    Gradient dv_;
  };
};

}  // namespace jax_fused::hopper
