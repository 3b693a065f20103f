// The memory that the three kernels of a backward pass share.
#pragma once

#include "kernels/attention/backward/dq_plan.h"
#include "kernels/attention/backward/layout.h"
#include "kernels/attention/core/sequence.cuh"
#include "kernels/common/fragment.cuh"

// Whether dQ has the layout for adding vectors. A kernel that is compiled at run time is told, as
// it must agree with the built kernels around it.
#ifndef JF_ADDS_VECTORS
#define JF_ADDS_VECTORS (__CUDA_ARCH__ >= 900)
#endif

namespace jax_fused {

// The part of a query tile's dQ that one group of warps makes.
template <typename Traits>
using DqSums = Sums<Traits::kDqColumns, Traits::kDqGroupWarps>;

// How many warps' parts a query tile's dQ has.
template <typename Traits>
inline constexpr int kDqParts =
    Traits::kQueries / kWarpRows * (Traits::kHeadSize / Traits::kDqColumns);

// Where a tile of queries has its dQ.
struct DqPlace {
  int strip;  // its first
  int rows;   // within the sequence's length, from its first row on
};

// One warp's 16 rows of dQ, in the order of its registers. Where at most 8 of them are within the
// sequence's length, only the first row of each thread is stored, in half the room. Columns beyond
// the head's size come last, and neither a bulk addition nor the kernels around it move them.
template <typename Traits>
struct DqPart {
  using Dq = DqSums<Traits>;
  static constexpr int kVectors = Dq::kPerRow / 2;
  static constexpr int kVectorColumns = 8;
  static constexpr int kFullBytes = kWarpRows * Traits::kDqColumns * sizeof(float);

  float* data;
  int rows;
  int columns = Traits::kDqColumns;

  JF_DEVICE bool is_empty() const { return rows <= 0; }
  JF_DEVICE bool is_full() const { return rows > kStripRows; }
  JF_DEVICE int offset_of(int column) const {
    return column * (is_full() ? kWarpRows : kStripRows);
  }
  JF_DEVICE int bytes() const {
    return (is_full() ? kWarpRows : kStripRows) * columns * sizeof(float);
  }

  // Some of its columns, as a part with narrower traits.
  template <typename Narrower>
  JF_DEVICE DqPart<Narrower> columns_from(int column) const {
    return {data + offset_of(column), rows};
  }

  // Each of the rest is for a whole warp, and a part that isn't empty.
  JF_DEVICE void clear() const {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if ((i * kWarpSize + lane_index()) * sizeof(float4) < bytes()) vector(i) = {};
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
#if JF_ADDS_VECTORS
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
#if JF_ADDS_VECTORS
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const float4 loaded = i * kVectorColumns < columns ? vector(i) : float4{};
      memcpy(dq.values + 4 * i, &loaded, sizeof(loaded));
    }
#else
#pragma unroll
    for (int i = 0; i < 4 * kVectors; ++i) dq.values[i] = scalar(i);
#endif
  }

 private:
  JF_DEVICE float& scalar(int i) const { return (data + lane_index())[i * kWarpSize]; }
  JF_DEVICE float4& vector(int i) const {
    return (reinterpret_cast<float4*>(data) + lane_index())[i * kWarpSize];
  }

  static JF_DEVICE float4 vector_of(const Dq& dq, int i) {
    return {dq.values[4 * i], dq.values[4 * i + 1], dq.values[4 * i + 2], dq.values[4 * i + 3]};
  }
};

// For a whole warp. Afterwards it sees what was written before the word was. 0 needs no wait.
JF_DEVICE void wait_until_equal(const int* word, int wanted) {
  for (int seen = 0; wanted > 0 && uniform(seen) != wanted;)
    asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(seen) : "l"(word) : "memory");
}

// Additions to dQ are atomic, so their order only decides the rounding. To fix that order, a key
// tile waits until those before it have added to the same part. They were taken earlier, by blocks
// that are running, so the wait ends. Relaxed accesses are not enough: an addition can then be
// overtaken on its way to the L2 cache.
struct Semaphore {
  int after;  // one more than the last key tile that has added its dQ

  // For a whole warp.
  JF_DEVICE void wait_for(int wanted) const { wait_until_equal(&after, wanted); }

  JF_DEVICE void release(int key_tile) {
    asm volatile("st.release.gpu.global.b32 [%0], %1;" ::"l"(&after), "r"(key_tile + 1) : "memory");
  }
};

template <int kQueries>
struct alignas(16) RowStats {
  float lse[kQueries];    // in base 2; +inf for a row with no weights
  float delta[kQueries];  // rowsum(O * dO) - dLSE

