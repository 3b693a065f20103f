// The products of backward/lists.cuh with mma.sync. Every team forms all of a step's scores, and so
// has them in registers for the held tile's gradient.
#pragma once

#include "kernels/attention/backward/list_traits.h"
#include "kernels/sm80/tile.cuh"

namespace jax_fused::portable {

template <typename T, typename Traits>
struct ListProducts {
  static constexpr int kTile = Traits::kTile;
  static constexpr int kScoreParts = 1;

  template <int kColumns>
  using Tile = sm80::SharedTile<T, kTile, kColumns>;
  using Scores = Sums<kTile>;
  using Slab = Sums<kListSlabColumns>;

  // Scores, rounded for their products.
  struct Factor {
    uint4 steps[kTile / sm80::kStepDepth<T>];

    JF_DEVICE explicit Factor(const Scores& scores) {
#pragma unroll
      for (int i = 0; i < kTile / sm80::kStepDepth<T>; ++i)
        steps[i] = sm80::rounded<T>(&scores)(0, i);
    }

    JF_DEVICE auto left() const {
      return [this](int, int step) { return steps[step]; };
    }
  };

  static JF_DEVICE int own_row() {
    return threadIdx.x / kWarpSize % Traits::kTeamWarps * kWarpRows;
  }

  static JF_DEVICE void publish() {}

  template <typename... Done>
  static JF_DEVICE void finish(Done&...) {}

  static JF_DEVICE void store(Tile<kTile>& tile, const Factor& factor, int team) {
    if (team == 0) tile.store(own_row(), factor.left());
  }

  template <int kDepth, typename Held, typename Streamed>
  static JF_DEVICE void start_scores(Scores& sums, const Held& held, const Streamed& streamed,
                                     int) {
    sums = {};
    sm80::add_product<T, kDepth, 1, 64>(&sums, held.left_rows(own_row()), streamed.right_rows(0));
  }

  template <typename Streamed>
  static JF_DEVICE void start_held(Slab& sums, Factor& factor, const Tile<kTile>&,
                                   const Streamed& streamed, int slab) {
    sm80::add_product<T, kTile, 1, 16>(&sums, factor.left(),
                                       streamed.right_columns(slab * kListSlabColumns));
  }

  template <typename Held>
  static JF_DEVICE void start_streamed(Slab& sums, const Tile<kTile>& stored, const Held& held,
                                       int slab, bool accumulate) {
    if (!accumulate) sums = {};
    sm80::add_product<T, kTile>(&sums, stored.left_columns(own_row()),
                                held.right_columns(slab * kListSlabColumns));
  }
};

}  // namespace jax_fused::portable
