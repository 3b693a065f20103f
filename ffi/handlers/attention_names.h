// Every operand, result and attribute that an attention handler knows.
//
// A call lists the names of its buffers in the attributes `operands` and `results`, and leaves out
// what it doesn't have. Exported programs hold these names, so one may be added but never changed.
// A name that starts with `rule_` is a list: it stands once for each of a rule's operands, with an
// empty buffer where that operand has no such array. So is `earlier_results`, the buffers that the
// first results take over, where another call has written some of their rows.
// Python reads the lists from the extension, and checks each call against them.
#pragma once

// clang-format off
#define JF_ATTENTION_OPERANDS(X)                                               \
  X(query) X(key) X(value) X(scale) X(offset)                                  \
  X(query_lengths) X(query_starts) X(query_segments) X(query_ranges)           \
  X(key_lengths) X(key_starts) X(key_segments) X(key_ranges)                   \
  X(mask_classes) X(mask_bits) X(bias) X(slopes) X(sinks)                      \
  X(seed) X(examples) X(head_ids) X(first_query) X(block_tables)               \
  X(output) X(lse) X(split_lse) X(d_output) X(d_lse)                           \
  X(rule_arrays) X(rule_ranges) X(key_scales) X(value_scales)                  \
  X(tangent_query) X(tangent_key) X(tangent_value) X(output_remainder)       \
  X(key_indices) X(d_key_scores) X(qkv) X(qk) X(tangent_qkv)               \
  X(key_row_scales) X(value_row_scales)                                        \
  X(key_means) X(balances) X(value_means) X(value_units)                       \
  X(long_queries) X(long_keys) X(earlier_results)

#define JF_ATTENTION_RESULTS(X)                                                \
  X(output) X(lse) X(split_lse)                                                \
  X(d_query) X(d_key) X(d_value) X(d_bias) X(d_slopes) X(delta) X(chunks)      \
  X(workspace) X(rule_gradients) X(tangent_output) X(tangent_lse)              \
  X(output_remainder) X(key_weights) X(mask_classes) X(mask_bits) X(d_qkv)   \
  X(query_codes) X(query_factors) X(code_tiles)

// These are the attributes beside the options of kernels/attention/core/options.h.
#define JF_HANDLER_OPTIONS(X)                                                  \
  X(block_queries, int64_t, 1) X(block_keys, int64_t, 1)                       \
  X(list_chunk, int64_t, 0) X(list_run, int64_t, 0)                            \
  X(grid_frames, int64_t, 1) X(grid_rows, int64_t, 1)                          \
  X(grid_columns, int64_t, 1) X(box_frames, int64_t, 1)                        \
  X(box_rows, int64_t, 1) X(box_columns, int64_t, 1)                           \
  X(shift_frames, int64_t, 0) X(shift_rows, int64_t, 0)                        \
  X(shift_columns, int64_t, 0) X(group_key_heads, int64_t, 0)                  \
  X(queries_heads_first, int64_t, 0) X(keys_heads_first, int64_t, 0)           \
  X(shares_prefixes, int64_t, 0) X(clustered_splits, int64_t, 0)               \
  X(light_decode, int64_t, 0)

#define JF_ATTENTION_TEXTS(X) X(operands) X(results) X(program) X(digest)
// clang-format on
