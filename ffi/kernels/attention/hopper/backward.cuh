// The backward pass. A block keeps a tile of keys and values in shared memory, and passes the query
// tiles that see it, last first, each for every head of the group. Scores are formed transposed,
// with keys for rows, so that P and dS feed dV and dK straight from registers.
#pragma once

#include "kernels/attention/hopper/backward_rows.cuh"
#include "kernels/attention/hopper/dq_adder.cuh"
#include "kernels/attention/hopper/persistent.cuh"

namespace jax_fused {

// A tile of keys, as the producer describes it to the consumers.
struct KeyTile {
  Band band;     // with keys for rows
  Span follows;  // the query tiles of the key tile before
  int batch;
  int key_head;
  int chunk;
  int index;
  int first_head;
  int last_query_tile;
  int query_tiles;  // 0 after the block's last tile
  float scale;
};

template <typename T, int kHeadSize>
struct Backward {
  using Tiles = BackwardTiles<kHeadSize>;
  static constexpr int kKeys = Tiles::kKeys;
  static constexpr int kQueries = Tiles::kQueries;
  static constexpr bool kSplitsKeys = Tiles::kSplitsKeys;
  // As many as fit in shared memory.
  static constexpr int kQueryStages = kHeadSize == 128 ? 3 : 2;
  static constexpr int kOutputStages = 2;
  static constexpr bool kStagesDq = kHeadSize <= 128;
  // dQ needs both warpgroups' dS. Where nothing else does, dQ is made one step late, so that
  // neither waits for the other, and one's arithmetic overlaps the other's products.
  static constexpr bool kLags = kSplitsKeys;
  // A buffer of dS is written again only after the other warpgroup has sent a later one.
  static constexpr int kExchanges = kLags ? 3 : 2;

  struct Job {
    HeadRows query;
    HeadRows key;
    HeadRows value;
    HeadRows d_output;
    AttentionBackwardParams params;
    typename Tiles::Workspace workspace;
    Schedule schedule;  // a unit is a chunk of a key head of a sequence
    Divisor chunks;
    Divisor key_heads;
    Divisor query_chunks;
    int heads_per_chunk;
    bool is_even;
  };

  using Keys = sm90::SharedTile<T, kKeys, kHeadSize>;
  using Queries = sm90::SharedTile<T, kQueries, kHeadSize>;
  using Scores = sm90::SharedTile<T, kKeys, kQueries>;

  struct Shared {
    Keys key[1];
    Keys value[1];
    Queries query[kQueryStages];
    Queries d_output[kOutputStages];
    Scores exchanged[kExchanges][kSplitsKeys ? 1 : 2];  // dS, and P if both warpgroups need it
    std::conditional_t<kStagesDq, typename Tiles::DqPart, uint4> dq[kConsumerWarps];
    typename Tiles::RowTerms terms[kQueryStages];
    KeyTile tile;
    KeyTile next_tile;
    sm90::Pipeline<1> keys;
    sm90::Pipeline<1> values;
    sm90::Pipeline<kQueryStages> queries;
    sm90::Pipeline<kOutputStages> d_outputs;
    sm90::Mbarrier exchanges[kExchanges];
  };

  static JF_DEVICE void set_up(const Job& job, Shared& shared) {
    sm90::prefetch_map(job.query.map);
    sm90::prefetch_map(job.key.map);
    sm90::prefetch_map(job.value.map);
    sm90::prefetch_map(job.d_output.map);
    shared.keys.init(kConsumerWarps);
    shared.values.init(kConsumerWarps);
    shared.queries.init(kConsumerWarps);
    shared.d_outputs.init(kConsumerWarps);
    for (sm90::Mbarrier& exchange : shared.exchanges) exchange.init(kConsumerWarps);
  }

  // Calls visit(target) with the place of a tile's dK or dV, from (row, column) on.
  template <typename Visit>
  static JF_DEVICE void with_target(const Job& job, const KeyTile& tile, bool is_dv, int row,
                                    int column, Visit visit) {
    const AttentionBackwardParams& params = job.params;
    const AttentionShape& shape = params.inputs.shape;
    const int key = tile.index * kKeys + row;
    const int64_t key_index = tile.batch * shape.keys + key;
    const auto visit_at = [&](auto* array, int slots, int slot, int size) {
      const int64_t stride = int64_t{slots} * size;
      visit(RowsTarget<std::remove_pointer_t<decltype(array)>>{
          array + key_index * stride + int64_t{slot} * size + column, stride, shape.keys - key,
          size - column});
    };
    if (params.chunks != nullptr) {
      visit_at(params.chunks, 2 * job.chunks.template value<int>() * shape.key_heads,
               (2 * tile.chunk + is_dv) * shape.key_heads + tile.key_head,
               greater(shape.head_size, shape.value_size));
    } else {
      visit_at(static_cast<T*>(is_dv ? params.d_value : params.d_key), shape.key_heads,
               tile.key_head, is_dv ? shape.value_size : shape.head_size);
    }
  }

