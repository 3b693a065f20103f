// The attributes of an attention call, which a kernel can read as they are.
//
// Each has a name, a type, and the value that it takes when a call leaves it out. Exported programs
// hold these names, so one may be added but never changed.
#pragma once

#include "kernels/common/logits.h"

// clang-format off
#define JF_ATTENTION_OPTIONS(X)                                                \
  X(window_left, int64_t, Window::kOpen)                                       \
  X(window_right, int64_t, Window::kOpen)                                      \
  X(soft_cap, float, 0)                                                        \
  X(dropout_threshold, int64_t, 256)                                           \
  X(dropout_tie_limit, int64_t, 0xffffffff)                                    \
  X(exact_top, int64_t, 0)                                                     \
  X(has_score_rule, int64_t, 0)                                                \
  X(has_mask_rule, int64_t, 0)                                                 \
  X(page_size, int64_t, 0)                                                     \
  X(splits, int64_t, 1)                                                        \
  X(reproducible, int64_t, 0)                                                  \
  X(unscaled_d_query, int64_t, 0)                                              \
  X(head_chunks, int64_t, 1)                                                   \
  X(query_chunks, int64_t, 1)                                                  \
  X(bias_in_fragments, int64_t, 0)
// clang-format on

namespace jax_fused {

struct AttentionOptions {
#define JF_FIELD(name, type, otherwise) type name = otherwise;
  JF_ATTENTION_OPTIONS(JF_FIELD)
#undef JF_FIELD
};

}  // namespace jax_fused
