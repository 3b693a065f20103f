// The forward pass. A block takes a tile of queries past the key tiles that it sees, last first.
#pragma once

#include "kernels/attention/hopper/head_rows.cuh"
#include "kernels/attention/hopper/persistent.cuh"
#include "kernels/attention/online_softmax.cuh"
#include "kernels/attention/sequence.cuh"
#include "kernels/attention/store_rows.cuh"

namespace jax_fused {

struct ForwardJob {
  HeadRows query;
  HeadRows key;
  HeadRows value;
  AttentionParams params;
  Schedule schedule;  // a unit is a query head of a sequence
  Divisor heads;
  Divisor group;
  int query_tiles;
  bool is_even;
};

// A tile of queries, as the producer describes it to the consumers.
struct QueryTile {
  Band band;
  int batch;
  int head;
  int row;
  int last_key_tile;
  int steps;  // 0 after the block's last tile
  float scale;
};

template <typename T, int kHeadSize>
struct Forward {
  static constexpr int kQueries = kConsumerGroups * sm90::kWarpgroupRows;
  static constexpr int kKeys = kHeadSize <= 128 ? 128 : 64;
  // As many as fit in shared memory.
  static constexpr int kQueryStages = kHeadSize <= 128 ? 2 : 1;
  static constexpr int kStages = kHeadSize == 64 ? 4 : 2;
  // A tile's description outlives its queries by up to two more tiles.
  static constexpr int kDescriptions = 4;

  using Job = ForwardJob;
  using Queries = sm90::SharedTile<T, kQueries, kHeadSize>;
  using Keys = sm90::SharedTile<T, kKeys, kHeadSize>;

  struct Shared {
    Queries query[kQueryStages];
    Keys key[kStages];
    Keys value[kStages];
    QueryTile tiles[kDescriptions];
    sm90::Pipeline<kQueryStages> queries;
    sm90::Pipeline<kStages> keys;
    sm90::Pipeline<kStages> values;
  };

  static JF_DEVICE void set_up(const Job& job, Shared& shared) {
    sm90::prefetch_map(job.query.map);
    sm90::prefetch_map(job.key.map);
    sm90::prefetch_map(job.value.map);
    shared.queries.init(kConsumerWarps);
    shared.keys.init(kConsumerWarps);
    shared.values.init(kConsumerWarps);
  }

  // The index of a row of the output, and of the log-sum-exp.
  static JF_DEVICE int row_index(const Job& job, const QueryTile& tile, int row) {
    const AttentionShape& shape = job.params.inputs.shape;
    return (tile.batch * shape.queries + tile.row + row) * shape.heads + tile.head;
  }

  static JF_DEVICE RowsTarget<T> output_of(const Job& job, const QueryTile& tile, int row) {
    const AttentionShape& shape = job.params.inputs.shape;
    return {
        static_cast<T*>(job.params.output) + int64_t{row_index(job, tile, row)} * shape.value_size,
        int64_t{shape.heads} * shape.value_size, shape.queries - tile.row - row, shape.value_size};
  }

  static JF_DEVICE QueryTile describe(const Job& job, Ticket ticket) {
    QueryTile tile;
    tile.batch = ticket.unit;
    tile.head = job.heads.take_remainder(tile.batch);
    tile.row = (job.query_tiles - 1 - ticket.rank) * kQueries;
    tile.band = band_of(job.params.inputs, tile.batch);
    tile.scale = entry_of<float>(job.params.inputs.scale, tile.batch) * kLog2E;
    const Span key_tiles = tile.band.seen_by_any(tile.row, kQueries).tiles(kKeys);
    tile.last_key_tile = key_tiles.end - 1;
    tile.steps = key_tiles.end - key_tiles.begin;
    return tile;
  }

