// Loads boxes of one head from an array [batch, frames, rows, columns, heads, size] as tiles.
#pragma once

#include "kernels/attention/core/boxes.h"
#include "kernels/attention/keys/tma_rows.cuh"

namespace jax_fused::hopper {

// A map has at most five axes, so the batch and the frames are one. A box's overhang is therefore
// zeros, or frames of a neighbouring example.
struct TmaBoxes : TmaRows {
  Boxes boxes;

  // These two are those of TmaRows, for a place whose row is a slot.
  template <bool, typename Pipeline, typename Tile, int kStages, typename Note = void (*)(int)>
  JF_DEVICE void feed(
      Pipeline& pipeline, sm90::Cursor<kStages>& at, Tile (&tiles)[kStages], const RowsPlace& place,
      Note note = [](int) {}) const {
    const int4 corner = corner_of(place);
    pipeline.wait_empty(at);
    if (sm90::elect_one()) {
      note(at.stage());
      sm90::Mbarrier& barrier = pipeline.expect(at, bytes<Tile>());
#pragma unroll
      for (int slab = 0; slab < Tile::kSlabs; ++slab) {
        if (slab == 0 || slab < slabs)
          sm90::load_box(tiles[at.stage()].slabs[slab], map, slab * sm90::kSlabColumns, corner,
                         barrier);
      }
    }
    at.advance();
  }

  template <typename Tile>
  JF_DEVICE void prefetch(const RowsPlace&) const {}

 private:
  JF_DEVICE int4 corner_of(const RowsPlace& place) const {
    int corner[Boxes::kAxes];
    boxes.find_corner(place.row, corner);
    return {place.head, corner[2], corner[1],
            batch(place.batch) * boxes.axes[0].length + corner[0]};
  }
};

}  // namespace jax_fused::hopper
