// Tiles whose rows are a box of a grid, of one head. They are a run of slots, so only what reads
// the queries, keys and values row by row needs to know.
#pragma once

#include "kernels/attention/core/boxes.h"
#include "kernels/attention/rows/head_rows.cuh"

namespace jax_fused {

// `Slots` is a HeadRows whose job's `query` and `key` have the Boxes.
template <typename Slots>
struct BoxRows : Slots {
  using typename Slots::Job;
  using typename Slots::QueryTile;

  static JF_DEVICE KeySource keys(const Job& job, const QueryTile& tile) {
    const AttentionInputs& inputs = job.params.inputs;
    const int batch = tile.sequence.batch, tokens = job.key.boxes.tokens();
    return {nullptr,
            tile.key_head,
            inputs.key.batch(batch) * tokens,
            inputs.value.batch(batch) * tokens,
            {0, tokens}};
  }

  static JF_DEVICE int position(const Job& job, const QueryTile&, int key) {
    return job.key.boxes.position(key);
  }

  // This lane's row, counted from `first`.
  static JF_DEVICE SourceRows queries(const Job& job, const QueryTile& tile, int first) {
    const AttentionInputs& inputs = job.params.inputs;
    const int own = job.query.boxes.position(tile.row + first + lane_index());
    const int row = inputs.query.batch(tile.sequence.batch) * job.query.boxes.tokens() + own;
    SourceRows rows = Slots::queries(job, tile, first);
    rows.own = own < 0 ? -1 : row * inputs.shape.heads + tile.head;
    return rows;
  }
};

}  // namespace jax_fused
