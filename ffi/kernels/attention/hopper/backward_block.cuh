// The backward pass: what a block holds, and how it finds its work. It keeps a tile of keys and
// values, and passes the query tiles that see it, last first, each for every head of the group.
#pragma once

#include "kernels/attention/dropout.cuh"
#include "kernels/attention/hopper/backward_job.cuh"
#include "kernels/attention/logit_terms.cuh"
#include "kernels/attention/store_rows.cuh"
#include "kernels/attention/visibility.cuh"

namespace jax_fused {

// A tile of keys, as the producer describes it to the consumers.
struct KeyTile {
  Sequence sequence;
  int key_head;
  int chunk;
  int index;
  int first_head;
  int last_query_tile;
  Steps steps;  // none after the block's last tile
  float scale;
};

// What comes with each stage of queries.
struct alignas(16) QueryStep {
  int query_and_sight;
  int head;
  int index;  // in the workspace
  int after;  // as DqAdder takes it
  DrawSource draws;
  float slope;
};

template <typename T, int kHeadSize>
struct BackwardBlock {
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
  static constexpr int kProducerRegisters = 40;

  struct Job {
    HeadRows query;
    HeadRows key;
    HeadRows value;
    HeadRows d_output;
    AttentionBackwardParams params;
    typename Tiles::Workspace workspace;
    Schedule schedule;  // a unit is a chunk of a key head of a batch entry
    Divisor chunks;
    Divisor key_heads;
    Divisor query_chunks;
    Divisor heads_per_chunk;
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
    QueryStep steps[kQueryStages];
    KeyTile tile;
    KeyTile next_tile;
    sm90::Pipeline<1, sm90::Readers::kLanes> keys;
    sm90::Pipeline<1> values;
    sm90::Pipeline<kQueryStages, sm90::Readers::kLanes> queries;
    sm90::Pipeline<kOutputStages> d_outputs;
    sm90::Mbarrier exchanges[kExchanges];
  };