  // This flag takes the last bit of the first delta, as there is no room for it elsewhere.
  JF_DEVICE bool has_huge_logits() const { return __float_as_uint(delta[0]) & 1; }
  static JF_DEVICE float first_delta(float delta, bool has_huge_logits) {
    return __uint_as_float(__float_as_uint(delta) & ~1u | has_huge_logits);
  }
};

// Arrays over the query tiles, or the strips, of every head of every sequence.
template <typename Traits>
struct BackwardWorkspace {
  static constexpr int kQueries = Traits::kQueries;
  static constexpr int kStripFloats = kStripRows * Traits::kHeadSize;
  static constexpr int kPartsAcross = Traits::kHeadSize / Traits::kDqColumns;

  float* dq;  // [strips, kStripFloats]
  RowStats<kQueries>* stats;
  float* row_maxes;       // [tiles, queries]: the part of the log-sum-exp that isn't in `stats`
  Semaphore* semaphores;  // [strips, kPartsAcross]
  int* counter;
  int*
      late_counters;  // the late slots that have been taken, then each late plane's that are zeroed
  Divisor heads;
  Divisor query_tiles;  // of one head, like the next
  Divisor strips;
  int head_size;

  static BackwardWorkspace in(void* memory, const BackwardLayout& layout,
                              const AttentionShape& shape) {
    float* const words = static_cast<float*>(memory);
    return {words,
            reinterpret_cast<RowStats<kQueries>*>(words + layout.stats),
            words + layout.row_maxes,
            reinterpret_cast<Semaphore*>(words + layout.semaphores),
            reinterpret_cast<int*>(words + layout.counter),
            reinterpret_cast<int*>(words + layout.late_counters),
            Divisor(shape.heads),
            Divisor(layout.query_tiles),
            Divisor(layout.strips),
            shape.head_size};
  }

  JF_DEVICE int index(const AttentionShape& shape, const Sequence& sequence, int head,
                      int query_tile) const {
    return (sequence.batch * shape.heads + head) * query_tiles.value<int>() +
           first_slot(sequence.queries.start, sequence.index, kQueries) + query_tile;
  }

  JF_DEVICE DqPlace place(const AttentionShape& shape, const Sequence& sequence, int head,
                          int query) const {
    return {(sequence.batch * shape.heads + head) * strips.value<int>() +
                first_slot(sequence.queries.start, sequence.index, kStripRows) + query / kStripRows,
            sequence.band.rows - query};
  }

  // The same for sequences that are neither packed nor padded.
  JF_DEVICE DqPlace place(const AttentionShape& shape, QuerySlot slot) const {
    const int query = slot.tile * kQueries;
    return {(slot.batch * shape.heads + slot.head) * strips.value<int>() + query / kStripRows,
            shape.queries - query};
  }

  // The inverse of `place`, where sequences aren't packed: a row's place in the queries' gradient.
  template <typename T>
  JF_DEVICE T* d_query_at(const AttentionBackwardParams& params, DqPlace place, int row) const {
    int batch = place.strip;
    const int query = strips.take_remainder(batch) * kStripRows + row;
    const int head = heads.take_remainder(batch);
    return params.d_query_at<T>(batch, query, head);
  }

  // `warp` counts among those that make dQ.
  JF_DEVICE DqPart<Traits> part(DqPlace place, int warp) const {
    DqPart<Traits> own = {
        dq + int64_t{strip_of(place, warp)} * kStripFloats, place.rows - row_of(warp),
        clamped(head_size - column_of(warp), DqPart<Traits>::kVectorColumns, Traits::kDqColumns)};
    own.data += own.offset_of(column_of(warp));
    return own;
  }

  // For a whole warp: zeroes a part and its semaphore.
  JF_DEVICE void clear(DqPlace place, int warp) const {
    const DqPart<Traits> own = part(place, warp);
    if (own.is_empty()) return;
    own.clear();
    if (lane_index() == 0) semaphores[semaphore_index(place, warp)] = {0};
  }

  JF_DEVICE int semaphore_index(DqPlace place, int warp) const {
    return strip_of(place, warp) * kPartsAcross + column_of(warp) / Traits::kDqColumns;
  }

 private:
  static JF_DEVICE int row_of(uint32_t warp) {
    return Traits::dq_row(warp / Traits::kDqGroupWarps) + warp % Traits::kDqGroupWarps * kWarpRows;
  }
  static JF_DEVICE int column_of(uint32_t warp) {
    return Traits::dq_column(warp / Traits::kDqGroupWarps);
  }
  static JF_DEVICE int strip_of(DqPlace place, int warp) {
    return place.strip + uint32_t(row_of(warp)) / kStripRows;
  }
};

}  // namespace jax_fused
