// A mask as the attention kernels read it: a class for each square tile, and bits for mixed ones.
#pragma once

#include "kernels/common/operand.h"

namespace jax_fused {

inline constexpr int kMapTile = 128;

enum class MapClass : uint8_t { kEmpty, kFull, kMixed };

JF_HOST_DEVICE MapClass class_of(bool any, bool all) {
  return all ? MapClass::kFull : any ? MapClass::kMixed : MapClass::kEmpty;
}

// The bits of a tile, in the order of a tensor-core fragment: word q of a row has, in bit c,
// column c / 2 * 8 + 2 * q + c % 2. One copy has queries for rows, and the other keys.
struct TileBits {
  uint32_t words[2][kMapTile][4];
};

// An axis of size 1 is broadcast, and gives one tile.
struct TileMapParams {
  const void* mask;  // [planes, queries, keys]
  DType dtype;
  int64_t planes;
  int queries;
  int keys;
  MapClass* classes;  // [planes, query tiles, key tiles]
  TileBits* bits;     // likewise; written only for mixed tiles
};

}  // namespace jax_fused
