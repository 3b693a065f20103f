// An order of a grid's tokens, box by box. jax_fused/_attention/boxes.py is its Python twin.
#pragma once

#include "kernels/attention/core/params.h"

namespace jax_fused {

// Each box is one tile of slots. Its overhang beyond the grid has slots too.
struct Boxes {
  static constexpr int kAxes = 3;

  struct Axis {
    int length;
    int box;
    int shift;  // how far before the grid the first box starts
    Divisor boxes;
  };

  Axis axes[kAxes];

  JF_HOST_DEVICE int tokens() const { return axes[0].length * axes[1].length * axes[2].length; }

  // The coordinates of the first slot of a slot's box.
  JF_HOST_DEVICE void find_corner(int slot, int (&corner)[kAxes]) const {
    int box = slot / kMapTile;
    for (int axis = kAxes - 1; axis >= 0; --axis)
      corner[axis] = axes[axis].boxes.take_remainder(box) * axes[axis].box - axes[axis].shift;
  }

  // In row-major order, or -1 in an overhang.
  JF_HOST_DEVICE int position(int slot) const {
    int corner[kAxes], position = 0, within = kMapTile;
    find_corner(slot, corner);
    for (int axis = 0; axis < kAxes; ++axis) {
      within /= axes[axis].box;
      const int own = corner[axis] + slot / within % axes[axis].box;
      if (own < 0 || own >= axes[axis].length) return -1;
      position = position * axes[axis].length + own;
    }
    return position;
  }
};

// The shape, the rules and the results go by slots. Only the queries, keys and values lie in the
// grid's own order, and a rule must hide the keys' overhang.
struct GridParams : AttentionParams {
  Boxes of_queries;
  Boxes of_keys;
};

}  // namespace jax_fused
