// Which parts of one sequence's scores are visible, by tile.
#pragma once

#include "kernels/common/index.h"
#include "kernels/common/logits.h"

namespace jax_fused {

// The indices [begin, end).
struct Span {
  int begin;
  int end;

  JF_HOST_DEVICE bool is_empty() const { return end <= begin; }
  JF_HOST_DEVICE bool holds(int from, int count) const {
    return begin <= from && from + count <= end;
  }

  JF_HOST_DEVICE Span from(int first) const { return {greater(begin, first), end}; }

  JF_HOST_DEVICE Span hull(Span other) const {
    if (is_empty() || other.is_empty()) return is_empty() ? other : *this;
    return {lesser(begin, other.begin), greater(end, other.end)};
  }

  // The tiles of `size` indices that it touches.
  JF_HOST_DEVICE Span tiles(int size) const {
    return is_empty() ? Span{0, 0} : Span{begin / size, ceil_div(end, size)};
  }
};

// One of `parts` nearly equal pieces of a tile's steps. It may be empty.
JF_HOST_DEVICE Span part_of(Span steps, int part, int parts) {
  const int count = steps.end - steps.begin, each = count / parts, longer = count % parts;
  const int begin = steps.begin + part * each + lesser(part, longer);
  return {begin, begin + each + (part < longer)};
}

// Packed sequences each start a new tile. Tiles are numbered by slots, with gaps between sequences,
// so that a sequence's first slot follows from its start alone, with no sum over the earlier ones.
JF_HOST_DEVICE int first_slot(int start, int sequence, int tile_size) {
  return start / tile_size + sequence;
}

inline int count_slots(int rows, int sequences, int tile_size) {
  return sequences == 0 ? ceil_div(rows, tile_size) : first_slot(rows, sequences, tile_size);
}

// The indices of a span that leave one remainder: last, last - step, and so on.
struct Interleaved {
  int last;
  int count;
};

JF_HOST_DEVICE Interleaved interleaved(Span span, const Divisor& step, int remainder) {
  const int size = step.value<int>();
  const auto count_below = [&](int end) { return step.quotient(end + size - 1 - remainder); };
  return {(count_below(span.end) - 1) * size + remainder,
          count_below(span.end) - count_below(span.begin)};
}

// Row i sees column j when i + low <= j < i + high, and both lie within their lengths.
struct Band {
  int low;
  int high;
  int rows;
  int columns;

  // With queries for rows. Diagonals that miss the matrix are moved to its corners, to fit int32.
  static JF_HOST_DEVICE Band of(const Window& window, int offset, int queries, int keys) {
    const Range first = window.around(offset);
    return {static_cast<int>(clamped<int64_t>(first.begin, -queries, keys)),
            static_cast<int>(clamped<int64_t>(first.end, -queries, keys)), queries, keys};
  }

  JF_HOST_DEVICE Band transposed() const { return {1 - high, 1 - low, columns, rows}; }

  // Of `count` rows from `first` on.
  JF_HOST_DEVICE Span seen_by_any(int first, int count) const {
    const int last = lesser(first + count, rows) - 1;
    if (last < first) return {0, 0};
    return {greater(first + low, 0), lesser(last + high, columns)};
  }

  JF_HOST_DEVICE Span seen_by_all(int first, int count) const {
    if (first + count > rows) return {0, 0};
    return {greater(first + count - 1 + low, 0), lesser(first + high, columns)};
  }
};

}  // namespace jax_fused
