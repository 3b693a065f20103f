// Sums over the threads of the block that plans a step.
#pragma once

#include "kernels/common/fragment.cuh"

namespace jax_fused::serving {

// Replaces each of a thread's counts by the sum of the earlier threads' and of `carry`, which then
// takes in all.
template <int kCount>
JF_DEVICE void sum_before(int (&counts)[kCount], int (&carry)[kCount]) {
  __shared__ int of_warps[kCount][kWarpSize];
  const int warp = threadIdx.x / kWarpSize, lane = lane_index();
  const auto sum_up_to_lane = [&](int sum) {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int earlier = __shfl_up_sync(~0u, sum, distance);
      if (lane >= distance) sum += earlier;
    }
    return sum;
  };
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int sum = sum_up_to_lane(counts[i]);
    if (lane == kWarpSize - 1) of_warps[i][warp] = sum;
    counts[i] = carry[i] + sum - counts[i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int own = lane < blockDim.x / kWarpSize ? of_warps[i][lane] : 0;
    const int sum = sum_up_to_lane(own);
    counts[i] += __shfl_sync(~0u, sum - own, warp);
    carry[i] += __shfl_sync(~0u, sum, kWarpSize - 1);
  }
}

}  // namespace jax_fused::serving
