// Finds the sequence that a tile belongs to: a batch entry, or one of those packed in it.
#pragma once

#include "kernels/attention/core/band.h"
#include "kernels/attention/core/params.h"
#include "kernels/common/fragment.cuh"
#include "kernels/common/in_runs.cuh"
#include "kernels/common/loads.cuh"
#include "kernels/common/logits.cuh"

namespace jax_fused {

template <typename Value>
JF_DEVICE const Value* entries_of(const BatchOperand& operand, int batch, int count) {
  return static_cast<const Value*>(operand.data) + int64_t{operand.batch(batch)} * count;
}

template <typename Value>
JF_DEVICE Value entry_of(const BatchOperand& operand, int batch) {
  return __ldg(entries_of<Value>(operand, batch, 1));
}

template <typename Value>
JF_DEVICE Value entry_of(const RowsOperand& operand, int batch, int head) {
  return __ldg(static_cast<const Value*>(operand.data) + operand.row(batch, head, 0));
}

JF_DEVICE int length_of(const AttentionSide& side, int batch, int limit) {
  return side.lengths.data == nullptr ? limit
                                      : clamped(entry_of<int>(side.lengths, batch), 0, limit);
}

// A sequence's queries or keys, among the rows of its batch entry.
struct Extent {
  int start;
  int size;  // padding included
};

struct Sequence {
  int batch;
  int index;  // among those packed
  int offset;
  Extent queries;
  Extent keys;
  Band band;  // with queries for rows
};

// For a whole warp: the last of `count` indices for which is_before(index) holds. It does for 0.
template <typename IsBefore>
JF_DEVICE int search(int count, IsBefore is_before) {
  int index = 0;
#pragma unroll 1
  while (count > 1) {
    const int step = ceil_div(count, kWarpSize), ahead = threadIdx.x % kWarpSize * step;
    const bool is_passed = ahead < count && is_before(index + ahead);
    const int skipped = (__popc(__ballot_sync(~0u, is_passed)) - 1) * step;
    index += skipped;
    count = lesser(step, count - skipped);
  }
  return index;
}

// The one sequence of a batch entry.
// `kBanded`, here and elsewhere, promises that `inputs.is_banded()`.
// `kNeedsOffset` is for a policy that reads positions even where there is no window.
template <bool kBanded, bool kNeedsOffset>
JF_DEVICE Sequence padded_sequence(const AttentionInputs& inputs, int batch) {
  const AttentionShape& shape = inputs.shape;
  Sequence sequence = {batch, 0, 0, {0, shape.queries}, {0, shape.keys}};
  // The offset is loaded only if it is used, since a short kernel would notice the wait.
  if (kNeedsOffset || !inputs.window.is_open() || inputs.slopes.data != nullptr)
    sequence.offset = entry_of<int>(inputs.offset, batch);
  sequence.band =
      Band::of(inputs.window, sequence.offset,
               kBanded ? shape.queries : length_of(inputs.queries, batch, shape.queries),
               kBanded ? shape.keys : length_of(inputs.keys, batch, shape.keys));
  return sequence;
}

JF_DEVICE Sequence packed_sequence(const AttentionInputs& inputs, int batch, int index) {
  const auto extent = [&](const AttentionSide& own) {
    const int* ends = entries_of<int>(own.starts, batch, inputs.sequences + 1) + index;
    return Extent{__ldg(ends), __ldg(ends + 1) - __ldg(ends)};
  };
  Sequence sequence = {batch, index, 0, extent(inputs.queries), extent(inputs.keys)};
  const bool is_unused = index == inputs.sequences - 1;
  const int queries = is_unused ? 0 : sequence.queries.size;
  const int keys = is_unused ? 0 : sequence.keys.size;
  sequence.offset = inputs.offset.data == nullptr
                        ? keys - queries
                        : __ldg(entries_of<int>(inputs.offset, batch, inputs.sequences) + index);
  sequence.band = Band::of(inputs.window, sequence.offset, queries, keys);
  return sequence;
}

// Of a step over pages. Lengths and offsets are clamped, so that none leads outside the queries or
// the table.
JF_DEVICE Sequence paged_sequence(const AttentionInputs& inputs, int batch, int index) {
  const AttentionShape& shape = inputs.shape;
  const int count = greater(inputs.sequences, 1);
  const auto own = [&](const BatchOperand& operand) {
    return __ldg(entries_of<int>(operand, batch, count) + index);
  };
  const bool has_offset = inputs.offset.data != nullptr;
  Sequence sequence = {
      batch, index, has_offset ? own(inputs.offset) : 0, {0, shape.queries}, {0, shape.keys}};
  const int keys = clamped(own(inputs.keys.lengths), 0, shape.keys);
  int queries = shape.queries;
  if (inputs.sequences > 0) {
    const int* ends = entries_of<int>(inputs.queries.starts, batch, count + 1) + index;
    const int start = clamped(__ldg(ends), 0, shape.queries);
    sequence.queries = {start, clamped(__ldg(ends + 1), start, shape.queries) - start};
    queries = index == count - 1 ? 0 : sequence.queries.size;
  } else if (inputs.queries.lengths.data != nullptr) {
    queries = clamped(own(inputs.queries.lengths), 0, shape.queries);
  }
  if (!has_offset) sequence.offset = keys - queries;
  sequence.band = Band::of(inputs.window, sequence.offset, queries, keys);
  return sequence;
}

// Those in use with `only_long`. Unless the load is volatile, a producer spends a register on it.
JF_DEVICE int long_slots(const AttentionInputs& inputs, const AttentionSide& side, int tile_size) {
  const uint32_t rows =
      load_if(inputs.only_long, static_cast<const int*>(side.slot_starts.data) + inputs.sequences);
  return uniform(rows / tile_size);
}

// For a whole warp. Turns a slot of `side` into a tile of the sequence that it returns.
template <bool kBanded = false, bool kNeedsOffset = false>
JF_DEVICE Sequence locate(const AttentionInputs& inputs, const AttentionSide& side, int tile_size,
                          int batch, int& slot) {
  if (kBanded || inputs.sequences == 0)
    return padded_sequence<kBanded, kNeedsOffset>(inputs, batch);
  const int* starts = entries_of<int>(side.slot_starts, batch, inputs.sequences + 1);
  const auto first_of = [&](int own) {
    return first_slot(__ldg(starts + own), inputs.only_long ? 0 : own, tile_size);
  };
  const int index = search(inputs.sequences, [&](int own) { return first_of(own) <= slot; });
  slot -= first_of(index);
  return packed_sequence(inputs, batch, index);
}

// The first row and column of a fragment of scores, within its sequence.
// Its rows are queries, or keys if it is transposed.
template <bool kTransposed>
struct TileOrigin {
  const Sequence& sequence;
  int head;
  int row;
  int column;

  JF_DEVICE int query() const { return kTransposed ? column : row; }
  JF_DEVICE int key() const { return kTransposed ? row : column; }
};

}  // namespace jax_fused
