// The products of backward/lists.cuh with wgmma. A team is a warpgroup. Two of them form half of a
// step's scores each, and read the whole from shared memory.
#pragma once

#include "kernels/attention/backward/list_traits.h"
#include "kernels/sm90/tile.cuh"
#include "kernels/sm90/tma.cuh"

namespace jax_fused::hopper {

template <typename T, typename Traits>
struct ListProducts {
  static constexpr int kTile = Traits::kTile;
  static constexpr int kScoreParts = Traits::kTeams;
  static constexpr int kOwnColumns = kTile / kScoreParts;

  template <int kColumns>
  using Tile = sm90::SharedTile<T, kTile, kColumns>;
  using Scores = sm90::Accumulator<kOwnColumns>;
  using Slab = sm90::Accumulator<kListSlabColumns>;

  struct Factor : sm90::Rounded<T, kOwnColumns> {
    JF_DEVICE explicit Factor(const Scores& scores) { this->assign(scores); }
  };

  static JF_DEVICE void publish() { sm90::fence_shared_proxies(); }

  template <typename... Done>
  static JF_DEVICE void finish(Done&... done) {
    sm90::finish_products<0>(done...);
  }

  static JF_DEVICE void store(Tile<kTile>& tile, const Factor& factor, int team) {
    factor.store(tile, 0, team * kOwnColumns);
  }

  template <int kDepth, typename Held, typename Streamed>
  static JF_DEVICE void start_scores(Scores& sums, const Held& held, const Streamed& streamed,
                                     int team) {
    // Unless the rows are hidden from it, the compiler keeps every descriptor in a register.
    sm90::start_product<kDepth>(sums, held.rows_from(uniform(0)),
                                streamed.rows_from(uniform(team * kOwnColumns)));
  }

  template <typename Streamed>
  static JF_DEVICE void start_held(Slab& sums, Factor& factor, const Tile<kTile>& stored,
                                   const Streamed& streamed, int slab) {
    const auto columns = streamed.columns_from(slab * kListSlabColumns);
    if constexpr (kScoreParts == 1) {
      sm90::start_product(sums, factor, columns, true);
    } else {
      sm90::start_product<kTile>(sums, stored.rows_from(0), columns, true);
    }
  }

  template <typename Held>
  static JF_DEVICE void start_streamed(Slab& sums, const Tile<kTile>& stored, const Held& held,
                                       int slab, bool accumulate) {
    sums.pin();
    sm90::start_product<kTile>(sums, stored.columns_from(0),
                               held.columns_from(slab * kListSlabColumns), accumulate);
  }
};

}  // namespace jax_fused::hopper
