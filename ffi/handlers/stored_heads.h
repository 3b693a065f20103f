// Finds the queries, keys or values in a buffer, from its shape.
#pragma once

#include "handlers/buffers.h"
#include "kernels/attention/core/params.h"

namespace jax_fused {

enum class Role { kQuery, kKey, kValue };

struct StoredHeads {
  Buffer buffer;
  size_t axes = 3;     // that follow the batch axes
  int64_t tokens = 1;  // of one batch entry, in all of its pages
  int64_t heads = 1;
  int64_t size = 0;
  int64_t first_row = 0;
  RowLayout layout = {};

  void* data() const {
    return static_cast<char*>(buffer.untyped_data()) +
           first_row * size * ffi::ByteWidth(buffer.element_type());
  }

  // [tokens, heads, size] or [heads, tokens, size]. A pool's tokens are those of its pages, or it
  // is [pages, heads, page_size, size].
  static StoredHeads alone(Call& call, const Buffer& buffer, bool is_heads_first,
                           int64_t page_size = 0) {
    const size_t axes = is_heads_first && page_size > 0 ? 4 : 3;
    if (!has_few_enough_rows(call, buffer, axes)) return {buffer};
    const Dims own = call.trailing(buffer, 3);
    if (!is_heads_first) {
      const int64_t entry_tokens = page_size > 0 ? lesser(page_size, own[0]) : own[0];
      return {
          buffer, axes, own[0], own[1], own[2], 0, RowLayout::tokens_first(entry_tokens, own[1])};
    }
    call.require(page_size == 0 || own[1] == page_size, "the pages have another size");
    const int64_t pages = product(call.trailing(buffer, axes).first(axes - 3));
    return {
        buffer, axes, pages * own[1], own[0], own[2], 0, RowLayout::heads_first(own[1], own[0])};
  }

  // [tokens, groups, members, size]. A group has some query heads, then `key_heads` of keys, and as
  // many of values if it `has_values`. Several groups have one key head each.
  static StoredHeads in_projection(Call& call, const Buffer& buffer, Role role, int64_t key_heads,
                                   bool has_values) {
    if (!has_few_enough_rows(call, buffer, 4)) return {buffer};
    const Dims own = call.trailing(buffer, 4);
    const int64_t tokens = own[0], groups = own[1], members = own[2];
    if (!call.require(0 < key_heads && key_heads <= (members - 1) / (1 + has_values) &&
                          (groups == 1 || key_heads == 1),
                      "a projection has the wrong number of heads"))
      return {buffer};
    const int64_t queries = members - (1 + has_values) * key_heads;
    const int64_t count = role == Role::kQuery ? queries : key_heads;
    const int64_t first = role == Role::kQuery ? 0 : queries + (role == Role::kValue) * key_heads;
    return {buffer,
            4,
            tokens,
            groups * count,
            own[3],
            first,
            RowLayout::in_groups(tokens, groups, members, count)};
  }

 private:
  static bool has_few_enough_rows(Call& call, const Buffer& buffer, size_t axes) {
    return call.require(is_given(buffer), "a buffer is empty") &&
           call.require(buffer.dimensions().size() >= axes, "a buffer has too few axes") &&
           call.require(product(call.leading(buffer, 1)) <= AttentionShape::kMaxRows,
                        "the problem is too large");
  }
};

}  // namespace jax_fused
