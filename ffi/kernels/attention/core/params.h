// What the attention kernels are given.
#pragma once

#include "kernels/attention/core/options.h"
#include "kernels/attention/policy/tile_map.h"
#include "kernels/common/logits.h"
#include "kernels/common/row_layout.h"

namespace jax_fused {

// Those of a forward kernel.
template <typename InputType, typename ProductType = InputType, typename OutputType = InputType>
struct ElementTypes {
  using Input = InputType;      // of the queries in memory, and of keys and values but for float8
  using Product = ProductType;  // of the tensor cores' factors, to which the weights are rounded
  using Output = OutputType;
};

// Head sizes are multiples of 8.
struct AttentionShape {
  // Larger heads are wide. Only some kernels take those, and only in half precision.
  static constexpr int kMaxHeadSize = 256;
  static constexpr int kMaxWideHeadSize = 576;
  static constexpr int kMaxWideValueSize = 512;

  // These keep indices within int32. Python sends larger problems to another back end.
  static constexpr int64_t kMaxLength = 1 << 28;
  static constexpr int64_t kMaxRows =
      1 << 30;  // batch x heads x length, of the queries and of the keys

  int batch;
  int queries;
  int keys;
  int heads;
  int key_heads;
  int head_size;
  int value_size;

  JF_HOST_DEVICE int larger_size() const { return greater(head_size, value_size); }
  bool is_wide() const { return larger_size() > kMaxHeadSize; }
};

// What there is for the queries, and again for the keys. All of it is int32 and may be null.
struct AttentionSide {
  BatchOperand lengths;         // [batch]
  BatchOperand starts;          // [batch, sequences + 1], rising from 0 to the number of rows
  BatchOperand segments;        // [batch, tiles, kMapTile]
  BatchOperand segment_ranges;  // [batch, tiles, 2]: each tile's least and greatest id
  // Like `starts`, from which each sequence's first slot follows. They are the same unless
  // `only_long`. Then a long sequence has its rows in whole tiles of the kernel here, and any other
  // has none.
  BatchOperand slot_starts;
};

// A bias or its gradient. Rows and groups of columns beyond its edges stand for the last ones,
// which both broadcasts it and keeps every access inside it.
struct BiasTable {
  static constexpr int kGroup = 16;  // The width is a multiple of this.

  RowsOperand rows;
  int height;
  int width;
};

struct Dropout {
  BatchOperand seed;      // [batch, 2] of uint32; null without dropout
  BatchOperand examples;  // [batch] of int32, counted over all devices; null for a shared pattern
  RowsOperand heads;      // likewise
  BatchOperand first_query;  // [batch] of int32: where a device's queries start; null for 0
  // A weight is kept if its random byte is at most a limit. Each word repeats one bit of that.
  uint32_t limit_planes[8];
  uint32_t tie_limit;  // A byte at the limit is kept only if its draw's spare word is at most this.
  float boost;         // what kept weights are multiplied by; 1 without dropout
};

// Keys and values whose rows lie in pages, which the batch's sequences share.
struct Pages {
  BatchOperand tables;  // [batch, width] of int32; null if the rows aren't paged
  Divisor size;
  int count;
  int width;
  // Null, or for float8 pages a factor for each row. Then both are given, and lie as the pools do.
  const float* key_scales;
  const float* value_scales;

  // A sequence may be longer than this, by as many keys as there are queries.
  JF_HOST_DEVICE int capacity() const { return width * size.value<int>(); }
  JF_HOST_DEVICE bool has(int page) const { return uint32_t(page) < uint32_t(count); }
};

// The built-in options that a kernel is compiled for. One for kAny decides about the cap, ALiBi, a
// bias and dropout at run time, and pays for that in branches and registers. One for kInference
// does so for the cap and ALiBi only. One for kBias has a faster way to a whole T x S bias.
enum class Features { kNone, kCap, kDropout, kAny, kInference, kBias };

// Under a cap up to this no logit is huge, so a kernel for kCap has no code for those.
inline constexpr float kMaxSmallCap = 512;

struct AttentionInputs {
  AttentionShape shape;
  AttentionOptions options;
  Window window;
  HeadsOperand query;  // [batch, queries, heads, head_size]
  HeadsOperand key;    // [batch, keys, key_heads, head_size]
  HeadsOperand value;  // [batch, keys, key_heads, value_size]
  // That of the output, of the log-sum-exp and of all that is shaped like either. It has no gaps.
  RowLayout results;
  BatchOperand scale;  // [batch] of float32
  // [batch] of int32. With packed sequences it is [batch, sequences]. With those or with pages
  // it may be null, to make each sequence's queries its last positions.
  BatchOperand offset;
  AttentionSide queries;
  AttentionSide keys;
  int sequences;     // packed in each batch entry, the last being the unused rows; 0 if not packed
  bool only_long;    // The kernels for short sequences take the others. The batch has one entry.
  int value_stride;  // between the heads of `value`: the keys' size if a latent cache is both

  // The rest may be null.
  RowsOperand mask_classes;  // its queries and keys are tiles
  const TileBits* mask_bits;
  Divisor mask_heads;  // that share a plane of the mask, beyond broadcasting
  BiasTable bias;
  RowsOperand slopes;  // float32, like the sinks
  RowsOperand sinks;
  Dropout dropout;
  Pages pages;  // with them, `key` and `value` have pages.count * pages.size rows

  JF_HOST_DEVICE int result_row(int batch, int query, int head) const {
    return results.row_in_slot(results.token(batch, query), head);
  }

