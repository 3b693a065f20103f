// Every operand, result and attribute that an attention handler knows.
//
// A call lists the names of its buffers in the attributes `operands` and `results`, and leaves out
// what it doesn't have. Exported programs hold these names, so one may be added but never changed.
// Python reads the lists from the extension, and checks each call against them.
#pragma once

// clang-format off
#define JF_ATTENTION_OPERANDS(X)                                               \
  X(query) X(key) X(value) X(scale) X(offset)                                  \
  X(query_lengths) X(query_starts) X(query_segments) X(query_ranges)           \
  X(key_lengths) X(key_starts) X(key_segments) X(key_ranges)                   \
  X(mask_classes) X(mask_bits) X(bias) X(slopes) X(sinks)                      \
  X(seed) X(examples) X(head_ids) X(first_query) X(block_tables)               \
  X(output) X(lse) X(split_lse) X(d_output) X(d_lse)

#define JF_ATTENTION_RESULTS(X)                                                \
  X(output) X(lse) X(split_lse)                                                \
  X(d_query) X(d_key) X(d_value) X(d_bias) X(d_slopes) X(delta) X(chunks)      \
  X(workspace)

// Each has a type, and the value that it takes when a call leaves it out.
#define JF_ATTENTION_ATTRIBUTES(X)                                             \
  X(window_left, int64_t, Window::kOpen)                                       \
  X(window_right, int64_t, Window::kOpen)                                      \
  X(soft_cap, float, 0)                                                        \
  X(dropout_threshold, int64_t, 256)                                           \
  X(page_size, int64_t, 0)                                                     \
  X(splits, int64_t, 1)                                                        \
  X(reproducible, int64_t, 0)                                                  \
  X(unscaled_d_query, int64_t, 0)                                              \
  X(head_chunks, int64_t, 1)                                                   \
  X(query_chunks, int64_t, 1)                                                  \
  X(operands, std::string_view, "")                                            \
  X(results, std::string_view, "")
// clang-format on