  static JF_DEVICE void write_if_empty(const Job& job, Ticket ticket) {
    const QueryTile tile = describe(job, ticket);
    if (tile.steps > 0) return;
    const RowsTarget<T> output = output_of(job, tile, 0);
    output.clear(kQueries);
    if (job.params.lse == nullptr) return;
#pragma unroll 1
    for (int row = sm90::lane_index(); row < lesser(output.rows, kQueries); row += kWarpSize) {
      job.params.lse[row_index(job, tile, row)] = -kInfinity<float>;
    }
  }

  class Producer {
   public:
    JF_DEVICE Producer(const Job& job, Shared& shared) : job_(job), shared_(shared) {}

    // Values follow their keys by one step, in the order in which the consumers need them.
    JF_DEVICE void run() {
      TurnTaker turns(job_.params.counter);
      for (int turn; (turn = turns.take()) < job_.schedule.tiles();) {
        const QueryTile tile = describe(job_, job_.schedule.at(turn));
        if (tile.steps == 0) {
          turns.ask();
          continue;
        }
        const RowsPlace queries = {tile.batch, tile.head, tile.row, tile.band.rows};
        RowsPlace keys = {tile.batch, job_.group.quotient(tile.head), tile.last_key_tile * kKeys,
                          tile.band.columns};
        if (kQueryStages == 1) {
          job_.query.template prefetch<Queries>(queries);
          load_keys(keys);
        }
        publish(tile, Queries::kBytes, [&](Queries& target, sm90::Mbarrier& barrier) {
          job_.query.load(target, queries, barrier);
        });
        if (kQueryStages > 1) load_keys(keys);
        if (tile.steps == 1) turns.ask();
#pragma unroll 1
        for (int left = tile.steps - 1; left > 0; --left) {
          if (left == 1) turns.ask();
          keys.row -= kKeys;
          load_keys(keys);
        }
      }
      load_owed_values();
      publish(QueryTile{}, 0, [](Queries&, sm90::Mbarrier&) {});
    }

   private:
    template <typename Load>
    JF_DEVICE void publish(const QueryTile& tile, int bytes, Load load) {
      shared_.queries.wait_empty(query_at_);
      if (sm90::elect_one()) {
        shared_.tiles[published_ % kDescriptions] = tile;
        load(shared_.query[query_at_.stage()], shared_.queries.expect(query_at_, bytes));
      }
      ++published_;
      query_at_.advance();
    }

    JF_DEVICE void load_keys(const RowsPlace& place) {
      job_.key.feed(shared_.keys, key_at_, shared_.key, place);
      load_owed_values();
      owed_ = place;
    }

    JF_DEVICE void load_owed_values() {
      if (owed_.length > 0) job_.value.feed(shared_.values, value_at_, shared_.value, owed_);
    }

