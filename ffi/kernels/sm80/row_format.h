// How rows whose width is known only at run time lie in shared memory.
#pragma once

#include "kernels/common/index.h"

namespace jax_fused::sm80 {

// What the smallest of the supported GPUs gives a block.
inline constexpr int kMaxSharedBytes = 99 * 1024;

inline constexpr int kPieceBytes = 16;
inline constexpr int kStepBytes = 32;  // of the terms of one tensor-core product

// Rows are filled up to whole steps. An odd number of pieces apart, eight rows share no bank.
JF_HOST_DEVICE constexpr int pitch_of(int row_bytes) {
  return round_up(row_bytes, kStepBytes) + kPieceBytes;
}

struct RowFormat {
  // One warp copies at least a row at a time.
  static constexpr int kMaxBytes = kWarpSize * kPieceBytes;

  int bytes;
  int pitch;
  int steps;
  Divisor pieces;
  int rows_at_once;  // that a block's threads copy

  RowFormat() = default;

  RowFormat(int row_bytes, int threads)
      : bytes(row_bytes),
        pitch(pitch_of(row_bytes)),
        steps(ceil_div(row_bytes, kStepBytes)),
        pieces(2 * steps),
        rows_at_once(threads / (2 * steps)) {}
};

}  // namespace jax_fused::sm80