  static JF_DEVICE KeyTile describe(const Job& job, Ticket ticket) {
    const AttentionInputs& inputs = job.params.inputs;
    KeyTile tile;
    tile.batch = ticket.unit;
    tile.chunk = job.chunks.take_remainder(tile.batch);
    tile.key_head = job.key_heads.take_remainder(tile.batch);
    tile.index = ticket.rank;
    tile.band = band_of(inputs, tile.batch).transposed();
    tile.scale = entry_of<float>(inputs.scale, tile.batch);
    int head_chunk = tile.chunk;
    const int query_chunk = job.query_chunks.take_remainder(head_chunk);
    tile.first_head = (tile.key_head * job.params.head_chunks + head_chunk) * job.heads_per_chunk;
    const Span seen = tile.band.seen_by_any(tile.index * kKeys, kKeys).tiles(kQueries);
    const Interleaved own = interleaved(seen, job.query_chunks, query_chunk);
    tile.last_query_tile = own.last;
    tile.query_tiles = own.count;
    tile.follows = tile.index == 0
                       ? Span{}
                       : tile.band.seen_by_any((tile.index - 1) * kKeys, kKeys).tiles(kQueries);
    return tile;
  }

  static JF_DEVICE void write_if_empty(const Job& job, Ticket ticket) {
    const KeyTile tile = describe(job, ticket);
    if (tile.query_tiles > 0) return;
#pragma unroll 1
    for (int is_dv = 0; is_dv < 2; ++is_dv) {
      with_target(job, tile, is_dv, 0, 0, [](const auto& target) { target.clear(kKeys); });
    }
  }

  class Producer {
   public:
    JF_DEVICE Producer(const Job& job, Shared& shared) : job_(job), shared_(shared) {}

    JF_DEVICE void run() {
      TurnTaker turns(job_.workspace.counter);
      for (int turn; (turn = turns.take()) < job_.schedule.tiles(); turns.ask()) {
        // The description waits in shared memory, as this warp has few registers.
        __syncwarp();
        if (sm90::elect_one()) next() = describe(job_, job_.schedule.at(turn));
        __syncwarp();
        if (next().query_tiles == 0) continue;
        job_.key.template prefetch<Keys>(keys_place());
        job_.value.template prefetch<Keys>(keys_place());
        bool is_first = true;
#pragma unroll 1
        for (int i = 0; i < next().query_tiles; ++i) {
#pragma unroll 1
          for (int head = 0; head < job_.heads_per_chunk; ++head) {
            load_queries(next().first_head + head,
                         next().last_query_tile - i * job_.params.query_chunks);
            if (is_first) load_keys();
            is_first = false;
          }
        }
      }
      shared_.keys.wait_empty(key_at_);
      if (sm90::elect_one()) {
        shared_.tile.query_tiles = 0;
        shared_.keys.expect(key_at_, 0);
      }
    }

   private:
    JF_DEVICE KeyTile& next() const { return shared_.next_tile; }

    JF_DEVICE RowsPlace keys_place() const {
      return {next().batch, next().key_head, next().index * kKeys, next().band.rows};
    }

    JF_DEVICE void load_keys() {
      sm90::Cursor<1> value_at = key_at_;
      job_.value.feed(shared_.values, value_at, shared_.value, keys_place());
      shared_.keys.wait_empty(key_at_);
      if (sm90::elect_one()) {
        shared_.tile = next();
        job_.key.load(shared_.key[0], keys_place(), shared_.keys.expect(key_at_, Keys::kBytes));
      }
      key_at_.advance();
    }

