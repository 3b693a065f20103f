// The tiles and stages of the portable kernels. `Sizes` is a HeadSizes.
#pragma once

#include "kernels/attention/core/head_sizes.h"

namespace jax_fused::portable {

// The columns that a block keeps on chip. Wide heads have more, which it reads where they lie.
template <typename Sizes>
struct OwnColumns : Sizes {
  static constexpr int kOwnHeadSize = lesser(Sizes::kHeadSize, kPartColumns);
  static constexpr int kOwnValueSize = lesser(Sizes::kValueSize, kPartColumns);
};

template <typename Sizes, int kEntryBytes>
struct ForwardTraits : OwnColumns<Sizes> {
  static constexpr int kRowBytes = lesser(Sizes::kLargerSize, kPartColumns) * kEntryBytes;
  static constexpr int kWarps = 4;
  // Two parts of 16 rows a warp halve the reads of shared memory, if their output fits in
  // registers.
  static constexpr int kParts = Sizes::kLargerSize <= 128 ? 2 : 1;
  static constexpr int kColumnParts = 1;
  static constexpr int kQueries = kWarps * kParts * kWarpRows;
  static constexpr int kKeys = lesser(64, 16384 / kRowBytes);
};

// Many items have few rows, so a warp has one part. A wide head is all in shared memory, and two
// warps share each part's columns.
template <typename Sizes, int kEntryBytes>
struct ServingTraits : Sizes {
  static constexpr int kOwnHeadSize = Sizes::kHeadSize;
  static constexpr int kOwnValueSize = Sizes::kValueSize;
  static constexpr int kWarps = 4;
  static constexpr int kParts = 1;
  static constexpr int kColumnParts = Sizes::kIsWide ? 2 : 1;
  static constexpr int kQueries = kWarps / kColumnParts * kWarpRows;
  static constexpr int kKeys = clamped(16384 / (Sizes::kLargerSize * kEntryBytes), 16, 64);
  static constexpr int kResidentBlocks = 2;
};

template <typename Sizes, int kEntryBytes>
struct DecodeTraits : Sizes {
  static constexpr int kRowBytes = Sizes::kLargerSize * kEntryBytes;
  static constexpr int kQueries = kWarpRows;
  static constexpr int kKeys = 16384 / kRowBytes;
  static constexpr int kWarps = lesser(kKeys / kWarpRows, 4);
  // The widest queries don't fit in registers beside their output. They take a stage's room.
  static constexpr bool kHoldsQueries = Sizes::kLargerSize < 256;
  static constexpr int kStages = kHoldsQueries ? 3 : 2;
};

// A list has few steps, so a block spends much of its time in starting and finishing. With a stage
// less, a third block fits on a multiprocessor and loads meanwhile.
template <typename Sizes, int kEntryBytes>
struct ListDecodeTraits : DecodeTraits<Sizes, kEntryBytes> {
  static constexpr int kStages = 2;
};

// A warp holds the values of 16 keys, and their dK and dV in some or all columns. Warps that share
// keys each form the same scores.
template <typename Sizes, int kEntryBytes>
struct BackwardTraits : OwnColumns<Sizes> {
  static constexpr int kRowBytes = lesser(Sizes::kLargerSize, kPartColumns) * kEntryBytes;
  static constexpr int kKeys = lesser(128, 32768 / kRowBytes);
  static constexpr int kQueries = greater(16, 8192 / kRowBytes);
  static constexpr int kKeyWarps = kKeys / kWarpRows;
  static constexpr int kWarps = Sizes::kLargerSize <= 128 ? kKeyWarps : 8;
  static constexpr int kColumnParts = kWarps / kKeyWarps;
  // A second buffer of dS spares a barrier, where it fits.
  static constexpr int kExchanges = kRowBytes < 1024 ? 2 : 1;
  // A step is described one ahead, and is needed until its dQ is added.
  static constexpr int kDescriptions = 4;

  // Each warp makes 16 rows of a query tile's dQ, in some of the columns.
  static constexpr int kDqRowParts = kQueries / kWarpRows;
  static constexpr int kDqGroupWarps = 1;
  static constexpr int kDqColumns = OwnColumns<Sizes>::kOwnHeadSize * kDqRowParts / kWarps;
  static JF_HOST_DEVICE int dq_row(int warp) { return warp % kDqRowParts * kWarpRows; }
  static JF_HOST_DEVICE int dq_column(int warp) { return warp / kDqRowParts * kDqColumns; }
};

// A warp holds 16 rows of the output and of its tangent, in at most 128 columns. Warps that share
// rows each form the same scores. The tiles are the largest that fit in shared memory.
template <typename Sizes, int kEntryBytes>
struct TangentTraits : Sizes {
  static constexpr int kRowBytes = Sizes::kLargerSize * kEntryBytes;
  static constexpr int kQueries = kRowBytes <= 512 ? 64 : 16;
  static constexpr int kKeys = greater(16, 8192 / kRowBytes);
  static constexpr int kColumns = lesser(Sizes::kValueSize, 128);
  static constexpr int kRowWarps = kQueries / kWarpRows;
  static constexpr int kWarps = kRowWarps * Sizes::kValueSize / kColumns;
};

}  // namespace jax_fused::portable
