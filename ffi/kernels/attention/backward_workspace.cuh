// The memory that the three kernels of a backward pass share.
//
// `Tiles` has kHeadSize, kKeys, kQueries and kWarps; and Dq, the sums of a group of warps, which
// start at dq_row(group) and dq_column(group) of a tile of queries.
#pragma once

#include "kernels/attention/sequence.cuh"
#include "kernels/common/fragment.cuh"

namespace jax_fused {

// One warp's part of dQ, in the order of its registers.
template <typename Tiles>
struct DqPart {
  static constexpr int kVectors = Tiles::Dq::kPerRow / 2;
  float4 vectors[kVectors][kWarpSize];

  static JF_DEVICE float4 vector_of(const typename Tiles::Dq& dq, int i) {
    return {dq.values[4 * i], dq.values[4 * i + 1], dq.values[4 * i + 2], dq.values[4 * i + 3]};
  }

  // For a whole warp, in global memory.
  JF_DEVICE void add(const typename Tiles::Dq& dq) {
#if __CUDA_ARCH__ >= 900
    float4* const own = vectors[0] + lane_index();
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const float4 v = vector_of(dq, i);
      asm volatile(
          "red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(own + i * kWarpSize),
          "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w)
          : "memory");
    }
#else
    // Earlier GPUs add one float at a time, so there those of a warp are neighbours.
    float* const own = &vectors[0][0].x + lane_index();
#pragma unroll
    for (int i = 0; i < 4 * kVectors; ++i) atomicAdd(own + i * kWarpSize, dq.values[i]);
#endif
  }

  JF_DEVICE void read(typename Tiles::Dq& dq) const {
#if __CUDA_ARCH__ >= 900
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const float4 vector = vectors[i][lane_index()];
      memcpy(dq.values + 4 * i, &vector, sizeof(vector));
    }
#else
    const float* const own = &vectors[0][0].x + lane_index();
#pragma unroll
    for (int i = 0; i < 4 * kVectors; ++i) dq.values[i] = own[i * kWarpSize];
#endif
  }
};

// Additions to dQ are atomic, so their order only decides the rounding. To fix that order, a key
// tile waits until those before it have added to the same part. They were taken earlier, by blocks
// that are running, so the wait ends. Relaxed accesses are not enough: an addition can then be
// overtaken on its way to the L2 cache.
struct Progress {
  int after;  // one more than the last key tile that has added its dQ

  // For a whole warp.
  JF_DEVICE void wait_for(int wanted) const {
    for (int seen = 0; wanted > 0 && uniform(seen) != wanted;) {
      asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(seen) : "l"(&after) : "memory");
    }
  }

  JF_DEVICE void announce(int key_tile) {
    asm volatile("st.release.gpu.global.b32 [%0], %1;" ::"l"(&after), "r"(key_tile + 1) : "memory");
  }
};

template <int kQueries>
struct alignas(16) RowTerms {
  float lse[kQueries];    // in base 2; +inf for a row with no weights
  float delta[kQueries];  // rowsum(O * dO) - dLSE
};

// Arrays over the query tiles of every head of every sequence.
template <typename Tiles>
struct BackwardWorkspace {
  static constexpr int kQueries = Tiles::kQueries;

  DqPart<Tiles>* dq;  // [tiles, warps]
  RowTerms<kQueries>* terms;
  float* tops;         // [tiles, queries]: with a split log-sum-exp, the part that isn't in `terms`
  Progress* progress;  // [tiles, warps]
  int* counter;
  int query_tiles;  // of one head

  // Returns the bytes that it takes.
  int64_t lay_out(void* memory, const AttentionInputs& inputs) {
    const AttentionShape& shape = inputs.shape;
    query_tiles = count_slots(shape.queries, inputs.sequences, kQueries);
    const int64_t tiles = int64_t{shape.batch} * shape.heads * query_tiles;
    dq = static_cast<DqPart<Tiles>*>(memory);
    terms = reinterpret_cast<RowTerms<kQueries>*>(dq + tiles * Tiles::kWarps);
    tops = reinterpret_cast<float*>(terms + tiles);
    progress = reinterpret_cast<Progress*>(tops + tiles * kQueries);
    counter = reinterpret_cast<int*>(progress + tiles * Tiles::kWarps);
    return reinterpret_cast<char*>(counter + 1) - static_cast<char*>(memory);
  }

  JF_DEVICE int index(const AttentionShape& shape, const Sequence& sequence, int head,
                      int query_tile) const {
    return (sequence.batch * shape.heads + head) * query_tiles +
           first_slot(sequence.queries.start, sequence.index, kQueries) + query_tile;
  }
};

}  // namespace jax_fused
