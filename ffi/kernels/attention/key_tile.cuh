// A backward pass as tiles of keys: their order, the queries that see each, and where dK and dV go.
#pragma once

#include "kernels/attention/backward_workspace.cuh"
#include "kernels/attention/dropout.cuh"
#include "kernels/attention/logit_terms.cuh"
#include "kernels/attention/schedule.h"
#include "kernels/attention/store_rows.cuh"
#include "kernels/attention/visibility.cuh"

namespace jax_fused {

template <typename Tiles>
struct BackwardWork {
  AttentionBackwardParams params;
  BackwardWorkspace<Tiles> workspace;
  Schedule schedule;  // a unit is a chunk of a key head of a batch entry
  Divisor chunks;
  Divisor key_heads;
  Divisor query_chunks;
  Divisor heads_per_chunk;
  bool is_even;
  bool is_banded;
};

struct KeyTile {
  Sequence sequence;
  int key_head;
  int chunk;
  int index;
  int first_head;
  int last_query_tile;
  Steps steps;
  float scale;
};

// What comes with each stage of queries.
struct alignas(16) QueryStep {
  int query_and_sight;
  int head;
  int index;  // in the workspace
  int after;  // what `last_visitor` gives, if dQ is added in order
  DrawSource draws;
  DqPlace dq;
  float slope;
};

template <typename T, typename Tiles>
struct KeyTiles {
  static constexpr int kKeys = Tiles::kKeys;
  static constexpr int kQueries = Tiles::kQueries;
  using Work = BackwardWork<Tiles>;

  // `blocks` run at a time.
  static cudaError_t plan(Work& job, const AttentionBackwardParams& params, int blocks) {
    const AttentionInputs& in = params.inputs;
    const AttentionShape& shape = in.shape;
    if (job.workspace.lay_out(params.workspace, in) > params.workspace_bytes)
      return cudaErrorInvalidValue;
    const int chunks = params.head_chunks * params.query_chunks;
    job.params = params;
    job.is_even = in.is_even() && params.query_chunks == 1;
    job.is_banded = in.is_banded();
    job.chunks = Divisor(chunks);
    job.key_heads = Divisor(shape.key_heads);
    job.query_chunks = Divisor(params.query_chunks);
    job.heads_per_chunk = Divisor(shape.heads / shape.key_heads / params.head_chunks);
    const int64_t row_bytes =
        sizeof(T) * (shape.head_size + shape.value_size) + sizeof(float) * Tiles::kHeadSize;
    job.schedule = plan_schedule(shape.batch * shape.key_heads * chunks,
                                 count_slots(shape.keys, in.sequences, kKeys), params.query_chunks,
                                 row_bytes * shape.queries * job.heads_per_chunk.value(),
                                 in.is_even(), blocks);
    return cudaSuccess;
  }

  // Calls visit(target) with the place of a tile's dK or dV, from (row, column) on.
  template <typename Visit>
  static JF_DEVICE void with_target(const Work& job, const KeyTile& tile, bool is_dv, int row,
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
               (2 * tile.chunk + is_dv) * shape.key_heads + tile.key_head, shape.larger_size());
    } else {
      visit_at(static_cast<T*>(is_dv ? params.d_value : params.d_key), shape.key_heads,
               tile.key_head, is_dv ? shape.value_size : shape.head_size);
    }
  }

  // Turns a step into its query, and returns its head.
  static JF_DEVICE int take_head(const Work& job, const KeyTile& tile, int& step) {
    const int head = tile.first_head + job.heads_per_chunk.take_remainder(step);
    step = (tile.last_query_tile - step * job.params.query_chunks) * kQueries;
    return head;
  }

  static JF_DEVICE auto sight_at(const Work& job, const KeyTile& tile) {
    return [&](int step) {
      const int head = take_head(job, tile, step);
      return sight_of(job.params.inputs, tile.sequence.batch, head, step, tile.index * kKeys);
    };
  }

  // For a whole warp, like the next.
  template <bool kBanded = false>
  static JF_DEVICE KeyTile describe(const Work& job, Ticket ticket) {
    const AttentionInputs& inputs = job.params.inputs;
    const int heads = job.heads_per_chunk.template value<int>();
    KeyTile tile;
    int batch = ticket.unit;
    tile.chunk = job.chunks.take_remainder(batch);
    tile.key_head = job.key_heads.take_remainder(batch);
    tile.index = ticket.rank;
    tile.scale = entry_of<float>(inputs.scale, batch);
    tile.sequence = locate<kBanded>(inputs, inputs.keys, kKeys, batch, tile.index);
    int head_chunk = tile.chunk;
    const int query_chunk = job.query_chunks.take_remainder(head_chunk);
    tile.first_head = (tile.key_head * job.params.head_chunks + head_chunk) * heads;
    const Span seen =
        tile.sequence.band.transposed().seen_by_any(tile.index * kKeys, kKeys).tiles(kQueries);
    const Interleaved own = interleaved(seen, job.query_chunks, query_chunk);
    tile.last_query_tile = own.last;
    tile.steps = Steps::survey<kBanded>(inputs, own.count * heads, sight_at(job, tile));
    return tile;
  }

  // One more than the last key tile before this one that the queries see, or 0.
  static JF_DEVICE int last_visitor(const Work& job, const KeyTile& tile, int head, int query) {
    const Sequence& sequence = tile.sequence;
    const int first = sequence.band.seen_by_any(query, kQueries).begin / kKeys;
#pragma unroll 1
    for (int end = tile.index; end > first; end -= kWarpSize) {
      const int own = end - 1 - lane_index();
      const uint32_t seen = __ballot_sync(
          ~0u,
          own >= first && sight_of(job.params.inputs, sequence.batch, head, query, own * kKeys));
      if (seen != 0) return end + 1 - __ffs(seen);
    }
    return 0;
  }

  // For a whole warp. Only `kGeneral` allows for ALiBi and dropout.
  template <bool kGeneral = true>
  static JF_DEVICE QueryStep describe_step(const Work& job, const KeyTile& tile, int head,
                                           int query, int sight) {
    const AttentionInputs& inputs = job.params.inputs;
    const Sequence& sequence = tile.sequence;
    return {query + sight,
            head,
            job.workspace.index(inputs.shape, sequence, head, query / kQueries),
            job.params.reproducible ? last_visitor(job, tile, head, query) : 0,
            kGeneral && inputs.has_dropout() ? DrawSource::of(inputs.dropout, sequence, head)
                                             : DrawSource{},
            job.workspace.place(inputs.shape, sequence, head, query),
            kGeneral ? slope_of(inputs, sequence.batch, head) : 0};
  }
};

}  // namespace jax_fused
