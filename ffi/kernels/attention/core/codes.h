// Queries and keys in int8, and values in float8. With their codes,
//
//   a base-2 logit = query's unit * key's unit * (query's codes . key's codes) + query's offset
//   a value        = channel's unit * tile's unit * value's code + channel's mean
//
// A query's codes are those of scale * query * balance, and a key's those of (key - mean) /
// balance. The offset is scale * query . mean. jax_fused/_attention/smoothing.py chooses the means,
// the balance and the channels' units.
#pragma once

#include <cstring>

#include "kernels/attention/core/params.h"

namespace jax_fused {

inline constexpr int kCodeTile = 128;  // keys, and the most entries of a head

// A thread of a product has its columns in pairs, 8 apart, and a left factor of 8 bits wants four
// neighbours. So values and units lie in this order of their keys.
JF_HOST_DEVICE constexpr int place_of_key(int key) {
  return key / 16 * 16 + key % 8 / 2 * 4 + key / 8 % 2 * 2 + key % 2;
}

// From 1 to 2, for a sequence's tile of values. With one unit, entries that recur would have the
// same rounding error, which a long row's sum would gather. The first tile's is 1.
JF_HOST_DEVICE float unit_of_tile(uint32_t tile) {
  constexpr uint32_t kGoldenRatio = 2654435769;
  const uint32_t bits = 0x3f800000 | tile * kGoldenRatio >> 9;
  float unit;
  memcpy(&unit, &bits, sizeof(unit));
  return unit;
}

// These lie in memory just as in shared memory, so their rows have the TMA's swizzle. Keys beyond a
// length, and entries beyond a head's size, are zeros.
struct CodeRows {
  uint2 pieces[kCodeTile][kCodeTile / 8];

  JF_HOST_DEVICE uint2& eight_at(int row, int column) {
    return pieces[row][column / 8 ^ row % 8 * 2];
  }
};

struct KeyCodes : CodeRows {
  alignas(16) float units[kCodeTile];
  // Keys of like sizes share a unit, which spares a multiplication for each score. Otherwise 0.
  alignas(16) float shared_unit;
};

struct alignas(128) CodeTile {
  CodeRows values;  // with a row for each channel
  KeyCodes keys;
};

// The inputs keep the true heads, from which a spoilt row is made again.
struct QuantizedParams : AttentionParams {
  static constexpr int kQueryPlanes = 2;

  // These four are [batch, sequences or 1, key_heads, size].
  const float* key_means;
  const float* balances;
  const float* value_means;
  const float* value_units;

  int8_t* query_codes;   // [batch, heads, queries, code_size]
  float* query_factors;  // [batch, heads, planes, queries]: the units, then the offsets
  int code_size;         // a multiple of 16
  CodeTile* tiles;       // [batch, key_heads, slots]
  int slots;
};

// Of a head, in each of the four statistics.
template <typename Sequence>
JF_HOST_DEVICE int64_t statistics_row(const AttentionInputs& inputs, const Sequence& sequence,
                                      int key_head) {
  const int64_t plane = int64_t{sequence.batch} * greater(inputs.sequences, 1) + sequence.index;
  return plane * inputs.shape.key_heads + key_head;
}

}  // namespace jax_fused