  static JF_DEVICE void clear_tiles(const Job& job, Shared& shared) {
    job.query.clear(shared.query);
    job.key.clear(shared.key);
    job.value.clear(shared.value);
    job.d_output.clear(shared.d_output);
  }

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
    const int64_t key_index = tile.sequence.batch * shape.keys + tile.sequence.keys.start + key;
    const auto visit_at = [&](auto* array, int slots, int slot, int size) {
      const int64_t stride = int64_t{slots} * size;
      visit(RowsTarget<std::remove_pointer_t<decltype(array)>>{
          array + key_index * stride + int64_t{slot} * size + column, stride,
          tile.sequence.keys.size - key, size - column});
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

  // Turns a step into its query, and returns its head.
  static JF_DEVICE int take_head(const Job& job, const KeyTile& tile, int& step) {
    const int head = tile.first_head + job.heads_per_chunk.take_remainder(step);
    step = (tile.last_query_tile - step * job.params.query_chunks) * kQueries;
    return head;
  }

  static JF_DEVICE auto sight_at(const Job& job, const KeyTile& tile) {
    return [&](int step) {
      const int head = take_head(job, tile, step);
      return sight_of(job.params.inputs, tile.sequence.batch, head, step, tile.index * kKeys);
    };
  }

  // For a whole warp, like the next.
  static JF_DEVICE KeyTile describe(const Job& job, Ticket ticket) {
    const AttentionInputs& inputs = job.params.inputs;
    const int heads = job.heads_per_chunk.template value<int>();
    KeyTile tile;
    int batch = ticket.unit;
    tile.chunk = job.chunks.take_remainder(batch);
    tile.key_head = job.key_heads.take_remainder(batch);
    tile.index = ticket.rank;
    tile.scale = entry_of<float>(inputs.scale, batch);
    tile.sequence = locate(inputs, inputs.keys, kKeys, batch, tile.index);
    int head_chunk = tile.chunk;
    const int query_chunk = job.query_chunks.take_remainder(head_chunk);
    tile.first_head = (tile.key_head * job.params.head_chunks + head_chunk) * heads;
    const Span seen =
        tile.sequence.band.transposed().seen_by_any(tile.index * kKeys, kKeys).tiles(kQueries);
    const Interleaved own = interleaved(seen, job.query_chunks, query_chunk);
    tile.last_query_tile = own.last;
    tile.steps = Steps::survey(inputs, own.count * heads, sight_at(job, tile));
    return tile;
  }

  static JF_DEVICE void write_if_empty(const Job& job, Ticket ticket) {
    const KeyTile tile = describe(job, ticket);
    if (tile.steps.count > 0) return;
#pragma unroll 1
    for (int is_dv = 0; is_dv < 2; ++is_dv) {
      with_target(job, tile, is_dv, 0, 0, [](const auto& target) { target.clear(kKeys); });
    }
  }

  static JF_DEVICE void use_spare_warp(const Job&, Shared&, int) {}

  class Producer {
   public:
    JF_DEVICE Producer(const Job& job, Shared& shared) : job_(job), shared_(shared) {}

    JF_DEVICE void run() {
      TurnTaker turns(job_.workspace.counter);
      for (int turn; (turn = turns.take()) < job_.schedule.tiles(); turns.ask()) {
        // The description waits in shared memory, as this warp has few registers.
        const KeyTile described = describe(job_, job_.schedule.at(turn));
        if (described.steps.count == 0) continue;
        __syncwarp();
        if (sm90::elect_one()) shared_.next_tile = described;
        __syncwarp();
        job_.key.template prefetch<Keys>(keys_place());
        job_.value.template prefetch<Keys>(keys_place());
        bool is_first = true;
        next().steps.for_each(sight_at(job_, next()), [&](int step, int sight) {
          const int head = take_head(job_, next(), step);
          load_queries(head, step, sight);
          if (is_first) load_keys();
          is_first = false;
        });
      }
      shared_.keys.wait_empty(key_at_);
      if (sm90::elect_one()) {
        shared_.tile.steps.count = 0;
        shared_.keys.expect(key_at_, 0);
      }
    }

   private:
    JF_DEVICE const KeyTile& next() const { return shared_.next_tile; }

    JF_DEVICE RowsPlace keys_place() const {
      const Sequence& sequence = next().sequence;
      return {sequence.batch, next().key_head, next().index * kKeys, sequence.keys.start,
              sequence.band.columns};
    }

    JF_DEVICE void load_keys() {
      sm90::Cursor<1> value_at = key_at_;
      job_.value.feed(shared_.values, value_at, shared_.value, keys_place());
      job_.key.feed(shared_.keys, key_at_, shared_.key, keys_place(),
                    [&](int) { shared_.tile = next(); });
    }

    // One more than the last key tile before this one that the queries see, or 0.
    JF_DEVICE int last_visitor(int head, int query) const {
      const Sequence& sequence = next().sequence;
      const int first = sequence.band.seen_by_any(query, kQueries).begin / kKeys;
#pragma unroll 1
      for (int end = next().index; end > first; end -= kWarpSize) {
        const int own = end - 1 - sm90::lane_index();
        const uint32_t seen = __ballot_sync(
            ~0u,
            own >= first && sight_of(job_.params.inputs, sequence.batch, head, query, own * kKeys));
        if (seen != 0) return end + 1 - __ffs(seen);
      }
      return 0;
    }

    JF_DEVICE void load_queries(int head, int query, int sight) {
      const AttentionInputs& inputs = job_.params.inputs;
      const Sequence& sequence = next().sequence;
      const int after = job_.params.reproducible ? last_visitor(head, query) : 0;
      const int key = next().index * kKeys;
      const DrawSource draws =
          inputs.dropout.seed.data ? DrawSource::of(inputs.dropout, sequence, head) : DrawSource{};
      const float slope = slope_of(inputs, sequence.batch, head);
      prefetch_bias(inputs, sequence.batch, head, {query, query + kQueries}, {key, key + kKeys});
      const RowsPlace place = {sequence.batch, head, query, sequence.queries.start,
                               sequence.band.rows};
      shared_.queries.wait_empty(query_at_);
      if (sm90::elect_one()) {
        constexpr int kTermBytes = sizeof(typename Tiles::RowTerms);
        const int stage = query_at_.stage();
        const int index = job_.workspace.index(inputs.shape, sequence, head, query / kQueries);
        shared_.steps[stage] = {query + sight, head, index, after, draws, slope};
        sm90::Mbarrier& barrier =
            shared_.queries.expect(query_at_, job_.query.template bytes<Queries>() + kTermBytes);
        job_.query.load(shared_.query[stage], place, barrier);
        sm90::load_bytes(&shared_.terms[stage], job_.workspace.terms + index, kTermBytes, barrier);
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
};

}  // namespace jax_fused
