// Converts float8: E4M3, with NaN but no infinity. Half precision holds each value exactly.
#pragma once

#include "kernels/common/pack.cuh"

namespace jax_fused {

inline constexpr float kLargestFloat8 = 448;

// Rounds to the nearest finite entries, on a GPU that has the instruction.
JF_DEVICE uint32_t four_as_float8(float first, float second, float third, float fourth) {
  uint32_t word;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; "
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
      : "=r"(word)
      : "f"(first), "f"(second), "f"(third), "f"(fourth));
  return word;
}

// Two entries, from the low or the high half of a word.
template <bool kHigh>
JF_DEVICE uint32_t float8_pair_as_f16(uint32_t word) {
  uint32_t pair;
#if __CUDA_ARCH__ >= 890
  uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(halves[kHigh]));
#else
  // The bits, put in the places of float16's, are 2^-8 of the value, even if it is subnormal. Only
  // NaN's carry into the exponent's top bit, and with that bit they are NaN in float16 too.
  const uint32_t spread = __byte_perm(word, 0, kHigh ? 0x3424 : 0x1404);
  const uint32_t magnitudes = spread >> 1 & 0x3f803f80;
  pair = (spread & 0x80008000) | magnitudes | ((magnitudes + 0x00800080) & 0x40004000);
  asm("mul.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x5c005c00));
#endif
  return pair;
}

// In the place of a pair of factors.
struct Unscaled {};

template <bool kHigh>
JF_DEVICE float2 float8_pair(uint32_t word) {
  float2 pair;
  asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
      : "=f"(pair.x), "=f"(pair.y)
      : "r"(float8_pair_as_f16<kHigh>(word)));
  return pair;
}

template <typename T, bool kHigh>
JF_DEVICE uint32_t widened_pair(uint32_t word, Unscaled) {
  if constexpr (std::is_same_v<T, f16>) return float8_pair_as_f16<kHigh>(word);
  // There is nothing to round, and a permutation is faster than a conversion.
  const float2 pair = float8_pair<kHigh>(word);
  return __byte_perm(__float_as_uint(pair.x), __float_as_uint(pair.y), 0x7632);
}

template <typename T, bool kHigh>
JF_DEVICE uint32_t widened_pair(uint32_t word, float2 factors) {
  const float2 pair = float8_pair<kHigh>(word);
  return Pack<T, 2>::pair(pair.x * factors.x, pair.y * factors.y);
}

// Two queries' entries in the type of their products with float8.
template <typename T, typename Input>
JF_DEVICE uint32_t as_product_type(uint32_t word) {
  if constexpr (std::is_same_v<T, Input>) return word;
  const float2 pair = Pack<Input, 2>::widened(word);
  return Pack<T, 2>::pair(pair.x, pair.y);
}

// Eight entries as float16 or bfloat16. Both pairs of a word take that word's factors.
template <typename T, typename Factors = Unscaled>
JF_DEVICE uint4 widened(uint32_t first, uint32_t second, Factors of_first = {},
                        Factors of_second = {}) {
  return {widened_pair<T, false>(first, of_first), widened_pair<T, true>(first, of_first),
          widened_pair<T, false>(second, of_second), widened_pair<T, true>(second, of_second)};
}

}  // namespace jax_fused