    JF_DEVICE void load_queries(int head, int query_tile) {
      const RowsPlace place = {next().batch, head, query_tile * kQueries, next().band.columns};
      shared_.queries.wait_empty(query_at_);
      if (sm90::elect_one()) {
        constexpr int kTermBytes = sizeof(typename Tiles::RowTerms);
        const int index =
            job_.workspace.index(job_.params.inputs.shape, place.batch, head, query_tile);
        sm90::Mbarrier& barrier = shared_.queries.expect(query_at_, Queries::kBytes + kTermBytes);
        job_.query.load(shared_.query[query_at_.stage()], place, barrier);
        sm90::load_bytes(&shared_.terms[query_at_.stage()], job_.workspace.terms + index,
                         kTermBytes, barrier);
      }
      query_at_.advance();
      job_.d_output.feed(shared_.d_outputs, d_output_at_, shared_.d_output, place);
    }

    const Job& job_;
    Shared& shared_;
    sm90::Cursor<1> key_at_;
    sm90::Cursor<kQueryStages> query_at_;
    sm90::Cursor<kOutputStages> d_output_at_;
  };

  class Consumer {
    static constexpr int kOwnQueries = kSplitsKeys ? kQueries : kQueries / 2;
    static constexpr int kOwnColumns = kSplitsKeys ? kHeadSize : kHeadSize / 2;
    using Fragment = sm90::Accumulator<kOwnQueries>;

    // Where a step is, and the buffer of its dS.
    struct Step {
      int query_tile;
      int head;
      sm90::Cursor<kExchanges> exchange;
    };

   public:
    JF_DEVICE Consumer(const Job& job, Shared& shared, int group)
        : job_(job),
          shared_(shared),
          group_(group),
          adder_(job.workspace, job.params.reproducible) {}

    JF_DEVICE void run() {
      for (;; key_at_.advance()) {
        shared_.keys.wait_full(key_at_);
        steps_left_ = sm90::uniform(tile().query_tiles) * job_.heads_per_chunk;
        if (steps_left_ == 0) return;
        step_.query_tile = sm90::uniform(tile().last_query_tile);
        step_.head = 0;
        const Span whole = tile().band.seen_by_all(first_key(), sm90::kWarpgroupRows);
        // Queries beyond the length need no mask: their terms give them no weight.
        plain_ = {sm90::uniform(whole.begin),
                  sm90::uniform(whole.end == tile().band.columns ? INT32_MAX : whole.end)};
        shared_.values.wait_full(key_at_);
        take_step<true>();
        while (steps_left_ > 0) take_step<false>();
        if constexpr (kLags) {
          typename Tiles::Dq dq;
          start_dq(dq, previous_);
          sm90::finish_products<0>(dq);
          add_dq(dq, previous_);
        }
        const KeyTile finished = tile();
        __syncwarp();
        shared_.keys.release(key_at_);
        write(finished, dv_, true, 1);
        write(finished, dk_, false, finished.scale);
        adder_.settle(finished.index);
      }
    }

   private:
    JF_DEVICE const KeyTile& tile() const { return shared_.tile; }
    JF_DEVICE int own_row() const { return kSplitsKeys ? group_ * sm90::kWarpgroupRows : 0; }
    JF_DEVICE int own_query() const { return kSplitsKeys ? 0 : group_ * kOwnQueries; }
    JF_DEVICE int own_column() const { return kSplitsKeys ? 0 : group_ * kOwnColumns; }
    JF_DEVICE int first_key() const { return tile().index * kKeys + own_row(); }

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
      sm90::finish_products<1>(p);
      make_weights(p, terms.lse);
      sm90::finish_products<0>(ds);
      if (--steps_left_ == 0) shared_.values.release(key_at_);
      by_query(terms.delta, [&](int r, int c, float delta) {
        ds.at(r, c) = p.at(r, c) * (ds.at(r, c) - delta);
      });
      rounded_p.assign(p);
      rounded_ds.assign(ds);

      if constexpr (kLags) {
        sm90::start_product(dv_, rounded_p, d_output.columns_from(0), !kFirst);
        if constexpr (!kFirst) start_dq(dq, previous_);
        sm90::start_product(dk_, rounded_ds, query.columns_from(0), !kFirst);
        send();
        sm90::finish_products<1>(dv_, dq);
        release_d_output();
        if constexpr (!kFirst) add_dq(dq, previous_);
      } else {
        send();
        start_dq(dq, step_);
        sm90::start_product<kQueries>(dv_, exchanged[1].rows_from(0),
                                      d_output.columns_from(own_column()), !kFirst);
        sm90::start_product<kQueries>(dk_, exchanged[0].rows_from(0),
                                      query.columns_from(own_column()), !kFirst);
        sm90::finish_products<2>(dq);
        add_dq(dq, step_);
        sm90::finish_products<1>(dv_);
        release_d_output();
      }
      sm90::finish_products<0>(dk_);
      shared_.queries.release(query_at_);
      query_at_.advance();

