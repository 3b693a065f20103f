// Visibility by the built-in options: the band, a mask's map, and segment ids.
#pragma once

#include "kernels/attention/core/sequence.cuh"
#include "kernels/attention/work/tile_steps.cuh"
#include "kernels/common/loads.cuh"

namespace jax_fused {

// A set of a thread's entries in a fragment: bit c of each of its two rows.
struct alignas(8) EntryMask {
  uint32_t rows[2];

  // Costs one instruction an entry.
  template <typename Fragment>
  JF_DEVICE void fill_others(Fragment& fragment, float fill) const {
    static_assert(Fragment::kPerRow <= 32);
#pragma unroll
    for (int i = 0; i < Fragment::kRows * Fragment::kPerRow; ++i) {
      const int r = i / Fragment::kPerRow, c = i % Fragment::kPerRow;
      if (!(rows[r] >> c & 1)) fragment.at(r, c) = fill;
    }
  }
};

class ArrayMask {
 public:
  static constexpr bool kHasRule = false;

  struct Head {};

  template <typename Job>
  JF_DEVICE explicit ArrayMask(const Job& job) : inputs_(job.params.inputs) {}

  JF_DEVICE Head describe(const Sequence&, int) const { return {}; }
  JF_DEVICE void prefetch(const Head&, const Sequence&, int, Span, Span, int) const {}

  // For a whole warp: fetches what hides the entries of a sequence of up to 64 into a cache.
  template <bool kTransposed>
  JF_DEVICE void touch(const Sequence& sequence, int head) const {
    const auto fetch = [](const void* first, int bytes) {
      const int own = lane_index() * 32;
      if (own < bytes) prefetch_to_l1(static_cast<const char*>(first) + own);
    };
    if (inputs_.mask_classes.data != nullptr) {
      const auto& rows =
          inputs_.mask_bits[map_index(sequence.batch, head, 0, 0)].words[kTransposed];
      fetch(rows, (kTransposed ? sequence.band.columns : sequence.band.rows) * sizeof(rows[0]));
    }
    if (inputs_.queries.segments.data != nullptr) {
      fetch(entries_of<int>(inputs_.queries.segments, sequence.batch, kMapTile),
            sequence.band.rows * sizeof(int));
      fetch(entries_of<int>(inputs_.keys.segments, sequence.batch, kMapTile),
            sequence.band.columns * sizeof(int));
    }
  }

  // Whether `classify` can say anything but kVisible.
  JF_DEVICE bool skips_tiles() const { return inputs_.has_map(); }

  // The TileClass of the kMapTile x kMapTile scores around (query, key). It ignores the band.
  JF_DEVICE int classify(const Sequence& sequence, int head, int query, int key) const {
    const int batch = sequence.batch;
    int tile_class = kVisible;
    if (inputs_.mask_classes.data != nullptr) {
      const MapClass kind = static_cast<const MapClass*>(
          inputs_.mask_classes.data)[map_index(batch, head, query, key)];
      if (kind == MapClass::kEmpty) return 0;
      if (kind == MapClass::kMixed) tile_class |= kMixedMask;
    }
    if (inputs_.queries.segments.data != nullptr) {
      const auto range = [&](const AttentionSide& side, int rows, int row) {
        return __ldg(entries_of<int2>(side.segment_ranges, batch, ceil_div(rows, kMapTile)) +
                     row / kMapTile);
      };
      const int2 a = range(inputs_.queries, inputs_.shape.queries, query);
      const int2 b = range(inputs_.keys, inputs_.shape.keys, key);
      if (a.y < b.x || b.y < a.x) return 0;
      if (a.x != a.y || b.x != b.y) tile_class |= kMixedSegments;
    }
    return tile_class;
  }

  // Fills the hidden entries. `is_edge` must hold if the tile's class has kMixedArrays, or if the
  // fragment crosses the band's edge.
  template <typename Fragment, bool kTransposed>
  JF_DEVICE void hide(Fragment& fragment, float fill, const Head&,
                      const TileOrigin<kTransposed>& at, int tile_class, bool is_edge) const {
    if (is_edge) visible_entries<Fragment>(at, tile_class).fill_others(fragment, fill);
  }

