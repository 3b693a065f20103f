// The two tiles of the backward kernel over lists: which rows they have, and how those are loaded
// and their gradients added.
#pragma once

#include "kernels/attention/backward/list_traits.h"
#include "kernels/attention/keys/key_lists.cuh"
#include "kernels/attention/keys/key_place.cuh"
#include "kernels/attention/policy/gradient_tile.cuh"

namespace jax_fused {

struct ListBackwardWork {
  ListBackwardParams params;
  QueryStats* stats;  // [batch, queries, heads]
  Divisor group;
  Divisor block_rows;  // a block's queries times the group
  Divisor parts;       // the tiles of a held block
  Divisor runs;        // in a row of the lists
  Divisor rows;
  Divisor key_heads;
};

// A float32 gradient, whose rows have `width` entries.
struct GradientRows {
  float* data;
  int width;

  // Adds a slab's sums to a thread's two rows, unless their numbers are negative.
  template <typename Slab>
  JF_DEVICE void add(const Slab& sums, float factor, const int (&rows)[2], int slab) const {
    const int first = slab * kListSlabColumns;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
#if __CUDA_ARCH__ >= 900
#pragma unroll
      for (int c = 0; c < Slab::kPerRow; c += 8) {
        float own[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) own[i] = sums.at(r, c + i) * factor;
        add_lines(own, rows[r], first + 4 * c);
      }
#else
#pragma unroll
      for (int c = 0; c < Slab::kPerRow; ++c) {
        const int column = first + Slab::column(c);
        add_if(rows[r] >= 0 && column < width, at(rows[r], column), sums.at(r, c) * factor);
      }
#endif
    }
  }

 private:
  JF_DEVICE float* at(int row, int column) const { return data + int64_t{row} * width + column; }

  // Lanes that lie `distance` apart trade the upper's `low` for the lower's `high`.
  static JF_DEVICE void trade(float& low, float& high, int distance) {
    const bool is_upper = lane_index() & distance;
    const float received = __shfl_xor_sync(~0u, is_upper ? low : high, distance);
    low = is_upper ? received : low;
    high = is_upper ? high : received;
  }

  // For a warp's 8 rows of 32 columns. The L2 cache adds fastest in whole lines, so the lanes of
  // two rows trade until each has four neighbouring entries of both.
  JF_DEVICE void add_lines(float (&own)[8], int row, int first) const {
    const int lane = lane_index(), other = __shfl_xor_sync(~0u, row, 4);
#pragma unroll
    for (int i = 0; i < 4; ++i) trade(own[i / 2 * 4 + i % 2], own[i / 2 * 4 + i % 2 + 2], 1);
#pragma unroll
    for (int i = 0; i < 4; ++i) trade(own[i], own[i + 4], 4);
    const int column = first + (lane & 4) * 4 + (lane & 1) * 8 + (lane & 2) * 2;
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
      const int number = i == (lane & 4) ? row : other;
      asm volatile(
          "{ .reg .pred p; setp.ne.b32 p, %5, 0;"
          "@p red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4}; }" ::"l"(
              at(number, column)),
          "f"(own[i]), "f"(own[i + 1]), "f"(own[i + 2]), "f"(own[i + 3]),
          "r"(int{number >= 0 && column < width})
          : "memory");
    }
  }
};

// A row of a tile: one of a block's keys, or of its queries times the group's heads.
struct BlockRow {
  int block;  // negative for a row that stays empty
  int within;
};

// What the two tiles have in common while one of them is held.
struct ListSegment {
  Sequence sequence;
  KeySource keys;
  float scale;
};

template <typename T, typename Traits, typename Products>
struct ListQueries {
  static constexpr int kOwnRows = Traits::kTile / Traits::kWarps;  // that a warp loads

  struct alignas(16) Note {
    int query;
    int head;
    int first_key;  // that the band lets it see
    uint32_t keys;
  };

  typename Products::template Tile<Traits::kHeadSize> query;
  typename Products::template Tile<Traits::kValueSize> d_output;

  struct Notes {
    alignas(16) QueryStats stats[Traits::kTile];
    Note each[Traits::kTile];

    // Of the queries' gradient. Negative for a row that sees nothing.
    JF_DEVICE int row(const ListBackwardWork& work, const ListSegment& segment, int index) const {
      return each[index].keys == 0 ? -1
                                   : row_of(work, segment, segment.sequence.batch, each[index]);
    }
  };

