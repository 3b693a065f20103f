// The Hopper forward pass with tangents. Each consumer warpgroup takes 64 queries past the key
// tiles that they see, last first:
//
//   S = Q K^T;  dS = dQ K^T + Q dK^T;  P and dz from the policy's logits of S
//   O += P V;  dO += (P * (dz - its mean)) V + P dV
//
// core/tangent_sums.cuh has the softmax. The products of a tangent that is known to be zero are
// skipped.
#pragma once

#include "kernels/attention/hopper/tangent_block.cuh"

namespace jax_fused::hopper {

template <typename T, typename Traits, typename Policy>
struct Tangent : TangentBlock<T, Traits, Policy> {
  using Block = TangentBlock<T, Traits, Policy>;
  using Block::kKeys;
  using typename Block::Job;
  using typename Block::QueryTile;
  using typename Block::Shared;

  // There are no registers for a warpgroup to overlap its softmax with its own products. So the two
  // take turns at the softmax, which leaves the tensor cores to the other.
  class Consumer {
   public:
    JF_DEVICE Consumer(const Job& job, Shared& shared, int group)
        : job_(job),
          shared_(shared),
          row_(Traits::kSplitsColumns ? 0 : group * kGroupRows),
          column_(Traits::kSplitsColumns ? group * Traits::kColumns : 0),
          ping_pong_(group) {}

    JF_DEVICE void run() {
      shared_.spoilt.clear();
      for (;; query_at_.advance()) {
        shared_.queries.wait_full(query_at_);
        int steps_left = uniform(tile().steps.count);
        if (steps_left == 0) break;
        accumulators_.clear();
        do {
          take_step(--steps_left == 0);
        } while (steps_left > 0);
        const bool is_spoilt = accumulators_.write(job_, tile(), row_, column_);
        shared_.spoilt.add_if(is_spoilt, job_, tile(), row_, column_);
        // This shows ptxas that the lanes have converged, so that descriptors stay uniform.
        __syncwarp();
      }
      shared_.spoilt.redo(job_, row_, column_, Traits::kColumns,
                          [&](int turn) { return Block::Tiles::describe(job_, turn); });
    }

   private:
    // Logits with a bias, ALiBi or a rule need more registers, and get them by halving a step. So
    // do the longest steps.
    static constexpr int kPartKeys = Policy::Logits::kMayHide || kKeys > 64 ? kKeys / 2 : kKeys;

    using Scores = sm90::Accumulator<kPartKeys>;
    using Weights = sm90::Rounded<T, kPartKeys>;

    JF_DEVICE const QueryTile& tile() const {
      return shared_.tiles[query_at_.count % Block::kDescriptions];
    }

    JF_DEVICE void take_step(bool is_last) {
      shared_.keys.wait_full(key_at_);
      const int step = uniform(shared_.steps[key_at_.stage()]);
#pragma unroll 1
      for (int key = 0; key < kKeys; key += kPartKeys) {
        Scores scores, d_scores;
        make_scores(key, scores, d_scores);
        if (key + kPartKeys == kKeys) {
          shared_.keys.release(key_at_);
          if (is_last) shared_.queries.release(query_at_);
        }
        ping_pong_.wait();
        accumulators_.absorb(job_, tile(), row_, step + key, scores, d_scores);
        Weights weights, d_weights;
        weights.assign(scores);
        d_weights.assign(d_scores);
        d_weights.pin();
        if (Block::Accumulators::Epilogue::sums_rounded_weights(job_.params))
          accumulators_.add_rounded(weights.row_sums());
        shared_.values.wait_full(key_at_);
        add_output(key, weights, d_weights);
      }
      shared_.values.release(key_at_);
      key_at_.advance();
    }

    JF_DEVICE void make_scores(int key, Scores& scores, Scores& d_scores) {
      const auto start = [&](Scores& sums, int of_d_query, int of_d_key, bool accumulate) {
        sm90::start_product<Traits::kHeadSize>(
            sums, shared_.query.tiles[of_d_query][query_at_.stage()].rows_from(row_),
            shared_.key.tiles[of_d_key][key_at_.stage()].rows_from(key), accumulate);
      };
      d_scores = {};
      d_scores.pin();
      start(scores, false, false, false);
      // Unrolled, the products would share descriptors, for which there are no registers.
#pragma unroll 1
      for (int of_key = !job_.moves_query; of_key <= job_.moves_key; ++of_key)
        start(d_scores, 1 - of_key, of_key, true);
      sm90::finish_products<0>(scores, d_scores);
    }

    JF_DEVICE void add_output(int key, Weights& weights, Weights& d_weights) {
      const auto start = [&](auto& sums, Weights& left, bool of_d_value) {
        auto values = shared_.value.tiles[of_d_value][key_at_.stage()].columns_from(column_);
        values.address += key * (sm90::kSlabRowBytes / 16);
        sm90::start_product(sums, left, values, true);
      };
      accumulators_.d_output.pin();
      start(accumulators_.output, weights, false);
      // Any earlier, and ptxas would move the exponentials past it.
      ping_pong_.pass();
      if (job_.moves_scores) start(accumulators_.d_output, d_weights, false);
      if (job_.moves_value) start(accumulators_.d_output, weights, true);
      sm90::finish_products<0>(accumulators_.output, accumulators_.d_output);
    }

    const Job& job_;
    Shared& shared_;
    const int row_;  // the warpgroup's first within a tile, like the next
    const int column_;
    const sm90::PingPong<kConsumerGroups> ping_pong_;
    sm90::Cursor<Traits::kQueryStages> query_at_;
    sm90::Cursor<Traits::kStages> key_at_;
    typename Block::Accumulators accumulators_;
  };
};

}  // namespace jax_fused::hopper
