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
    return KeySource::of<Cache::kContiguous>(job.params.inputs, tile.sequence, tile.key_head,
                                             {0, job.key.boxes.tokens()});
  }

  static JF_DEVICE int position(const Job& job, const QueryTile&, int key) {
    return job.key.boxes.position(key);
  }

  // This lane's row, counted from `first`.
  static JF_DEVICE SourceRows queries(const Job& job, const QueryTile& tile, int first) {
    const int own = job.query.boxes.position(tile.row + first + lane_index());
    return query_source<typename Slots::Types::Input>(job.params.inputs, tile.sequence, tile.head,
                                                      own, own >= 0);
  }
};

}  // namespace jax_fused