  static JF_DEVICE int row_of(const ListBackwardWork& work, const ListSegment& segment, int batch,
                              const Note& note) {
    const AttentionShape& shape = work.params.inputs.shape;
    return (batch * shape.queries + segment.sequence.queries.start + note.query) * shape.heads +
           note.head;
  }

  // For a whole warp, whose lanes name its rows.
  JF_DEVICE void start_loading(const ListBackwardWork& work, const ListSegment& segment,
                               Notes& notes, int first_row, BlockRow own) {
    const AttentionInputs& inputs = work.params.inputs;
    const Sequence& sequence = segment.sequence;
    const int member = work.group.take_remainder(own.within);
    const int size = work.params.lists.block_queries.value<int>();
    const uint32_t index = own.block * size + own.within - sequence.queries.start;
    const bool exists = own.block >= 0 && own.within < size && index < sequence.band.rows;
    const Span seen = exists ? sequence.band.seen_by_any(index, 1) : Span{};
    const Note note = {exists ? static_cast<int>(index) : 0,
                       segment.keys.head * work.group.value<int>() + member, seen.begin,
                       static_cast<uint32_t>(greater(seen.end - seen.begin, 0))};
    gather<kOwnRows>(query, first_row)
        .start(query_source<T>(inputs, sequence, note.head, note.query, exists));
    const BatchOperand& given = work.params.d_output;
    const int width = inputs.shape.value_size * sizeof(T);
    gather<kOwnRows>(d_output, first_row)
        .start({static_cast<const char*>(given.data), static_cast<uint32_t>(width), width,
                exists ? row_of(work, segment, given.batch(sequence.batch), note) : -1});
    if (const int lane = lane_index(); lane < kOwnRows) {
      notes.each[first_row + lane] = note;
      if (!Traits::kIsIndexer)
        sm80::start_copy(__cvta_generic_to_shared(&notes.stats[first_row + lane]),
                         work.stats + row_of(work, segment, sequence.batch, note), exists);
    }
    __syncwarp();
  }

  JF_DEVICE void settle(int first_row) {
    gather<kOwnRows>(query, first_row).settle();
    gather<kOwnRows>(d_output, first_row).settle();
  }
};

template <typename T, typename Traits, typename Products>
struct ListKeys {
  static constexpr int kOwnRows = Traits::kTile / Traits::kWarps;

  typename Products::template Tile<Traits::kLargerSize> tiles[1 + Traits::kHasValues];

  struct Notes {
    alignas(8) int positions[Traits::kTile];  // -1 for a row of zeros
    float d_scores[Traits::kIsIndexer ? Traits::kTile : 1];

    // Of the keys' and the values' gradients.
    JF_DEVICE int row(const ListBackwardWork& work, const ListSegment& segment, int index) const {
      const AttentionShape& shape = work.params.inputs.shape;
      const int first = segment.sequence.batch * shape.keys + segment.sequence.keys.start;
      return positions[index] < 0
                 ? -1
                 : (first + positions[index]) * shape.key_heads + segment.keys.head;
    }
  };

  JF_DEVICE auto& key() { return tiles[0]; }
  JF_DEVICE auto& value() { return tiles[Traits::kHasValues]; }

  // For a whole warp, whose lanes name its rows.
  JF_DEVICE void start_loading(const ListBackwardWork& work, const ListSegment& segment,
                               Notes& notes, int first_row, BlockRow own) {
    const AttentionInputs& inputs = work.params.inputs;
    const KeyLists& lists = work.params.lists;
    const int size = lists.block_keys.value<int>();
    const bool is_listed = lists.has(own.block) && own.within < size;
    const int listed = is_listed ? own.block * size + own.within : -1;
    const int position = segment.keys.seen.holds(listed, 1) ? listed : -1;
    const KeyPlace<T, Cache::kContiguous> place(inputs, segment.keys, position);
    gather<kOwnRows>(key(), first_row).start(place.template rows<false>(inputs, segment.keys));
    if constexpr (Traits::kHasValues)
      gather<kOwnRows>(value(), first_row).start(place.template rows<true>(inputs, segment.keys));
    if (const int lane = lane_index(); lane < kOwnRows)
      notes.positions[first_row + lane] = position;
    __syncwarp();
  }

  JF_DEVICE void settle(int first_row) {
    for (auto& tile : tiles) gather<kOwnRows>(tile, first_row).settle();
  }
};

}  // namespace jax_fused
