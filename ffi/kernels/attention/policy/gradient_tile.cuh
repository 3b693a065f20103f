// What the backward pass tells a policy about one fragment of scores.
#pragma once

#include "kernels/attention/sequence.cuh"
#include "kernels/common/fragment.cuh"

namespace jax_fused {

enum class Pass { kForward, kBackward };

// The fragment is transposed: its rows are keys and its columns queries. The arrays have an entry
// for each column.
struct GradientTile {
  const AttentionBackwardParams& params;
  TileOrigin<true> at;
  int tile_class;
  bool is_edge;
  bool adds_gradients;         // false in a warp that repeats another's scores
  const float* lse;            // in base 2, and +inf for a query with no weights
  const float* delta;          // rowsum(O * dO) - dLSE
  const float* top;            // with a split log-sum-exp, the part that isn't in `lse`
  bool is_top_shared = false;  // It lies in global memory otherwise.
};

// For products that have ended already.
struct FinishedProducts {
  JF_DEVICE void wait_for_scores() const {}
  JF_DEVICE void wait_for_both() const {}
};

// Calls visit(r, c, term) for each entry of a Fragment, with the term of its query.
template <typename Fragment, int kRun = 16, typename Visit>
JF_DEVICE void by_query(const float* terms, Visit visit) {
  const float* own = terms + Fragment::column(0);
  in_runs<Fragment::kPerRow / 2, kRun / 2>([&](int pair) {
    const float2 both = *reinterpret_cast<const float2*>(own + 8 * pair);
#pragma unroll
    for (int i = 0; i < 4; ++i) visit(i / 2, 2 * pair + i % 2, i % 2 ? both.y : both.x);
  });
}

// The sum over each aligned group of `kLanes` lanes.
template <int kLanes>
JF_DEVICE float sum_across(float sum) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) sum += __shfl_xor_sync(~0u, sum, step);
  return sum;
}

// An atomic addition under a predicate, where `if` would cost a branch for each entry.
JF_DEVICE void add_if(bool condition, float* sum, float term) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p red.relaxed.gpu.global.add.f32 [%0], %1; }" ::"l"(
          sum),
      "f"(term), "r"(int{condition})
      : "memory");
}

}  // namespace jax_fused
