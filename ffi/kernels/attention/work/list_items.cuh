// The work of a forward pass over lists, which is fixed by the shapes. An item is a tile of one
// block's rows, with all of its list or with one of the splits.
#pragma once

#include "kernels/attention/rows/list_rows.cuh"

namespace jax_fused {

// The base-2 logits of some of the queries. The weights that lists' entries get are summed from
// these, once each row's log-sum-exp is known. So that a warp writes whole lines of the cache, they
// lie as [batch, queries, key_heads, width / kRun, group, kRun], each run in a fragment's order.
struct KeptLogits {
  static constexpr int kRun = 16;

  float* data;
  int first_query;
  int queries;
  int key_heads;
  int group;
  int width;

  JF_DEVICE float* of(int batch, int query, int key_head) const {
    const int row = (batch * queries + query - first_query) * key_heads + key_head;
    return data + int64_t{row} * group * width;
  }
};

// One launch takes a run of the blocks of queries, in every batch entry.
struct ListLaunch : GroupWork {
  serving::Scales scales;
  KeyLists lists;
  KeptLogits logits;
  Divisor splits;
  Divisor tiles_in_block;
  Divisor tiles;  // of all those blocks, for one key head
  int first_block;
  int items;
  int* counter;  // for a persistent kernel
};

template <bool kIsPaged, bool kKeeps>
struct ListWork : ListLaunch {
  // With kEither a main loop gathers its rows, though it finds no pages.
  static constexpr Cache kCache = kIsPaged ? Cache::kPaged : Cache::kEither;
  static constexpr bool kIsPersistent = false;  // in the portable kernel
  static constexpr bool kKeepsLogits = kKeeps;

  // These two are for a whole warp.
  template <typename Rows>
  static JF_DEVICE ListItem take(const typename Rows::Job& job) {
    return describe<Rows>(job, blockIdx.x);
  }

  // Key heads vary slowly, so that the L2 cache has to hold the keys of only one.
  template <typename Rows>
  static JF_DEVICE ListItem describe(const typename Rows::Job& job, int turn) {
    if (turn >= job.items) return {};
    const AttentionInputs& inputs = job.params.inputs;
    const KeyLists& lists = job.lists;
    int batch = turn;
    const int split = job.splits.take_remainder(batch);
    int block = job.tiles.take_remainder(batch);
    const int key_head = job.key_heads.take_remainder(batch);
    const int tile = job.tiles_in_block.take_remainder(block);
    block += job.first_block;

    const int group = job.group.template value<int>(), size = lists.block_queries.value<int>();
    const Sequence sequence = sequence_of_row<kIsPaged>(inputs, batch, block * size);
    const int first = block * size - sequence.queries.start;
    const int end = first + lesser(size, inputs.shape.queries - block * size);
    ListItem item = {Rows::describe(
        job, sequence, key_head, first * group + tile * Rows::kQueries, end,
        entry_of<float>(inputs.scale, batch) * scale_in(job.scales.keys, batch, key_head * group))};
    item.list = lists.list(batch, block, key_head);
    item.seen_by_all = item.inner;
    item.inner = {0, INT32_MAX};
    const int listed = kKeeps                      ? lists.listed_keys()
                       : item.keys.seen.is_empty() ? 0
                                                   : listed_before_padding(lists, item.list);
    item.steps = part_of(Span{0, listed}.tiles(Rows::kKeys), split, job.params.splits);
    item.first_result +=
        (batch * (job.params.splits - 1) + split) * inputs.shape.queries * inputs.shape.heads;
    item.value_scale = scale_in(job.scales.values, batch, key_head * group) * inputs.dropout.boost;
    item.has_sinks = split == 0;
    item.turn = turn;
    return item;
  }
};

}  // namespace jax_fused
