// The sums of a tensor-core product, as the threads hold them in registers.
#pragma once

#include <cstdint>

#include "kernels/common/host_device.h"

namespace jax_fused {

// Tells the compiler that all lanes agree on a value, so that it can use the uniform registers.
JF_DEVICE int uniform(int value) { return __shfl_sync(~0u, value, 0); }

// Reads the thread's index anew each time. Given threadIdx.x, the compiler would compute all that
// depends on it before a main loop, and keep it in registers that the loop needs.
JF_DEVICE uint32_t thread_index() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

JF_DEVICE int lane_index() { return thread_index() % kWarpSize; }

// These two combine a value over the four lanes that share a row of Sums.
JF_DEVICE float sum_of_row(float value) {
  value += __shfl_xor_sync(~0u, value, 1);
  return value + __shfl_xor_sync(~0u, value, 2);
}

JF_DEVICE float greatest_of_row(float value) {
  value = fmaxf(value, __shfl_xor_sync(~0u, value, 1));
  return fmaxf(value, __shfl_xor_sync(~0u, value, 2));
}

// Sums kCount values over the kCount lanes that lie `kLaneStep` apart, and gives lane n of them
// the sum of value n. Each round halves the values that a lane keeps.
template <int kLaneStep, int kCount>
JF_DEVICE float reduce_scatter(float (&values)[kCount]) {
  const int lane = lane_index();
#pragma unroll
  for (int half = kCount / 2; half > 0; half /= 2) {
    const bool is_upper = lane & half * kLaneStep;
#pragma unroll
    for (int i = 0; i < half; ++i) {
      const float sent = is_upper ? values[i] : values[i + half];
      values[i] =
          (is_upper ? values[i + half] : values[i]) + __shfl_xor_sync(~0u, sent, half * kLaneStep);
    }
  }
  return values[0];
}

// The block's dynamic shared memory.
template <typename Shared>
JF_DEVICE Shared& shared_storage() {
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  return *reinterpret_cast<Shared*>(shared_bytes);
}

// The entry point of a kernel whose warps all start alike.
template <typename Kernel>
__global__ void __launch_bounds__(Kernel::kWarps* kWarpSize, 1)
    run_block(const __grid_constant__ typename Kernel::Job job) {
  Kernel(job).run();
}

// The sums of kGroupWarps warps, with 16 rows each. A thread has two rows, and two of every eight
// columns.
template <int kColumns, int kGroupWarps = 1>
struct Sums {
  static constexpr int kWarps = kGroupWarps;
  static constexpr int kRows = 2;
  static constexpr int kPerRow = kColumns / 4;

  float values[2 * kPerRow];

  static JF_DEVICE int first_row_of_warp() {
    return kWarps == 1 ? 0 : thread_index() / kWarpSize % kWarps * kWarpRows;
  }
  static JF_DEVICE int row(int r) { return first_row_of_warp() + lane_index() / 4 + 8 * r; }
  static JF_DEVICE int column(int c) { return c / 2 * 8 + lane_index() % 4 * 2 + c % 2; }
  static JF_DEVICE constexpr int ahead(int c) { return c / 2 * 8 + c % 2; }  // of column(0)

  JF_DEVICE float& at(int r, int c) { return values[c / 2 * 4 + 2 * r + c % 2]; }
  JF_DEVICE float at(int r, int c) const { return values[c / 2 * 4 + 2 * r + c % 2]; }

  template <typename Visit>
  JF_DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < 2 * kPerRow; ++i) visit(values[i], i / 2 % 2, i / 4 * 2 + i % 2);
  }

  // Keeps the compiler from moving uses of the values across this point.
  JF_DEVICE void pin() {
#pragma unroll
    for (int i = 0; i < 2 * kPerRow; ++i) asm volatile("" : "+f"(values[i])::"memory");
  }
};

}  // namespace jax_fused
