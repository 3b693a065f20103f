// Two blocks of a cluster can share heads of 512 in the backward pass, with half of the columns
// each. Unlike the launches of wide_backward.cuh, they load each row once and form each score once:
// both hold a part of the scores' sums, and send it to the other.
#pragma once

#include "kernels/attention/hopper/block_pair.cuh"
#include "kernels/attention/hopper/traits.h"
#include "kernels/sm90/pipeline.cuh"
#include "kernels/sm90/tile.cuh"

namespace jax_fused::hopper {

struct ColumnPairTraits : BackwardTraits<HeadSizes<kPartColumns, kPartColumns>> {
  static constexpr Pairing kPairing = Pairing::kColumns;

  // Two neighbouring parts of a wide head's dQ lie in the workspace as one twice as wide would.
  struct Whole : BackwardTraits<WideSizes> {
    static constexpr int kDqColumns = kPartColumns / kConsumerGroups;
    static JF_HOST_DEVICE int dq_column(int group) { return group * kDqColumns; }
  };
};

// Lies in each block's shared memory. The sums arrive in a buffer that the block needs for other
// things between two exchanges.
class ColumnPair : public BlockPair {
 public:
  using Place = sm90::Cursor<1>;

  JF_DEVICE void init() {
    arrived_.init(1);
    other_is_free_.init(kConsumerWarps);
  }

  // The rest is for all consumers. This adds the other block's sums to two products, which may
  // still be on their way.
  template <typename Fragment, typename Buffer>
  JF_DEVICE void add_up(Fragment& first, Fragment& second, Buffer& buffer, Place at) {
    constexpr int kPieces = sizeof(Fragment) / sizeof(float4);
    static_assert(sizeof(Buffer) == 2 * sizeof(Fragment) * kConsumers);
    const uint32_t thread = thread_index() - sm90::kWarpgroupSize;
    float4* const own = reinterpret_cast<float4*>(&buffer) + thread;
    if (thread == 0) arrived_.arrive_expecting(sizeof(Buffer));
    wait_until_other_is_free(at);
    const auto send = [&](const Fragment& sums, int from) {
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        const float* const x = sums.values + 4 * i;
        arrived_.send(float4{x[0], x[1], x[2], x[3]}, own + (from + i) * kConsumers, other());
      }
    };
    const auto add = [&](Fragment& sums, int from) {
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        const float4 theirs = own[(from + i) * kConsumers];
        float* const x = sums.values + 4 * i;
        x[0] += theirs.x, x[1] += theirs.y, x[2] += theirs.z, x[3] += theirs.w;
      }
    };
    sm90::finish_products<1>(first);
    send(first, 0);
    sm90::finish_products<0>(second);
    send(second, kPieces);
    arrived_.wait(at.parity());
    add(first, 0);
    add(second, kPieces);
  }

  // After this the buffer may be written.
  static JF_DEVICE void wait_until_all_have_added() { sm90::meet<kConsumers>(1); }

  // Once the warp has finished with the buffer.
  JF_DEVICE void release() {
    if (sm90::elect_one()) other_is_free_.arrive_in(other());
  }

  // A block must also wait for this before it ends, as the other writes to its memory until then.
  JF_DEVICE void wait_until_other_is_free(Place at) { other_is_free_.wait(at.parity() ^ 1); }

 private:
  static constexpr int kConsumers = kConsumerWarps * kWarpSize;

  sm90::Mbarrier arrived_;
  sm90::Mbarrier other_is_free_;
};

}  // namespace jax_fused::hopper
