// What the kernels over lists of chosen keys are given. Those kernels are all compiled at run time.
#pragma once

#include "kernels/attention/work/step.h"

namespace jax_fused {

// Each block of queries has a list of blocks of keys, for each key head or for all of them.
struct KeyLists {
  // With this, the keys that a list names can be counted in an int.
  static constexpr int64_t kMaxListed = 1 << 29;

  BatchOperand entries;  // [batch, rows, lists, count] of int32
  int rows;
  int lists;
  int count;
  Divisor block_queries;
  Divisor block_keys;
  int key_blocks;  // An entry beyond these is padding.

  JF_HOST_DEVICE bool has(int block) const { return uint32_t(block) < uint32_t(key_blocks); }
  JF_HOST_DEVICE int listed_keys() const { return count * block_keys.value<int>(); }

  JF_HOST_DEVICE const int* list(int batch, int row, int key_head) const {
    const int64_t own = (int64_t{entries.batch(batch)} * rows + row) * lists;
    return static_cast<const int*>(entries.data) + (own + (lists > 1 ? key_head : 0)) * count;
  }
};

// A forward pass's workspace starts with a counter. For `key_weights`, logits come after it.
inline constexpr int kKeptLogitsAt = 16;

// No kernel's step is longer than this, so each writes whole steps.
inline int64_t kept_logits_width(int64_t listed_keys) { return round_up(listed_keys, 128); }

inline int64_t kept_logits_bytes(int64_t rows, int64_t listed_keys) {
  return kKeptLogitsAt + rows * kept_logits_width(listed_keys) * sizeof(float);
}

struct ListParams : serving::Params {
  KeyLists lists;
  float* key_weights;  // [batch, queries, key_heads, count]; may be null
};

// For lists as the map of a mask [batch, lists, queries, keys].
struct ListMapParams {
  KeyLists lists;
  int batch;
  int queries;
  int keys;
  MapClass* classes;
  TileBits* bits;
  int* repeats;  // whether some list names a key twice
  bool*
      is_listed;  // [batch, lists, keys]; given for a backward pass, whose bits have keys for rows
};

// The lists come in rising order, with kPadding in the place of all padding. For a pass by key they
// are also inverted. A row then has all the entries of `chunk` blocks of queries, each as
//
//   block of keys * chunk + block of queries within the chunk
//
// where the blocks of packed sequences are numbered by their slots (see `first_slot`).
//
// The gradients of the queries, keys and values are float32. A latent cache has none of the values.
// With `reproducible` a pass gives only those of the side that it goes by.
struct ListBackwardParams : AttentionBackwardParams {
  static constexpr int kPadding = INT32_MAX;
  static constexpr int kStatsBytes = 16;  // of the workspace, for each query and head

  KeyLists lists;
  bool is_by_key;
  Divisor chunk;
  int run;  // of a row's entries, that one block of threads takes
  // Shaped like the lists. If given, the pass is that of `top_keys`: see backward/lists.cuh.
  BatchOperand d_key_scores;
};

}  // namespace jax_fused
