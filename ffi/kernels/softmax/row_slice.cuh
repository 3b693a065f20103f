// The part of a row that one thread holds.
#pragma once

#include "kernels/common/cluster_limit.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/common/loads.cuh"
#include "kernels/common/pack.cuh"
#include "kernels/common/row_reduce.cuh"
#include "kernels/softmax/row_plan.h"

namespace jax_fused {

// A thread holds kChunks chunks of 16 bytes, and a team holds one unbroken stretch of them. The
// first stretch starts where the window does. Chunks are aligned in the output, not in the row: a
// row of odd length starts inside one, and only its two edges are written element by element.
//
// A set of a thread's elements is a mask of 32 bits. There is time for about 20 instructions an
// element, which is why this code prefers predicates to branches.
template <typename T, bool kHuge>
class RowSlice {
 public:
  using Index = std::conditional_t<kHuge, int64_t, int32_t>;
  static constexpr int kWidth = kVectorBytes / sizeof(T);
  static constexpr int kChunks = sizeof(T) == 2 ? 4 : 8;
  static constexpr uint32_t kAll = ~0u >> (32 - kChunks * kWidth);
  using Chunk = Pack<T, kWidth>;

  // As few as do without spills, for more rows in flight. A block of the most threads can have 128.
  static constexpr int registers(bool with_tables) {
#if __CUDA_ARCH__ == 900
    constexpr int kWithTables = 80;
#else
    constexpr int kWithTables = 96;
#endif
    return sizeof(T) > 2 || kHuge ? 128 : with_tables ? kWithTables : 64;
  }

  JF_DEVICE RowSlice(const RowPlan& plan, const Window& window, const RowsOperand& positions,
                     void* output)
      : plan_(plan), output_(static_cast<T*>(output)) {
    const Index turn =
        static_cast<Index>(blockIdx.x >> plan.blocks_log2) * blockDim.y + threadIdx.y;
    // Spare threads stay, for the shuffles and barriers, with nothing to read or write.
    exists_ = turn < static_cast<Index>(plan.rows);
    row_ = plan.row<Index>(exists_ ? turn : 0);
    shift_ = reinterpret_cast<uintptr_t>(output_row()) / sizeof(T) % kWidth;
    end_ = keys();
    if (positions.data != nullptr) {
      position_ = value_of<int32_t>(positions);
      const Range seen = window.keys_seen_from(position_, plan.keys);
      begin_ = seen.begin;
      end_ = seen.end;
    }
    if (!exists_) end_ = 0;
  }

  JF_DEVICE void start_round(int round) {
    const Index thread = static_cast<Index>(round) * threads_in_row() + thread_in_row();
    const int lane = threadIdx.x & (team_lanes(blockDim.x) - 1);
    first_ = origin() + ((thread - lane) * kChunks + lane) * kWidth;
  }

  static JF_DEVICE uint32_t of_chunk(uint32_t set, int k) {
    return set & kWholeChunk << k * kWidth;
  }
  static JF_DEVICE uint32_t bit(int k, int e) { return 1u << (k * kWidth + e); }

  // The query's position minus that of the first key of chunk k.
  JF_DEVICE Index ahead_of(int k) const { return position_ - first_ - chunk_offset(k); }

  JF_DEVICE uint32_t in_window() const {
    const int begin = from_first(begin_), end = from_first(end_);
    if (begin <= 0 && end >= chunk_offset(kChunks - 1) + kWidth) return kAll;
    // Only the first chunk can start before the window.
    uint32_t set = 0;
#pragma unroll
    for (int k = 0; k < kChunks; ++k) set |= first_elements(end - chunk_offset(k)) << k * kWidth;
    return set & ~first_elements(begin);
  }

  // An operand that has one value for the row.
  template <typename Value>
  JF_DEVICE Value value_of(const RowsOperand& operand) const {
    const Value* data = static_cast<const Value*>(operand.data);
    return __ldg(data + (static_cast<Index>(operand.rows) == 1 ? 0 : row_in(operand)));
  }

  // Reads an operand that no other row needs. Chunks with no wanted element stay zero, and the
  // others may hold anything where not wanted.
  template <bool kPrefetch = false>
  JF_DEVICE void load(const RowsOperand& operand, uint32_t wanted, Chunk (&chunks)[kChunks]) const {
    const Source<T> source = source_of<T>(operand);
    if (source.takes_vectors) {
#pragma unroll
      for (int k = 0; k < kChunks; ++k) {
        if (of_chunk(wanted, k)) chunks[k].load(source.first + chunk_offset(k));
      }
      if (kPrefetch && row_.index < static_cast<Index>(plan_.rows - plan_.prefetch_rows)) {
        const T* later = source.first + plan_.prefetch_rows * keys();
#pragma unroll
        for (int k = 0; k < kChunks; ++k) {
          if (of_chunk(wanted, k)) prefetch_to_l2(later + chunk_offset(k));
        }
      }
    } else {
#pragma unroll
      for (int k = 0; k < kChunks; ++k) chunks[k] = load_singly(source, wanted, k);
    }
  }

