// The operations of a generated rule, with XLA's results for every argument: integers wrap, a
// division by zero doesn't trap, and a maximum keeps NaN. It compiles for the host too, for tests.
//
// No sum or product here is left for the compiler to fuse, since both passes must round alike.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include "kernels/common/host_device.h"

namespace jax_fused::rule {

#ifdef __CUDA_ARCH__
#define JF_ON_GPU(device, host) device
#else
#define JF_ON_GPU(device, host) host
#endif

template <typename To, typename From>
JF_HOST_DEVICE To bitcast(From x) {
  To y;
  memcpy(&y, &x, sizeof(To));
  return y;
}

template <typename T>
using Unsigned = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

template <typename T>
inline constexpr Unsigned<T> kBits = 8 * sizeof(T);

// The bits of x, with none above its own width.
template <typename T>
JF_HOST_DEVICE Unsigned<T> bits_of(T x) {
  return static_cast<Unsigned<T>>(x) & ~Unsigned<T>{0} >> (kBits<Unsigned<T>> - kBits<T>);
}

JF_HOST_DEVICE float add(float a, float b) { return JF_ON_GPU(__fadd_rn(a, b), a + b); }
JF_HOST_DEVICE float sub(float a, float b) { return JF_ON_GPU(__fsub_rn(a, b), a - b); }
JF_HOST_DEVICE float mul(float a, float b) { return JF_ON_GPU(__fmul_rn(a, b), a * b); }
JF_HOST_DEVICE double add(double a, double b) { return JF_ON_GPU(__dadd_rn(a, b), a + b); }
JF_HOST_DEVICE double sub(double a, double b) { return JF_ON_GPU(__dsub_rn(a, b), a - b); }
JF_HOST_DEVICE double mul(double a, double b) { return JF_ON_GPU(__dmul_rn(a, b), a * b); }

template <typename T>
JF_HOST_DEVICE T add(T a, T b) {
  return static_cast<Unsigned<T>>(a) + static_cast<Unsigned<T>>(b);
}

template <typename T>
JF_HOST_DEVICE T sub(T a, T b) {
  return static_cast<Unsigned<T>>(a) - static_cast<Unsigned<T>>(b);
}

template <typename T>
JF_HOST_DEVICE T mul(T a, T b) {
  return static_cast<Unsigned<T>>(a) * static_cast<Unsigned<T>>(b);
}

template <typename T>
JF_HOST_DEVICE T neg(T x) {
  if constexpr (std::is_integral_v<T>) return sub<T>(0, x);
  return -x;
}

template <typename T>
JF_HOST_DEVICE T abs(T x) {
  if constexpr (std::is_integral_v<T>) {
    return x < 0 ? neg(x) : x;
  } else {
    return sizeof(T) == 4 ? fabsf(x) : fabs(x);
  }
}

template <typename T>
JF_HOST_DEVICE T sign(T x) {
  return x > 0 ? 1 : x < 0 ? -1 : x;
}

template <typename T>
JF_HOST_DEVICE bool is_minus_one(T x) {
  return T(-1) < 0 && x == T(-1);
}

template <typename T>
JF_HOST_DEVICE T div(T a, T b) {
  if constexpr (std::is_integral_v<T>) return b == 0 ? T(-1) : is_minus_one(b) ? neg(a) : T(a / b);
  return a / b;
}

template <typename T>
JF_HOST_DEVICE T rem(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    return b == 0 ? a : is_minus_one(b) ? T(0) : T(a % b);
  } else if constexpr (sizeof(T) == 4) {
    return fmodf(a, b);
  } else {
    return fmod(a, b);
  }
}

template <typename T>
JF_HOST_DEVICE T max(T a, T b) {
  return a > b || a != a ? a : b;
}

template <typename T>
JF_HOST_DEVICE T min(T a, T b) {
  return a < b || a != a ? a : b;
}