    const Job& job_;
    Shared& shared_;
    sm90::Cursor<kQueryStages> query_at_;
    sm90::Cursor<kStages> key_at_;
    sm90::Cursor<kStages> value_at_;
    uint32_t published_ = 0;
    RowsPlace owed_ = {};
  };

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
          if (correction.is_needed) {
            output_.for_each([&](float& sum, int r, int) { sum *= correction.factors[r]; });
          }
          weights_.assign(scores_);
          accumulate = true;
        }
        const OnlineSoftmax finished = softmax_;
        const QueryTile& finished_tile = tile();
        ++tile_count_;
        if (!open_tile()) {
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
    JF_DEVICE void wait_for_turn() {
      shared_.keys.wait_full(key_at_);
      turns_.wait();
    }

    JF_DEVICE bool open_tile() {
      shared_.queries.wait_full(query_at_);
      steps_left_ = sm90::uniform(tile().steps);
      key_ = sm90::uniform(tile().last_key_tile * kKeys);
      // The maximum is taken before scaling, and -inf times 0 is NaN. So a scale that isn't
      // positive gives its sign to the scores, in the branch that edge tiles take.
      scale_ = fmaxf(fabsf(tile().scale), 1e-30f);
      const Span whole = tile().scale < 0
                             ? Span{}
                             : tile().band.seen_by_all(tile().row + row_, sm90::kWarpgroupRows);
      plain_ = {sm90::uniform(whole.begin), sm90::uniform(whole.end)};
      return steps_left_ > 0;
    }

    JF_DEVICE void start_step(bool accumulate) {
      wait_for_turn();
      start_scores();
      start_output(accumulate);
      turns_.pass();
    }

    JF_DEVICE void start_scores() {
      sm90::start_product<kHeadSize>(scores_, shared_.query[query_at_.stage()].rows_from(row_),
                                     shared_.key[key_at_.stage()].rows_from(0));
    }

    JF_DEVICE void start_output(bool accumulate) {
      shared_.values.wait_full(value_at_);
      sm90::start_product(output_, weights_, shared_.value[value_at_.stage()].columns_from(0),
                          accumulate);
    }

    JF_DEVICE void finish_output() {
      // This has ended already. But its loop keeps ptxas from moving the next wait ahead of the
      // softmax, which would then no longer overlap the product.
      shared_.values.wait_full(value_at_);
      sm90::finish_products<0>(output_, scores_);
      shared_.values.release(value_at_);
      value_at_.advance();
    }

    template <bool kFirst, int kPending>
    JF_DEVICE OnlineSoftmax::Correction take_softmax() {
      sm90::finish_products<kPending>(scores_);
      shared_.keys.release(key_at_);
      key_at_.advance();
      if (--steps_left_ == 0) {
        shared_.queries.release(query_at_);
        query_at_.advance();
      }
      if (!plain_.holds(key_, kKeys)) shape_logits();
      key_ -= kKeys;
      const auto correction = softmax_.template absorb<kFirst>(scores_, scale_);
      scores_.pin();
      return correction;
    }

    // Everything that makes a logit more than a scaled score.
    JF_DEVICE void shape_logits() {
      if (tile().scale < 0) scores_.for_each([](float& score, int, int) { score = -score; });
      hide_outside(tile().band, tile().row + row_, key_, -kInfinity<float>, scores_);
    }

    JF_DEVICE void write(const QueryTile& tile, const OnlineSoftmax& softmax) {
      const RowsTarget<T> output = output_of(job_, tile, row_);
      float factors[2];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        float lse;
        softmax.finish(r, factors[r], lse);
        if (job_.params.lse != nullptr && threadIdx.x % 4 == 0 && output_.row(r) < output.rows) {
          job_.params.lse[row_index(job_, tile, row_ + output_.row(r))] = lse;
        }
      }
      store_rows(output_, factors, output);
    }

    const Job& job_;
    Shared& shared_;
    const int row_;  // the warpgroup's first, within a tile
    const sm90::Turns<kConsumerGroups> turns_;
    sm90::Cursor<kQueryStages> query_at_;
    sm90::Cursor<kStages> key_at_;
    sm90::Cursor<kStages> value_at_;
    uint32_t tile_count_ = 0;
    int steps_left_;
    int key_;
    Span plain_;  // the keys whose logits are just scaled scores, for all of the warpgroup's rows
    float scale_;
    OnlineSoftmax softmax_;
    sm90::Accumulator<kKeys> scores_;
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
    job.params = params;
    job.is_even = is_even(in);
    job.heads = Divisor(shape.heads);
    job.group = Divisor(shape.heads / shape.key_heads);
    job.query_tiles = ceil_div(shape.queries, kQueries);
    const int64_t key_head_bytes = sizeof(T) * shape.keys * (shape.head_size + shape.value_size);
    job.schedule = plan_schedule(shape.batch * shape.heads, job.query_tiles, job.group.value(),
                                 key_head_bytes, job.is_even, blocks);
    if (job.is_even || job.schedule.tiles() <= blocks) {
      job.params.counter = nullptr;
    } else {
      JF_RETURN_IF_ERROR(cudaMemsetAsync(params.counter, 0, sizeof(int), stream));
    }
    return launch_persistent<Forward>(job, lesser(blocks, job.schedule.tiles()), stream);
  }
};

}  // namespace jax_fused
