// The tiles and teams of the backward kernel over lists. `Sizes` is a HeadSizes.
#pragma once

#include "kernels/attention/core/head_sizes.h"

namespace jax_fused {

inline constexpr int kListSlabColumns = 64;  // of a gradient, that one product makes

// The scores of `top_keys`, if the pass is theirs.
enum class KeyScores { kNone, kPlain, kWithRelu };

template <typename Sizes, int kEntryBytes, bool kOnHopper, bool kHoldsKeys,
          KeyScores kOfIndexer = KeyScores::kNone>
struct ListBackwardTraits : Sizes {
  static constexpr bool kByKey = kHoldsKeys;
  static constexpr KeyScores kKeyScores = kOfIndexer;
  static constexpr bool kIsIndexer = kOfIndexer != KeyScores::kNone;
  // Only as a latent cache do wide keys and values fit beside 64 queries.
  static constexpr bool kIsLatent = kOnHopper && Sizes::kIsWide;
  static constexpr bool kHasValues = !kIsLatent && !kIsIndexer;  // of their own

  // The tiles of queries and of keys have the most rows that fit in shared memory.
  static constexpr int kRowBytes = Sizes::kLargerSize * kEntryBytes;
  static constexpr int kTile = kOnHopper                              ? 64
                               : kRowBytes <= 256 && kEntryBytes == 2 ? 64
                               : kRowBytes <= 512                     ? 32
                                                                      : 16;
  static constexpr int kQueries = kTile;
  static constexpr int kKeys = kTile;

  // A team of warps spans a tile's rows. The teams take the gradients' slabs in turn, and there are
  // enough of them for the held tile's gradient to fit in registers.
  static constexpr int kHeldSlabs =
      (Sizes::kHeadSize + kByKey * Sizes::kValueSize) / kListSlabColumns;
  static constexpr int kTeams = kHeldSlabs <= 4 ? 1 : kOnHopper || kHeldSlabs <= 8 ? 2 : 4;
  static constexpr int kTeamWarps = kTile / kWarpRows;
  static constexpr int kWarps = kTeams * kTeamWarps;
};

}  // namespace jax_fused
