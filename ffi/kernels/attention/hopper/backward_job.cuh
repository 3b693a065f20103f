// What the three kernels of the backward pass share: tile shapes, and the workspace.
#pragma once

#include "kernels/attention/hopper/head_rows.cuh"
#include "kernels/attention/hopper/persistent.cuh"
#include "kernels/attention/sequence.cuh"

namespace jax_fused {

// Two warpgroups hold a tile of keys' dK and dV in registers. They take half of the keys each, or
// for the largest heads half of the columns.
template <int kSize>
struct BackwardTiles {
  static constexpr int kHeadSize = kSize;
  static constexpr bool kSplitsKeys = kHeadSize <= 128;
  static constexpr int kKeys = kSplitsKeys ? 128 : 64;
  static constexpr int kQueries = kHeadSize == 64 ? 128 : 64;

  // Each warpgroup makes half of a query tile's dQ.
  static constexpr bool kSplitsDqRows = kQueries > sm90::kWarpgroupRows;
  using Dq = sm90::Accumulator<kSplitsDqRows ? kHeadSize : kHeadSize / 2>;
  static JF_DEVICE int dq_row(int group) {
    return kSplitsDqRows ? group * sm90::kWarpgroupRows : 0;
  }
  static JF_DEVICE int dq_column(int group) { return kSplitsDqRows ? 0 : group * (kHeadSize / 2); }

  // One warp's part of dQ, in the order of its registers.
  struct DqPart {
    static constexpr int kVectors = Dq::kPerRow / 2;
    float4 vectors[kVectors][kWarpSize];
  };

  struct alignas(16) RowTerms {
    float lse[kQueries];    // in base 2; +inf for a row with no weights
    float delta[kQueries];  // rowsum(O * dO) - dLSE
  };

  // Arrays over the query tiles of every head of every sequence.
  struct Workspace {
    DqPart* dq;  // [tiles, warps]
    RowTerms* terms;
    float* tops;    // [tiles, queries]: with a split log-sum-exp, the part that isn't in `terms`
    int* progress;  // [tiles, warps]: one more than the last key tile that has added its dQ
    int* counter;
    int query_tiles;  // of one head

    // Returns the bytes that it takes.
    int64_t lay_out(void* memory, const AttentionInputs& inputs) {
      const AttentionShape& shape = inputs.shape;
      query_tiles = count_slots(shape.queries, inputs.sequences, kQueries);
      const int64_t tiles = int64_t{shape.batch} * shape.heads * query_tiles;
      dq = static_cast<DqPart*>(memory);
      terms = reinterpret_cast<RowTerms*>(dq + tiles * kConsumerWarps);
      tops = reinterpret_cast<float*>(terms + tiles);
      progress = reinterpret_cast<int*>(tops + tiles * kQueries);
      counter = progress + tiles * kConsumerWarps;
      return reinterpret_cast<char*>(counter + 1) - static_cast<char*>(memory);
    }

    JF_DEVICE int index(const AttentionShape& shape, const Sequence& sequence, int head,
                        int query_tile) const {
      return (sequence.batch * shape.heads + head) * query_tiles +
             first_slot(sequence.queries.start, sequence.index, kQueries) + query_tile;
    }
  };
};

}  // namespace jax_fused