  JF_HOST_DEVICE bool is_latent() const {
    return value.data == key.data && value_stride == shape.head_size;
  }
  JF_HOST_DEVICE bool has_dropout() const { return dropout.seed.data != nullptr; }
  JF_HOST_DEVICE bool has_map() const { return mask_classes.data || queries.segments.data; }
  JF_HOST_DEVICE bool has_lengths() const { return queries.lengths.data || keys.lengths.data; }
  JF_HOST_DEVICE bool has_biases() const { return bias.rows.data || slopes.data; }
  JF_HOST_DEVICE bool may_have_huge_logits() const {
    return has_biases() || options.has_score_rule || options.soft_cap == 0 ||
           options.soft_cap > kMaxSmallCap;
  }

  JF_HOST_DEVICE Features features() const {
    if (has_biases() || options.soft_cap > kMaxSmallCap || (options.soft_cap != 0 && has_dropout()))
      return Features::kAny;
    return options.soft_cap != 0 ? Features::kCap
           : has_dropout()       ? Features::kDropout
                                 : Features::kNone;
  }

  bool has_only_a_bias() const {
    return bias.rows.data && !slopes.data && options.soft_cap == 0 && !has_dropout();
  }

  // Whether the window alone decides what is visible.
  bool is_banded() const {
    return !has_lengths() && !sequences && !has_map() && !options.has_mask_rule;
  }

  // Whether all tiles take the same time.
  bool is_even() const { return window.is_open() && is_banded(); }
};

// Whether a forward kernel stores the output's remainder. One that knows this when it is compiled
// has no branches between its exponentials, sums and stores, which can then overlap.
enum class Remainder { kIfGiven, kNever, kAlways };

struct Results {
  void* output;            // [batch, queries, heads, value_size]
  void* output_remainder;  // likewise, for half precision only; may be null
  float* lse;              // [batch, queries, heads]; may be null
  SplitLse* split_lse;     // likewise
};

// Where a workspace has the results of rows that have seen only a part of their keys. An entry
// takes four bytes: a float32, or a half and its remainder, which the kernels can store anyway.
struct PartialRows {
  static constexpr int kEntryBytes = 4;

  int64_t start;
  int64_t rows;
  int value_size;

  int64_t end() const { return start + rows * (value_size * kEntryBytes + sizeof(SplitLse)); }
  bool fit(int64_t bytes) const { return end() <= bytes && rows <= AttentionShape::kMaxRows; }

  Results in(void* workspace, DType dtype) const {
    char* const first = static_cast<char*>(workspace) + start;
    const int64_t bytes = rows * value_size * kEntryBytes;
    return {first, dtype == DType::kF32 ? nullptr : first + bytes / 2, nullptr,
            reinterpret_cast<SplitLse*>(first + bytes)};
  }
};

inline constexpr int kMostClusteredSplits = 8;
// The most heads of a group, and the largest, that portable/light_decode.cu takes.
inline constexpr int kLightDecodeRows = 8, kLightDecodeSize = 128;

struct AttentionParams : Results {
  AttentionInputs inputs;
  int splits;         // of the keys, between blocks
  bool is_clustered;  // Those blocks then merge their parts themselves. Only in the decode kernel.
  bool is_light;      // Decoding then takes portable/light_decode.cu.
  void* workspace;
  int64_t workspace_bytes;
};

// Each is shaped, and lies, like what it is the tangent of.
struct Tangents {
  static constexpr int kMaxHeadSize = 256;

  // One that is known to be zero is null.
  HeadsOperand query;
  HeadsOperand key;
  HeadsOperand value;
  void* output;
  float* lse;  // may be null
};

struct AttentionTangentParams : AttentionParams {
  Tangents tangents;
};

struct AttentionBackwardParams {
  AttentionInputs inputs;
  BatchOperand output;
  BatchOperand output_remainder;  // may be null
  BatchOperand lse;
  BatchOperand split_lse;  // may be null, at some cost in accuracy for huge logits
  HeadsOperand d_output;
  BatchOperand d_lse;  // may be null
  void* d_query;
  void* d_key;  // with chunks, it and d_value both have the larger head size
  void* d_value;
  RowLayout of_d_query;
  RowLayout of_d_key;  // and of d_value
  // Float32, and null if not wanted. The first two are added to, in no fixed order.
  BiasTable d_bias;
  RowsOperand d_slopes;
  float* delta;  // [batch, queries, heads]: rowsum(O * dO) - dLSE, which gives the sinks' gradient
  bool unscaled_d_query;  // float32, and not multiplied by the scale
  bool reproducible;
  // A key tile's work is split so many ways over its group's heads, and over the queries.
  int head_chunks;
  int query_chunks;
  float* chunks;  // workspace, [batch, keys, chunks, 2, key_heads, larger head size]; or null
  void* workspace;
  int64_t workspace_bytes;

  // A tile's place in the queries' gradient.
  template <typename T>
  JF_HOST_DEVICE T* d_query_at(int batch, int query, int head) const {
    return static_cast<T*>(d_query) +
           int64_t{of_d_query.row(batch, query, head)} * inputs.shape.head_size;
  }
  JF_HOST_DEVICE int64_t d_query_stride() const {
    return int64_t{of_d_query.token_rows} * inputs.shape.head_size;
  }

  // Bias and slopes come after the cap, and there are no registers for gradients on both sides of
  // it. So with a cap, a launch that gives theirs gives no true dQ and dK.
  JF_HOST_DEVICE bool wants_bias_gradients() const { return d_bias.rows.data || d_slopes.data; }
};

}  // namespace jax_fused
