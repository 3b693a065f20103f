// Where each array lies in the backward pass's workspace. Python asks for the total.
#pragma once

#include <cstdint>

#include "kernels/attention/core/band.h"
#include "kernels/attention/core/params.h"

namespace jax_fused {

// dQ is summed in strips of this many rows, so that a short sequence takes little room.
inline constexpr int kStripRows = kWarpRows / 2;

// Offsets count 32-bit words. dQ comes first. BackwardWorkspace says what the arrays hold.
struct BackwardLayout {
  int query_tiles;  // of one head, like the next
  int strips;
  int64_t stats;
  int64_t row_maxes;
  int64_t semaphores;
  int64_t counter;
  int64_t late_counters;
  int64_t end;

  int64_t bytes() const { return 4 * end; }
  // A pass can do without the late counters.
  int64_t least_bytes() const { return 4 * late_counters; }

  template <typename Traits>
  static BackwardLayout of(const AttentionShape& shape, int sequences) {
    const int64_t heads = int64_t{shape.batch} * shape.heads;
    BackwardLayout layout;
    layout.query_tiles = count_slots(shape.queries, sequences, Traits::kQueries);
    layout.strips = count_slots(shape.queries, sequences, kStripRows);
    const int64_t strips = heads * layout.strips,
                  rows = heads * layout.query_tiles * Traits::kQueries;
    layout.stats = strips * kStripRows * Traits::kHeadSize;
    layout.row_maxes = layout.stats + 2 * rows;
    layout.semaphores = layout.row_maxes + rows;
    layout.counter = layout.semaphores + strips * (Traits::kHeadSize / Traits::kDqColumns);
    layout.late_counters = layout.counter + 1;
    layout.end = layout.late_counters + heads;
    return layout;
  }
};

}  // namespace jax_fused
