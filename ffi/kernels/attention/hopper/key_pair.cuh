// With heads of 256 a block has registers for only 64 keys, so it adds twice as much to dQ for each
// score as with smaller heads. That is more than the L2 cache can add. So two blocks of a cluster
// take 128 keys together. Each sends its dS to the other, and makes half of dQ's columns for all
// the keys.
#pragma once

#include "kernels/attention/backward/workspace.cuh"
#include "kernels/attention/hopper/block_pair.cuh"
#include "kernels/attention/hopper/traits.h"
#include "kernels/attention/keys/tma_rows.cuh"

namespace jax_fused::hopper {

template <typename Sizes>
struct KeyPairTraits : BackwardTraits<Sizes> {
  static constexpr Pairing kPairing = Pairing::kKeys;
  // The other stage's room goes to the other block's keys and dS.
  static constexpr int kOutputStages = 1;

  static JF_HOST_DEVICE constexpr int producer_registers(bool) { return 56; }

  struct Whole : BackwardTraits<Sizes> {
    static constexpr int kKeys = 2 * BackwardTraits<Sizes>::kKeys;
  };
};

// Lies in each block's shared memory.
template <typename T, typename Traits>
class KeyPair : public BlockPair {
  // A warpgroup's share of the block's columns.
  struct Share {
    static constexpr int kDqColumns = Traits::kDqColumns / kConsumerGroups;
    static constexpr int kDqGroupWarps = Traits::kDqGroupWarps;
  };

 public:
  using Dq = DqSums<Share>;
  using Place = sm90::Cursor<Traits::kExchanges>;
  using Keys = sm90::SharedTile<T, Traits::kKeys, Traits::kHeadSize>;
  using Scores = sm90::SharedTile<T, Traits::kKeys, Traits::kQueries>;

  // The other block's keys, in this block's columns, and its dS. Beside the barriers their
  // alignment would waste room.
  struct Tiles {
    sm90::SharedTile<T, Traits::kKeys, Traits::kDqColumns> other_key;
    Scores other_d_scores[Traits::kExchanges];
  };

  JF_DEVICE void init() {
    turn_is_passed_.init(1);
    keys_arrived_.init(1);
    d_scores_.init(kConsumerWarps);
  }

  // For the producer's whole warp: gives both blocks the turn that the first has taken.
  JF_DEVICE int share_turn(int turn, sm90::Cursor<1>& at) {
    if (sm90::elect_one()) {
      own() == 0 ? turn_is_passed_.send(turn, &turn_, other())
                 : turn_is_passed_.arrive_expecting(sizeof(turn_));
    }
    turn_is_passed_.wait(at.parity());
    at.advance();
    if (own() == 0) return turn;
    turn = uniform(turn_);
    if (sm90::elect_one()) turn_is_passed_.arrive_in(other());
    return turn;
  }

  // For the same warp, once the consumers have released the last keys. `place` is the other
  // block's.
  template <bool kBanded>
  JF_DEVICE void load_keys(Tiles& tiles, const TmaRows& rows, RowsPlace place) {
    place.first_slab = own() * tiles.other_key.kSlabs;
    const bool is_copied = rows.needs_copy<kBanded>(place);
    if (is_copied) rows.copy(tiles.other_key, place, 0, tiles.other_key.kSlabs);
    if (sm90::elect_one()) {
      keys_arrived_.arrive_expecting(is_copied ? 0 : sizeof(tiles.other_key));
      if (!is_copied) rows.load(tiles.other_key, place, keys_arrived_);
    }
  }

  // The rest is for all consumers.
  JF_DEVICE void wait_for_keys(sm90::Cursor<1> at) { keys_arrived_.wait(at.parity()); }

  // After this the other block has read the dS that last lay in this stage, so the copy of it has
  // ended too.
  JF_DEVICE void wait_until_free(Place at) { d_scores_.wait_empty(at); }

  // Once both warpgroups have stored their dS.
  JF_DEVICE void send(Tiles& tiles, const Scores& d_scores, Place at) {
    if (uniform(thread_index() / kWarpSize) == sm90::kWarpgroupSize / kWarpSize &&
        sm90::elect_one()) {
      sm90::send_bytes(&tiles.other_d_scores[at.stage()], &d_scores, sizeof(Scores),
                       d_scores_.expect(at, sizeof(Scores)), other());
    }
  }

  // The block's own dS comes first, which gives the other's more time to arrive.
  JF_DEVICE void start_dq(Dq& dq, const Tiles& tiles, const Scores& d_scores, const Keys& keys,
                          int group, Place at) {
    const int column = group * Share::kDqColumns;
    sm90::start_product<Traits::kKeys>(dq, d_scores.columns_from(0),
                                       keys.columns_from(Traits::dq_column(own()) + column));
    d_scores_.wait_full(at);
    sm90::start_product<Traits::kKeys>(dq, tiles.other_d_scores[at.stage()].columns_from(0),
                                       tiles.other_key.columns_from(column), true);
  }

  // Once those products have ended.
  JF_DEVICE void release(Place at) { d_scores_.release_in(other(), at); }

  template <typename Workspace>
  static JF_DEVICE void add(const Dq& dq, const Workspace& workspace, DqPlace place, int group) {
    const auto part =
        workspace.part(place, own() * Traits::kDqGroupWarps + uniform(sm90::warp_in_group()));
    const int column = group * Share::kDqColumns;
    if (!part.is_empty() && column < part.columns)
      part.template columns_from<Share>(column).add(dq);
  }

  // A block mustn't end while the other may still write to it.
  JF_DEVICE void finish(Place next) {
    for (int stage = 0; stage < Traits::kExchanges; ++stage, next.advance()) wait_until_free(next);
  }

 private:
  sm90::Mbarrier turn_is_passed_;
  sm90::Mbarrier keys_arrived_;
  // Its stages are full when the other block's dS is here, and empty when ours has been read there.
  sm90::Pipeline<Traits::kExchanges> d_scores_;
  int turn_;
};

}  // namespace jax_fused::hopper