  // Of one entry within the band.
  JF_DEVICE bool sees(const Head&, const TileOrigin<false>& at) const {
    const int batch = at.sequence.batch;
    if (inputs_.queries.segments.data != nullptr &&
        __ldg(segments(inputs_.queries, inputs_.shape.queries, batch) + at.query()) !=
            __ldg(segments(inputs_.keys, inputs_.shape.keys, batch) + at.key()))
      return false;
    if (inputs_.mask_classes.data == nullptr) return true;
    const int64_t tile = map_index(batch, at.head, at.query(), at.key());
    const MapClass kind = static_cast<const MapClass*>(inputs_.mask_classes.data)[tile];
    if (kind != MapClass::kMixed) return kind == MapClass::kFull;
    const uint32_t column = at.key() % kMapTile;
    const uint32_t* words = inputs_.mask_bits[tile].words[0][at.query() % kMapTile];
    return __ldg(words + column % 8 / 2) >> (column / 8 * 2 + column % 2) & 1;
  }

 private:
  static JF_DEVICE const int* segments(const AttentionSide& side, int rows, int batch) {
    return entries_of<int>(side.segments, batch, round_up(rows, kMapTile));
  }

  JF_DEVICE int64_t map_index(int batch, int head, int query, int key) const {
    const RowsOperand& classes = inputs_.mask_classes;
    const int across = classes.key_stride ? ceil_div(inputs_.shape.keys, kMapTile) : 1;
    return int64_t{classes.row(batch, inputs_.mask_heads.quotient(head), query / kMapTile)} *
               across +
           key / kMapTile * classes.key_stride;
  }

  template <typename Fragment, bool kTransposed>
  JF_DEVICE EntryMask visible_entries(const TileOrigin<kTransposed>& at, int tile_class) const {
    const int batch = at.sequence.batch;
    EntryMask visible = {~0u, ~0u};
    if (tile_class & kMixedMask) {
      const TileBits& bits = inputs_.mask_bits[map_index(batch, at.head, at.query(), at.key())];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const uint32_t* words = bits.words[kTransposed][at.row % kMapTile + Fragment::row(r)];
        visible.rows[r] = __ldg(words + Fragment::column(0) / 2) >> at.column % kMapTile / 4;
      }
    }
    if (tile_class & kMixedSegments) {
      const int* of_queries = segments(inputs_.queries, inputs_.shape.queries, batch);
      const int* of_keys = segments(inputs_.keys, inputs_.shape.keys, batch);
      const int* of_rows = (kTransposed ? of_keys : of_queries) + at.row;
      const int* of_columns =
          (kTransposed ? of_queries : of_keys) + at.column + Fragment::column(0);
      const int own[2] = {__ldg(of_rows + Fragment::row(0)), __ldg(of_rows + Fragment::row(1))};
      in_runs<Fragment::kPerRow / 2, kTransposed ? 4 : 8>([&](int pair) {
        const int c = 2 * pair;
        const int2 ids = __ldg(reinterpret_cast<const int2*>(of_columns + 4 * c));
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          if (ids.x != own[r]) visible.rows[r] &= ~(1u << c);
          if (ids.y != own[r]) visible.rows[r] &= ~(2u << c);
        }
      });
    }
    const Band band = kTransposed ? at.sequence.band.transposed() : at.sequence.band;
    const auto before = [&](int limit) -> uint32_t {
      const int ahead = clamped(limit - at.column - Fragment::column(0), 0, 4 * Fragment::kPerRow);
      return (uint64_t{1} << (ahead / 8 * 2 + lesser(ahead % 8, 2))) - 1;
    };
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Span seen = band.seen_by_any(at.row + Fragment::row(r), 1);
      visible.rows[r] &= before(seen.end) & ~before(seen.begin);
    }
    return visible;
  }

  const AttentionInputs& inputs_;
};

// For a kernel that takes an entry at a time, and is known to have neither a mask nor segments.
struct BandMask : ArrayMask {
  using ArrayMask::ArrayMask;

  JF_DEVICE bool skips_tiles() const { return false; }
  JF_DEVICE bool sees(const Head&, const TileOrigin<false>&) const { return true; }
};

}  // namespace jax_fused