  // Calls visit(chunks, from) on all of a table's chunks, as many at once as 64 bytes hold.
  template <typename Element, typename Visit>
  JF_DEVICE void read(const RowsOperand& operand, uint32_t wanted, Visit visit) const {
    constexpr int kAtOnce = clamped<int>(64 / (kWidth * sizeof(Element)), 1, kChunks);
    const Source<Element> source = source_of<Element>(operand);
    const int stride = hidden(plan_.chunk_stride);
#pragma unroll
    for (int from = 0; from < kChunks; from += kAtOnce) {
      Pack<Element, kWidth> chunks[kAtOnce];
      if (source.takes_vectors) {
#pragma unroll
        for (int k = from; k < from + kAtOnce; ++k) {
          if (of_chunk(wanted, k)) chunks[k - from].load(source.first + k * stride);
        }
      } else if (source.takes_words) {
#pragma unroll
        for (int k = from; k < from + kAtOnce; ++k) {
          if (of_chunk(wanted, k)) chunks[k - from].load_unaligned(source.first + k * stride);
        }
      } else {
#pragma unroll
        for (int k = from; k < from + kAtOnce; ++k)
          chunks[k - from] = load_singly(source, wanted, k);
      }
      visit(chunks, from);
    }
  }

  JF_DEVICE void store(const Chunk (&chunks)[kChunks]) const {
    T* const first = output_row() + first_;
    const int end = exists_ ? from_first(keys()) : 0;
#pragma unroll
    for (int k = 0; k < kChunks; ++k) {
      if ((k > 0 || first_ >= 0) && chunk_offset(k) + kWidth <= end)
        chunks[k].store(first + chunk_offset(k));
    }
    if (!plan_.is_ragged) return;
    if (first_ < 0) store_singly(chunks[0], first, first_elements(end) & ~first_elements(shift_));
    Chunk last = chunks[0];
    int offset = 0;
#pragma unroll
    for (int k = 1; k < kChunks; ++k) {
      if (chunk_offset(k) < end) last = chunks[k], offset = chunk_offset(k);
    }
    if (first_ + offset >= 0 && end - offset < kWidth) {
      store_singly(last, first + offset, first_elements(end - offset));
    }
  }

  // Zeroes what lies before and after the stretches of all the row's threads.
  JF_DEVICE void clear_the_rest() const {
    if (!exists_) return;
    const Index held = static_cast<Index>(plan_.rounds) * threads_in_row() * (kChunks * kWidth);
    if (origin() > 0) clear(0, origin());
    if (held < keys() - origin()) clear(origin() + held, keys());
  }

  template <typename Value>
  JF_DEVICE void store_once(void* output, Value value) const {
    if (exists_ && thread_in_row() == 0) static_cast<Value*>(output)[row_.index] = value;
  }

  template <typename Visit>
  static JF_DEVICE void for_each(uint32_t set, Visit visit) {
#pragma unroll
    for (int k = 0; k < kChunks; ++k) {
#pragma unroll
      for (int e = 0; e < kWidth; ++e) {
        if (set & bit(k, e)) visit(k, e);
      }
    }
  }

 private:
  static constexpr uint32_t kWholeChunk = (1u << kWidth) - 1;

  template <typename Element>
  struct Source {
    const Element* first;
    int key_stride;
    bool takes_words;    // No edge chunk lies outside the buffer.
    bool takes_vectors;  // It is also aligned like the output.
  };

  // The compiler would otherwise work out all offsets that a stride gives ahead of a loop, and
  // spill.
  static JF_DEVICE int hidden(int stride) {
    asm volatile("" : "+r"(stride));
    return stride;
  }

  static JF_DEVICE uint32_t first_elements(int count) {
    return ~(~0u << clamped(count, 0, kWidth));
  }

  JF_DEVICE Index keys() const { return plan_.keys; }
  JF_DEVICE int threads_in_row() const { return blockDim.x << plan_.blocks_log2; }
  JF_DEVICE int thread_in_row() const {
    return (blockIdx.x & ((1 << plan_.blocks_log2) - 1)) * blockDim.x + threadIdx.x;
  }
  JF_DEVICE int chunk_offset(int k) const { return k * plan_.chunk_stride; }
  JF_DEVICE T* output_row() const { return output_ + int64_t{row_.index} * keys(); }

