// The norm and the rotation of heads, and their gradients.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/common/operand.h"

namespace jax_fused::norm_rope {

// A head's lanes lie in one block, and each takes two pieces of it.
inline constexpr int kMaxLanes = 512;
// This keeps the numbers of heads within int32.
inline constexpr int64_t kMaxHeads = 1 << 29;

// The entries of a piece: the most that keep every access aligned.
inline int piece_width(int entry_bytes, int64_t size, int64_t pairs) {
  const auto divides = [&](int width) { return size % width == 0 && pairs % width == 0; };
  if (entry_bytes == 2 && divides(8)) return 8;
  return entry_bytes <= 4 && divides(4) ? 4 : 1;
}

// 0 if the head is too large.
inline int count_lanes(int entry_bytes, int64_t size, int64_t pairs) {
  const int64_t needed = ceil_div(size, 2 * piece_width(entry_bytes, size, pairs));
  int lanes = 1;
  while (lanes < needed && lanes < kMaxLanes) lanes *= 2;
  return lanes < needed ? 0 : lanes;
}

// `x` is [batch, tokens, groups, members, size]. A group's first `queries` members take the first
// weights, and its next `keys` the second. Those are its own members; the others are passed over.
struct Params {
  int batch;
  int tokens;
  int groups;
  int members;
  int queries;
  int keys;
  int size;
  int pairs;  // that turn; 0 without a rotation
  int runs;   // The threads of a head take its tokens in so many interleaved runs.
  bool is_interleaved;
  double epsilon;
  BatchOperand x;
  // These have the type of the arithmetic, and may be null.
  BatchOperand cos;  // [batch, tokens, pairs]
  BatchOperand sin;
  BatchOperand weights[2];  // [batch, 1, size], or with a row for each of their heads
  bool is_by_head[2];

  // Forward, this has only the own members. Backward it is shaped like `x`: it comes with the
  // results' gradient, and that of `x` takes its place.
  void* out;
  void* d_weights;  // [batch, runs, groups, own members / sharers, size]; may be null
  int sharers;      // the neighbouring heads, in one warp and with one row of weights, of each sum
};

cudaError_t launch_forward(const Params& params, cudaStream_t stream);
cudaError_t launch_backward(const Params& params, cudaStream_t stream);

}  // namespace jax_fused::norm_rope
