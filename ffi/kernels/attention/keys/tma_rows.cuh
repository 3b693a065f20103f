// Loads tiles of one head from an array in any RowLayout, with zeros beyond a length.
#pragma once

#include "kernels/attention/core/sequence.cuh"
#include "kernels/sm80/instructions.cuh"
#include "kernels/sm90/pipeline.cuh"
#include "kernels/sm90/tile.cuh"
#include "kernels/sm90/tma.cuh"

namespace jax_fused::hopper {

// Where a tile starts.
struct RowsPlace {
  int batch;
  int head;
  int row;    // within the sequence
  int start;  // of the sequence
  int length;
  int sequence = 0;    // among those packed
  int first_slab = 0;  // for a block that takes only a part of the columns

  static JF_DEVICE RowsPlace of_queries(const Sequence& sequence, int head, int query) {
    return {sequence.batch,     head,          query, sequence.queries.start,
            sequence.band.rows, sequence.index};
  }

  static JF_DEVICE RowsPlace of_keys(const Sequence& sequence, int key_head, int key) {
    return {sequence.batch,        key_head,      key, sequence.keys.start,
            sequence.band.columns, sequence.index};
  }
};

// The TMA fills with zeros only beyond a tensor's own bounds. So the map is of a window of one
// tile's rows, and has a last axis that slides this over the array. For a sequence's last tile the
// window ends with the sequence. What lies beyond a length is then never read, and may be NaN.
//
// The window can't slide to before the array. So a sequence that ends within the array's first
// window is copied without the TMA.
struct TmaRows {
  sm90::TensorMap map;
  const char* data;
  BroadcastIndex batch;
  RowLayout layout;
  int head_bytes;
  int window;
  int slabs;  // that hold some of a head. The others keep their zeros from `clear`.

  template <typename Tile>
  JF_DEVICE int bytes() const {
    return slabs * (Tile::kBytes / Tile::kSlabs);
  }

  // For `threads` threads, before the first load.
  template <typename Tile, int kStages>
  JF_DEVICE void clear(Tile (&tiles)[kStages], int thread, int threads) const {
    if constexpr (Tile::kSlabs > 1) {
      if (slabs == Tile::kSlabs) return;
      constexpr int kVectors = Tile::kBytes / sizeof(uint4);
#pragma unroll 1
      for (uint32_t i = thread; i < kStages * kVectors; i += threads)
        reinterpret_cast<uint4*>(tiles[i / kVectors].slabs)[i % kVectors] = {};
      sm90::fence_shared_proxies();
    }
  }

  template <typename Tile>
  JF_DEVICE void load(Tile& tile, const RowsPlace& place, sm90::Mbarrier& barrier) const {
#pragma unroll
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
      if (slab == 0 || slab < slabs)
        sm90::load_box(tile.slabs[slab], map, coordinates(place, slab), barrier);
    }
  }

  template <typename Slab>
  JF_DEVICE void load_slab(Slab& to, const RowsPlace& place, int slab,
                           sm90::Mbarrier& barrier) const {
    sm90::load_box(&to, map, coordinates(place, slab), barrier);
  }

  // Whether a tile needs `copy` in place of `load`.
  template <bool kBanded>
  JF_DEVICE bool needs_copy(const RowsPlace& place) const {
    return !kBanded && coordinates(place, 0).w < 0;
  }

  // For a whole warp. It fills `count` slabs, and returns once the tensor cores may read them.
  template <typename T, int kRows, int kColumns>
  JF_DEVICE void copy(sm90::SharedTile<T, kRows, kColumns>& tile, const RowsPlace& place,
                      int first_slab, int count) const {
    constexpr int kPieces = sm90::kSlabRowBytes / kVectorBytes, kDown = kWarpSize / kPieces;
    const uint32_t lane = lane_index(), piece = lane % kPieces;
#pragma unroll 1
    for (int slab = 0; slab < count; ++slab) {
      // Such a tile is a sequence's first, in the first batch entry, or lies beyond its end.
      int row = lane / kPieces;
      const int byte =
          (place.first_slab + first_slab + slab) * sm90::kSlabRowBytes + piece * kVectorBytes;
      const int live = byte < head_bytes && place.row == 0 ? place.length : 0;
      const char* from =
          data + int64_t{layout.row(0, place.start + row, place.head)} * head_bytes + byte;
#pragma unroll 2
      for (; row < kRows; row += kDown, from += int64_t{kDown} * layout.token_rows * head_bytes) {
        sm80::start_copy(
            sm90::shared_address(tile.slabs[slab][row]) + (piece ^ row % 8) * kVectorBytes, from,
            row < live);
      }
    }
    sm80::commit_copies();
    sm80::wait_copies<0>();
    sm90::fence_shared_proxies();
    __syncwarp();
  }

  // For a whole warp: copies a tile that needs it, and gives the bytes that are left to `load`.
  template <bool kBanded, typename Tile>
  JF_DEVICE int copy_or_count(Tile& tile, const RowsPlace& place) const {
    if (!needs_copy<kBanded>(place)) return bytes<Tile>();
    copy(tile, place, 0, slabs);
    return 0;
  }

  // For a whole warp: loads the next stage of a pipeline, once that is free. What `note` writes to
  // shared memory, given the stage, arrives with it.
  template <bool kBanded, typename Pipeline, typename Tile, int kStages, typename Note>
  JF_DEVICE void feed(Pipeline& pipeline, sm90::Cursor<kStages>& at, Tile (&tiles)[kStages],
                      const RowsPlace& place, Note note) const {
    pipeline.wait_empty(at);
    const int left = copy_or_count<kBanded>(tiles[at.stage()], place);
    if (sm90::elect_one()) {
      note(at.stage());
      sm90::Mbarrier& barrier = pipeline.expect(at, left);
      if (kBanded || left > 0) load(tiles[at.stage()], place, barrier);
    }
    at.advance();
  }

  template <bool kBanded, typename Pipeline, typename Tile, int kStages>
  JF_DEVICE void feed(Pipeline& pipeline, sm90::Cursor<kStages>& at, Tile (&tiles)[kStages],
                      const RowsPlace& place) const {
    feed<kBanded>(pipeline, at, tiles, place, [](int) {});
  }

  // For a whole warp: brings a tile into the L2 cache while its buffer is still in use.
  template <typename Tile>
  JF_DEVICE void prefetch(const RowsPlace& place) const {
    if (!sm90::elect_one()) return;
#pragma unroll
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
      if (slab == 0 || slab < slabs) sm90::prefetch_box(map, coordinates(place, slab));
    }
  }

 private:
  JF_DEVICE int4 coordinates(const RowsPlace& place, int slab) const {
    const int missing = greater(place.row + window - place.length, 0);
    return {(place.first_slab + slab) * sm90::kSlabColumns, missing, layout.slot(place.head),
            layout.token(batch(place.batch), place.start + place.row - missing)};
  }
};

}  // namespace jax_fused::hopper