  // The first key of the cache line in which the window begins, so that stores fill whole lines.
  // Negative if the row begins inside a chunk.
  JF_DEVICE Index origin() const {
    return ((begin_ + shift_) & -lesser(kLineChunks * kWidth, plan_.chunk_stride)) - shift_;
  }

  // How far `key` lies after this thread's first element, cut short where that can't matter.
  JF_DEVICE int from_first(Index key) const {
    return kHuge ? clamped<Index>(key - first_, 0, chunk_offset(kChunks)) : key - first_;
  }

  JF_DEVICE Index row_in(const RowsOperand& operand) const {
    return operand.row(row_.batch, row_.head, row_.query);
  }

  template <typename Element>
  JF_DEVICE Source<Element> source_of(const RowsOperand& operand) const {
    const Element* data = static_cast<const Element*>(operand.data);
    const Index rows = operand.rows;
    const Index index = rows == static_cast<Index>(plan_.rows) ? row_.index : row_in(operand);
    const Element* first = data + (int64_t{index} * keys() + first_);
    const Index margin = plan_.is_ragged ? kWidth : 0;
    const bool is_inside = index >= margin && index < rows - margin;
    const bool takes_vectors = Pack<Element, kWidth>::can_access(first) && is_inside;
    if (operand.key_stride == 0) return {data + index, 0, false, false};
    return {first, 1, is_inside, takes_vectors};
  }

  template <typename Element>
  JF_DEVICE Pack<Element, kWidth> load_singly(const Source<Element>& source, uint32_t wanted,
                                              int k) const {
    // A broadcast entry repeats without a load, so that all loads can share one address.
    const Element* address = source.first + chunk_offset(k) * hidden(source.key_stride);
    const Element otherwise = source.key_stride == 0 ? *address : Element{};
    if (source.key_stride == 0) wanted = 0;
    Element values[kWidth];
#pragma unroll
    for (int e = 0; e < kWidth; ++e) values[e] = wanted & bit(k, e) ? address[e] : otherwise;
    return Pack<Element, kWidth>::of(values);
  }

  static JF_DEVICE void store_singly(const Chunk& chunk, T* address, uint32_t elements) {
#pragma unroll
    for (int e = 0; e < kWidth; ++e) {
      if (elements >> e & 1) address[e] = chunk.get(e);
    }
  }

  JF_DEVICE void clear(Index begin, Index end) const {
    T* const row = output_row();
    const Index aligned_begin =
        lesser<Index>(((begin + shift_ + kWidth - 1) & -kWidth) - shift_, end);
    const Index aligned_end = greater<Index>(((end + shift_) & -kWidth) - shift_, aligned_begin);
    const int step = threads_in_row();
#pragma unroll 1
    for (Index key = aligned_begin + thread_in_row() * kWidth; key < aligned_end;
         key += step * kWidth) {
      Chunk().store(row + key);
    }
    if (plan_.is_ragged && thread_in_row() == 0) {
      store_singly(Chunk(), row + begin, first_elements(aligned_begin - begin));
      store_singly(Chunk(), row + aligned_end, first_elements(end - aligned_end));
    }
  }

  const RowPlan& plan_;
  T* output_;
  Row<Index> row_;
  bool exists_;
  int shift_;  // how far into its first chunk the row starts
  int32_t position_ = 0;
  Index begin_ = 0;  // of the window
  Index end_;
  Index first_;  // the key of this thread's first element
};

// `kernel` is the one with the most registers of those that may run the plan.
template <typename T, typename Kernel>
cudaError_t plan_rows_for(Kernel kernel, const RowsShape& shape, const Window& window,
                          const void* output, RowPlan* plan) {
  static PerDevice cluster_limits;
  int cluster_limit;
  JF_RETURN_IF_ERROR(cluster_limits.get(&cluster_limit, [&](int, int* blocks) {
    return find_cluster_limit(reinterpret_cast<const void*>(kernel), kMaxRowThreads,
                              kMaxClusterBlocks, blocks);
  }));
  using Slice = RowSlice<T, false>;
  *plan = plan_rows(shape, window, {Slice::kWidth, Slice::kChunks},
                    is_aligned(output, kVectorBytes), cluster_limit);
  return cudaSuccess;
}

inline Grid grid_of(const RowPlan& plan) {
  return {plan.blocks(), dim3(plan.threads, plan.rows_per_block), 1 << plan.blocks_log2};
}

}  // namespace jax_fused