#ifdef __CUDA_ARCH__
JF_DEVICE float max(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

JF_DEVICE float min(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

template <typename T>
JF_HOST_DEVICE T clamp(T low, T x, T high) {
  return min(max(x, low), high);
}

template <typename T>
JF_HOST_DEVICE T shift_left(T x, T by) {
  return bits_of(by) < kBits<T> ? bits_of(x) << by : 0;
}

template <typename T>
JF_HOST_DEVICE T shift_right_logical(T x, T by) {
  return bits_of(by) < kBits<T> ? bits_of(x) >> by : 0;
}

template <typename T>
JF_HOST_DEVICE T shift_right_arithmetic(T x, T by) {
  using Signed = std::conditional_t<sizeof(T) == 8, int64_t, int32_t>;
  constexpr int kAbove = kBits<Signed> - kBits<T>;
  return static_cast<Signed>(bits_of(x) << kAbove) >> kAbove >> lesser(bits_of(by), kBits<T> - 1);
}

template <typename T>
JF_HOST_DEVICE T population_count(T x) {
  return JF_ON_GPU(__popcll, __builtin_popcountll)(bits_of(x));
}

template <typename T>
JF_HOST_DEVICE T clz(T x) {
  return x == 0 ? kBits<T> : JF_ON_GPU(__clzll, __builtin_clzll)(bits_of(x)) - (64 - kBits<T>);
}

template <typename T>
JF_HOST_DEVICE bool is_finite(T x) {
  return abs(x) < std::numeric_limits<T>::infinity();
}

// A float is cut towards zero and saturates, and NaN becomes 0.
template <typename To, typename From>
JF_HOST_DEVICE To convert(From x) {
  if constexpr (std::is_integral_v<To> && !std::is_integral_v<From> && !std::is_same_v<To, bool>) {
    constexpr To kLeast = std::numeric_limits<To>::min(), kMost = std::numeric_limits<To>::max();
    return x != x ? 0 : x <= From(kLeast) ? kLeast : x >= From(kMost) ? kMost : static_cast<To>(x);
  }
  return static_cast<To>(x);
}

// Half-precision values are held as floats, and rounded after each operation.
JF_HOST_DEVICE float round_to_bfloat16(float x) {
  const uint32_t bits = bitcast<uint32_t>(x);
  return x != x ? x : bitcast<float>((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}

JF_HOST_DEVICE float round_to_float16(float x) {
#ifdef __CUDA_ARCH__
  asm("{ .reg .b16 h; cvt.rn.f16.f32 h, %0; cvt.f32.f16 %0, h; }" : "+f"(x));
  return x;
#else
  return static_cast<_Float16>(x);
#endif
}

template <typename T>
JF_HOST_DEVICE T logistic(T x) {
  return 1 / (1 + (sizeof(T) == 4 ? expf(-x) : exp(-x)));
}

template <typename T>
JF_HOST_DEVICE T rsqrt(T x) {
  return 1 / (sizeof(T) == 4 ? sqrtf(x) : sqrt(x));
}

// These take one or two instructions of the special-function unit, and are good to a few units in
// the last place of 1. They serve values that only the logit depends on, and no index or condition.
namespace fast {

#ifdef __CUDA_ARCH__
#define JF_APPROXIMATE(name, instruction, exact) \
  JF_DEVICE float name(float x) {                \
    asm(instruction " %0, %0;" : "+f"(x));       \
    return x;                                    \
  }
#else
#define JF_APPROXIMATE(name, instruction, exact) \
  inline float name(float x) { return exact; }
#endif
JF_APPROXIMATE(reciprocal, "rcp.approx.ftz.f32", 1 / x)
JF_APPROXIMATE(exp2, "ex2.approx.ftz.f32", exp2f(x))
JF_APPROXIMATE(log2, "lg2.approx.ftz.f32", log2f(x))
JF_APPROXIMATE(sqrt, "sqrt.approx.ftz.f32", sqrtf(x))
JF_APPROXIMATE(rsqrt, "rsqrt.approx.ftz.f32", 1 / sqrtf(x))
JF_APPROXIMATE(reduced_sin, "sin.approx.ftz.f32", sinf(x))
JF_APPROXIMATE(reduced_cos, "cos.approx.ftz.f32", cosf(x))
// This one is good only to 2^-11 of its value, which suits bfloat16.
JF_APPROXIMATE(rough_tanh, "tanh.approx.f32", tanhf(x))
#undef JF_APPROXIMATE

JF_HOST_DEVICE float div(float a, float b) { return mul(a, reciprocal(b)); }
JF_HOST_DEVICE float exp(float x) { return exp2(mul(x, 1.44269504f)); }
JF_HOST_DEVICE float log(float x) { return mul(log2(x), 0.693147181f); }
JF_HOST_DEVICE float logistic(float x) { return reciprocal(add(1.f, exp(-x))); }

// Near 0 the quotient would lose its digits, so a series takes over there.
JF_HOST_DEVICE float tanh(float x) {
  const float square = mul(x, x);
  const float series = fmaf(mul(x, square), fmaf(square, 2.f / 15, -1.f / 3), x);
  return square < 0.01f ? series : fmaf(-2.f, reciprocal(add(1.f, exp2(mul(x, 2.88539008f)))), 1.f);
}

// The angle in [-pi, pi], with 2 pi in two parts so that many turns cost no digits.
JF_HOST_DEVICE float reduced(float x) {
  const float turns = rintf(mul(x, 0.159154943f));
  return fmaf(turns, 1.74845560e-7f, fmaf(turns, -6.28318548f, x));
}

JF_HOST_DEVICE float sin(float x) { return reduced_sin(reduced(x)); }
JF_HOST_DEVICE float cos(float x) { return reduced_cos(reduced(x)); }

}  // namespace fast

#undef JF_ON_GPU

}  // namespace jax_fused::rule
