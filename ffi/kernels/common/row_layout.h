// Where the heads of an array lie. A row is one head of one token, and rows are counted through the
// whole buffer. tests/ffi/host/row_layout.cc checks each layout.
#pragma once

#include "kernels/common/operand.h"

namespace jax_fused {

// An entry is one of the batch, or a page. Entries and tokens share one coordinate, as a tensor map
// has no axis to spare, and so do the heads with the gaps between their groups.
struct RowLayout {
  int entry_tokens;  // between two entries, along that coordinate
  int token_rows;    // between two tokens
  int slot_rows;     // between two slots for heads
  int gap;           // the slots between two groups of queries. Keys and values have none
  Divisor group;

  // [entries, tokens, heads, size]
  static RowLayout tokens_first(int tokens, int heads) { return {tokens, heads, 1}; }

  // [entries, heads, tokens, size]
  static RowLayout heads_first(int tokens, int heads) { return {tokens * heads, 1, tokens}; }

  // So many neighbours in each group of [entries, tokens, groups, members, size].
  static RowLayout in_groups(int tokens, int groups, int members, int own) {
    if (own == 1) return {tokens, groups * members, members};
    return {tokens, groups * members, 1, groups == 1 ? 0 : members - own, Divisor(own)};
  }

  JF_HOST_DEVICE int slot(int head) const { return head + gap * group.quotient(head); }

  template <typename Index>
  JF_HOST_DEVICE Index token(Index entry, Index index) const {
    return entry * entry_tokens + index;
  }

  // For a head of an array with no gaps, or for a slot.
  template <typename Index>
  JF_HOST_DEVICE Index row_in_slot(Index token, int slot) const {
    return token * token_rows + slot * slot_rows;
  }

  template <typename Index>
  JF_HOST_DEVICE Index row(Index entry, Index index, int head) const {
    return row_in_slot(token(entry, index), slot(head));
  }
};

// `data` is that of its first head, which need not start its buffer.
struct HeadsOperand : BatchOperand {
  RowLayout layout;
};

}  // namespace jax_fused
