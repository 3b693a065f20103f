// The memory that the three kernels of a backward pass share.
//
// `Tiles` has kHeadSize, kKeys, kQueries and kWarps; and Dq, the sums of a group of warps, which
// start at dq_row(group) and dq_column(group) of a tile of queries.
#pragma once

#include "kernels/attention/sequence.cuh"
#include "kernels/common/fragment.cuh"

namespace jax_fused {

// dQ is summed in strips of this many rows, so that a short sequence takes little room.
inline constexpr int kStripRows = kWarpRows / 2;

// Where a tile of queries has its dQ.
struct DqPlace {
  int strip;  // its first
  int rows;   // within the sequence's length, from its first row on
};

// One warp's 16 rows of dQ, in the order of its registers. Where at most 8 of them are within the
// sequence's length, only the first row of each thread is stored, in half the room.
template <typename Tiles>
struct DqPart {
  using Dq = typename Tiles::Dq;
  static constexpr int kVectors = Dq::kPerRow / 2;
  static constexpr int kColumns = 4 * Dq::kPerRow;
  static constexpr int kFullBytes = kWarpRows * kColumns * sizeof(float);

  float* data;
  int rows;

  JF_DEVICE bool is_empty() const { return rows <= 0; }
  JF_DEVICE bool is_full() const { return rows > kStripRows; }
  JF_DEVICE int bytes() const { return is_full() ? kFullBytes : kFullBytes / 2; }

  // Each of the rest is for a whole warp, and a part that isn't empty.
  JF_DEVICE void clear() const {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (i < kVectors / 2 || is_full()) vector(i) = {};
    }
  }

  // Only for GPUs that add vectors, whose layout this is.
  JF_DEVICE void write(const Dq& dq) const {
    if (is_full()) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) vector(i) = vector_of(dq, i);
    } else {
#pragma unroll
      for (int c = 0; c < Dq::kPerRow; ++c) scalar(c) = dq.at(0, c);
    }
  }

  // Atomically, in global memory.
  JF_DEVICE void add(const Dq& dq) const {
    if (!is_full()) {
#pragma unroll
      for (int c = 0; c < Dq::kPerRow; ++c) atomicAdd(&scalar(c), dq.at(0, c));
      return;
    }
#if __CUDA_ARCH__ >= 900
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const float4 v = vector_of(dq, i);
      asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(&vector(i)),
                   "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w)
                   : "memory");
    }
#else
    // Earlier GPUs add one float at a time, so there those of a warp are neighbours.
#pragma unroll
    for (int i = 0; i < 4 * kVectors; ++i) atomicAdd(&scalar(i), dq.values[i]);
#endif
  }

  JF_DEVICE void read(Dq& dq) const {
    if (!is_full()) {
#pragma unroll
      for (int c = 0; c < Dq::kPerRow; ++c) dq.at(0, c) = scalar(c);
      return;
    }
#if __CUDA_ARCH__ >= 900
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const float4 loaded = vector(i);
      memcpy(dq.values + 4 * i, &loaded, sizeof(loaded));
    }
#else
#pragma unroll
    for (int i = 0; i < 4 * kVectors; ++i) dq.values[i] = scalar(i);
#endif
  }

 private:
  JF_DEVICE float& scalar(int i) const { return (data + threadIdx.x % kWarpSize)[i * kWarpSize]; }
  JF_DEVICE float4& vector(int i) const {
    return (reinterpret_cast<float4*>(data) + threadIdx.x % kWarpSize)[i * kWarpSize];
  }

  static JF_DEVICE float4 vector_of(const Dq& dq, int i) {
    return {dq.values[4 * i], dq.values[4 * i + 1], dq.values[4 * i + 2], dq.values[4 * i + 3]};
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

// Arrays over the query tiles, or the strips, of every head of every sequence.
template <typename Tiles>
struct BackwardWorkspace {
  static constexpr int kQueries = Tiles::kQueries;
  static constexpr int kStripFloats = kStripRows * Tiles::kHeadSize;
  static constexpr int kPartsAcross = Tiles::kHeadSize / DqPart<Tiles>::kColumns;

  float* dq;  // [strips, kStripFloats]
  RowTerms<kQueries>* terms;
  float* tops;         // [tiles, queries]: with a split log-sum-exp, the part that isn't in `terms`
  Progress* progress;  // [strips, kPartsAcross]
  int* counter;
  int query_tiles;  // of one head, like the next
  int strips;

  // Returns the bytes that it takes.
  int64_t lay_out(void* memory, const AttentionInputs& inputs) {
    const AttentionShape& shape = inputs.shape;
    query_tiles = count_slots(shape.queries, inputs.sequences, kQueries);
    strips = count_slots(shape.queries, inputs.sequences, kStripRows);
    const int64_t heads = int64_t{shape.batch} * shape.heads;
    dq = static_cast<float*>(memory);
    terms = reinterpret_cast<RowTerms<kQueries>*>(dq + heads * strips * kStripFloats);
    tops = reinterpret_cast<float*>(terms + heads * query_tiles);
    progress = reinterpret_cast<Progress*>(tops + heads * query_tiles * kQueries);
    counter = reinterpret_cast<int*>(progress + heads * strips * kPartsAcross);
    return reinterpret_cast<char*>(counter + 1) - static_cast<char*>(memory);
  }

  JF_DEVICE int index(const AttentionShape& shape, const Sequence& sequence, int head,
                      int query_tile) const {
    return (sequence.batch * shape.heads + head) * query_tiles +
           first_slot(sequence.queries.start, sequence.index, kQueries) + query_tile;
  }

  JF_DEVICE DqPlace place(const AttentionShape& shape, const Sequence& sequence, int head,
                          int query) const {
    return {(sequence.batch * shape.heads + head) * strips +
                first_slot(sequence.queries.start, sequence.index, kStripRows) + query / kStripRows,
            sequence.band.rows - query};
  }

  // `warp` counts among those that make dQ.
  JF_DEVICE DqPart<Tiles> part(DqPlace place, int warp) const {
    DqPart<Tiles> own = {dq + int64_t{strip_of(place, warp)} * kStripFloats,
                         place.rows - row_of(warp)};
    own.data += column_of(warp) * (own.is_full() ? kWarpRows : kStripRows);
    return own;
  }

  JF_DEVICE int progress_index(DqPlace place, int warp) const {
    return strip_of(place, warp) * kPartsAcross + column_of(warp) / DqPart<Tiles>::kColumns;
  }

 private:
  static JF_DEVICE int row_of(uint32_t warp) {
    return Tiles::dq_row(warp / Tiles::Dq::kWarps) + warp % Tiles::Dq::kWarps * kWarpRows;
  }
  static JF_DEVICE int column_of(uint32_t warp) {
    return Tiles::dq_column(warp / Tiles::Dq::kWarps);
  }
  static JF_DEVICE int strip_of(DqPlace place, int warp) {
    return place.strip + uint32_t(row_of(warp)) / kStripRows;
  }
};

}  // namespace jax_fused
