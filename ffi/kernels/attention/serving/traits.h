// The tiles of the serving kernels. `Sizes` is a HeadSizes.
//
// Heads over 256 are wide: their output fits in registers only in two halves of its columns.
#pragma once

#include "kernels/attention/core/head_sizes.h"
#include "kernels/attention/work/step.h"

namespace jax_fused {
namespace serving {

template <typename Sizes>
struct Columns : Sizes {
  static constexpr int kColumnParts = Sizes::kIsWide ? 2 : 1;
  static constexpr int kOwnColumns = Sizes::kValueSize / kColumnParts;
};

}  // namespace serving

namespace hopper {

template <typename Sizes>
struct ServingTraits : serving::Columns<Sizes> {
  static constexpr int kRows = 128 / serving::Columns<Sizes>::kColumnParts;
  static constexpr int kKeys = Sizes::kLargerSize <= 128 ? 128 : 64;
  static constexpr int kResidentBlocks = 1;
  // A slot holds a step's keys or its values. There are as many as fit beside the queries.
  static constexpr int kSlots = lesser((224 * 1024 / 2 / Sizes::kLargerSize - kRows) / kKeys, 8);
  // Float8 is widened so many slots after it was asked for. That leaves two slots to the consumers,
  // and two that are widened meanwhile.
  static constexpr int kWideningLag = greater(kSlots - 4, 0);
  static constexpr int kWarpKeys = kKeys / 4;  // that each of the producer's warps loads
  static constexpr int kProducerRegisters = 72;
};

}  // namespace hopper

namespace portable {

template <typename Sizes, int kEntryBytes>
struct ServingTraits : serving::Columns<Sizes> {
  static constexpr int kWarps = 4;
  static constexpr int kRows = kWarps / serving::Columns<Sizes>::kColumnParts * kWarpRows;
  static constexpr int kKeys = clamped(16384 / (Sizes::kLargerSize * kEntryBytes), 16, 64);
  static constexpr int kResidentBlocks = 2;
};

}  // namespace portable
}  // namespace jax_fused
