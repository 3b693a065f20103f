// What lets index maths compile for the host as well, where it can be tested.
#pragma once

#ifdef __CUDACC__
#define JF_HOST_DEVICE __host__ __device__ __forceinline__
#define JF_DEVICE __device__ __forceinline__
#else
#define JF_HOST_DEVICE inline
#endif

namespace jax_fused {

inline constexpr int kWarpSize = 32;
inline constexpr int kWarpRows = 16;  // of one warp's part of a tensor-core product

template <typename T>
JF_HOST_DEVICE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
JF_HOST_DEVICE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <typename T>
JF_HOST_DEVICE constexpr T clamped(T x, T low, T high) {
  return lesser(greater(x, low), high);
}

// For a >= 0 and b > 0.
template <typename T, typename U>
JF_HOST_DEVICE constexpr T ceil_div(T a, U b) {
  return (a + b - 1) / b;
}

template <typename T, typename U>
JF_HOST_DEVICE constexpr T round_up(T a, U multiple) {
  return ceil_div(a, multiple) * multiple;
}

// The threads that share a row work in teams: the largest aligned parts of a warp that divide them.
JF_HOST_DEVICE constexpr int team_lanes(int threads) {
  return lesser(threads & -threads, kWarpSize);
}

}  // namespace jax_fused