      previous_ = step_;
      step_.exchange.advance();
      if (++step_.head == job_.heads_per_chunk) {
        step_.head = 0;
        step_.query_tile -= job_.params.query_chunks;
      }
    }

    // Calls visit(r, c, term) for each entry of a Fragment, with the term of its query.
    template <typename Visit>
    JF_DEVICE void by_query(const float* terms, Visit visit) const {
#pragma unroll
      for (int c = 0; c < Fragment::kPerRow; c += 2) {
        const float2 pair =
            *reinterpret_cast<const float2*>(terms + own_query() + Fragment::column(c));
#pragma unroll
        for (int i = 0; i < 4; ++i) visit(i / 2, c + i % 2, i % 2 ? pair.y : pair.x);
      }
    }

    // Everything that makes a logit more than a scaled score belongs here.
    JF_DEVICE void make_weights(Fragment& scores, const float* lse) const {
      const float scale = tile().scale * kLog2E;
      by_query(lse, [&](int r, int c, float base) {
        scores.at(r, c) = fast_exp2(fmaf(scores.at(r, c), scale, -base));
      });
      const int query = step_.query_tile * kQueries + own_query();
      if (!plain_.holds(query, kOwnQueries))
        hide_outside(tile().band, first_key(), query, 0, scores);
      scores.pin();
    }

    JF_DEVICE void start_dq(typename Tiles::Dq& dq, const Step& step) const {
      shared_.exchanges[step.exchange.stage()].wait(step.exchange.parity());
      sm90::start_product<kKeys>(
          dq, shared_.exchanged[step.exchange.stage()][0].columns_from(Tiles::dq_row(group_)),
          shared_.key[0].columns_from(Tiles::dq_column(group_)));
    }

    JF_DEVICE void add_dq(const typename Tiles::Dq& dq, const Step& step) {
      const int warp = sm90::uniform(threadIdx.x / kWarpSize - 4);
      const int index = job_.workspace.index(job_.params.inputs.shape, tile().batch,
                                             tile().first_head + step.head, step.query_tile);
      adder_.add(dq, reinterpret_cast<typename Tiles::DqPart*>(shared_.dq + warp),
                 index * kConsumerWarps + warp, tile().index,
                 tile().follows.holds(step.query_tile, 1));
    }

    JF_DEVICE void write(const KeyTile& tile, const sm90::Accumulator<kOwnColumns>& sums,
                         bool is_dv, float factor) const {
      with_target(job_, tile, is_dv, own_row(), own_column(),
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
    if (job.workspace.lay_out(params.workspace, shape) > params.workspace_bytes)
      return cudaErrorInvalidValue;
    const int chunks = params.head_chunks * params.query_chunks;
    job.params = params;
    job.is_even = is_even(in) && params.query_chunks == 1;
    job.chunks = Divisor(chunks);
    job.key_heads = Divisor(shape.key_heads);
    job.query_chunks = Divisor(params.query_chunks);
    job.heads_per_chunk = shape.heads / shape.key_heads / params.head_chunks;
    const int64_t row_bytes =
        sizeof(T) * (shape.head_size + shape.value_size) + sizeof(float) * kHeadSize;
    job.schedule = plan_schedule(
        shape.batch * shape.key_heads * chunks, ceil_div(shape.keys, kKeys), params.query_chunks,
        row_bytes * shape.queries * job.heads_per_chunk, is_even(in), blocks);

    const Grid rows = {int64_t{shape.batch} * shape.heads * job.workspace.query_tiles,
                       kRowsThreads};
    JF_RETURN_IF_ERROR(
        jax_fused::launch(prepare_backward<T, Tiles>, rows, stream, params, job.workspace));
    JF_RETURN_IF_ERROR(
        launch_persistent<Backward>(job, lesser(blocks, job.schedule.tiles()), stream));
    const auto finish =
        params.unscaled_d_query ? finish_d_query<float, Tiles> : finish_d_query<T, Tiles>;
    return jax_fused::launch(finish, rows, stream, params, job.workspace);
  }
};

}  // namespace jax_fused
