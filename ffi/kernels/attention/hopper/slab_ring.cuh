// The kernels for wide heads can't keep a step's rows in shared memory. Those pass through a ring
// of slabs instead, of 64 rows and 64 columns each.
#pragma once

#include "kernels/attention/hopper/traits.h"
#include "kernels/attention/keys/tma_rows.cuh"

namespace jax_fused::hopper {

inline constexpr int kPartSlabs = kPartColumns / sm90::kSlabColumns;

template <typename T, int kSlots>
struct SlabRing {
  using Slab = sm90::SharedTile<T, 64, sm90::kSlabColumns>;
  using Slots = Slab[kSlots];
  using Cursor = sm90::Cursor<kSlots>;
  using Pipeline = sm90::Pipeline<kSlots>;

  Slots& slots;
  Pipeline& pipeline;
  Cursor at = {};

  // For the producer's whole warp.
  JF_DEVICE void feed(const TmaRows& rows, const RowsPlace& place, int slab) {
    pipeline.wait_empty(at);
    if (rows.needs_copy<false>(place)) {
      rows.copy(slots[at.stage()], place, slab, 1);
      if (sm90::elect_one()) pipeline.expect(at, 0);
    } else if (sm90::elect_one()) {
      rows.load_slab(slots[at.stage()], place, slab, pipeline.expect(at, Slab::kBytes));
    }
    at.advance();
  }

  // The rest is for a consumer.
  JF_DEVICE const Slab& take() {
    pipeline.wait_full(at);
    const Slab& slab = slots[at.stage()];
    at.advance();
    return slab;
  }

  // The slab that came `count` after the one at `first`.
  JF_DEVICE const Slab& after(Cursor first, int count) const {
    return slots[(first.count + count) % kSlots];
  }

  JF_DEVICE void release(Cursor& first, int count) {
#pragma unroll 1
    for (; count > 0; --count, first.advance()) pipeline.release(first);
  }

  // Takes `count` slabs, and adds left(i) times the i-th one's rows from `row` on, transposed.
  // Unless they are kept for later products, each is released as soon as it has been read.
  template <bool kKeeps, typename Sums, typename Left>
  JF_DEVICE void add_products(Sums& sums, Left left, int row, int count) {
    Cursor oldest = at;
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      const Slab& slab = take();
      sums.pin();
      sm90::start_product<sm90::kSlabColumns>(sums, left(i), slab.rows_from(row), true);
      sm90::finish_products<1>(sums);
      if (!kKeeps && i > 0) release(oldest, 1);
    }
    sm90::finish_products<0>(sums);
    if (!kKeeps && count > 0) release(oldest, 1);
  }
};

}  // namespace jax_fused::hopper
