// Interval arithmetic, by which a generated mask classifies a whole tile at once.
//
// An interval holds every value that an expression takes in the tile. One that is too wide only
// costs time, so anything doubtful, such as an overflow or a NaN, gives `unknown`. Doubles hold all
// 32-bit values exactly. Booleans are 0 and 1.
#pragma once

#include "kernels/attention/policy/rule_math.h"

namespace jax_fused::rule::interval {

struct Interval {
  double low;
  double high;

  // An unknown interval's bounds are NaN, with which every comparison is false.
  JF_HOST_DEVICE bool is_known() const { return low <= high; }
  JF_HOST_DEVICE bool is_point() const { return low == high; }
};

JF_HOST_DEVICE Interval unknown() {
  const double nan = bitcast<double>(~uint64_t{0});
  return {nan, nan};
}

// The bounds of an operation's exact result, as those of a T. Rounding a float keeps its order.
template <typename T>
JF_HOST_DEVICE Interval as(Interval x) {
  if constexpr (std::is_integral_v<T>) {
    // Beyond 2^53 a double may have been rounded.
    constexpr double kMost = lesser<double>(std::numeric_limits<T>::max(), 0x1p53 - 1);
    constexpr double kLeast = greater<double>(std::numeric_limits<T>::min(), 1 - 0x1p53);
    return kLeast <= x.low && x.high <= kMost ? x : unknown();
  } else {
    const T low = x.low, high = x.high;
    return is_finite(low) && is_finite(high) ? Interval{low, high} : unknown();
  }
}

template <typename T>
JF_HOST_DEVICE Interval between(T low, T high) {
  const Interval x = {static_cast<double>(low), static_cast<double>(high)};
  return std::is_integral_v<T> && sizeof(T) < 8 ? x : as<T>(x);
}

template <typename T>
JF_HOST_DEVICE Interval point(T x) {
  return between(x, x);
}

JF_HOST_DEVICE Interval truth(bool surely, bool surely_not) {
  return {surely ? 1. : 0., surely_not ? 0. : 1.};
}

JF_HOST_DEVICE Interval hull(Interval a, Interval b) {
  return {rule::min(a.low, b.low), rule::max(a.high, b.high)};
}

// For an operation that is monotonic in each argument.
template <typename Operation>
JF_HOST_DEVICE Interval of_corners(Interval a, Interval b, Operation operation) {
  const auto along = [&](double x) {
    const double first = operation(x, b.low), second = operation(x, b.high);
    return Interval{rule::min(first, second), rule::max(first, second)};
  };
  return hull(along(a.low), along(a.high));
}

JF_HOST_DEVICE Interval add(Interval a, Interval b) { return {a.low + b.low, a.high + b.high}; }
JF_HOST_DEVICE Interval sub(Interval a, Interval b) { return {a.low - b.high, a.high - b.low}; }
JF_HOST_DEVICE Interval neg(Interval x) { return {-x.high, -x.low}; }
JF_HOST_DEVICE Interval max(Interval a, Interval b) {
  return {rule::max(a.low, b.low), rule::max(a.high, b.high)};
}
JF_HOST_DEVICE Interval min(Interval a, Interval b) {
  return {rule::min(a.low, b.low), rule::min(a.high, b.high)};
}
JF_HOST_DEVICE Interval clamp(Interval low, Interval x, Interval high) {
  return min(max(x, low), high);
}
JF_HOST_DEVICE Interval sign(Interval x) { return {rule::sign(x.low), rule::sign(x.high)}; }
JF_HOST_DEVICE Interval floor(Interval x) { return {::floor(x.low), ::floor(x.high)}; }
JF_HOST_DEVICE Interval ceil(Interval x) { return {::ceil(x.low), ::ceil(x.high)}; }
JF_HOST_DEVICE Interval trunc(Interval x) { return {::trunc(x.low), ::trunc(x.high)}; }
JF_HOST_DEVICE Interval sqrt(Interval x) { return {::sqrt(x.low), ::sqrt(x.high)}; }

JF_HOST_DEVICE Interval abs(Interval x) {
  return {rule::max(rule::max(x.low, -x.high), 0.), rule::max(-x.low, x.high)};
}

JF_HOST_DEVICE Interval mul(Interval a, Interval b) {
  return of_corners(a, b, [](double x, double y) { return x * y; });
}

JF_HOST_DEVICE Interval square(Interval x) { return mul(abs(x), abs(x)); }

JF_HOST_DEVICE Interval div(Interval a, Interval b) {
  return b.low > 0 || b.high < 0 ? of_corners(
                                       a, b, [](double x, double y) { return x / y; })
                                 : unknown();
}

// Of integers of up to 32 bits. It has the dividend's sign.
JF_HOST_DEVICE Interval rem(Interval a, Interval b) {
  const Interval quotient = trunc(div(a, b));
  if (!quotient.is_known()) return unknown();
  if (b.is_point() && quotient.is_point()) return sub(a, mul(quotient, b));
  const double most = abs(b).high - 1;
  return {a.low < 0 ? -most : 0, a.high > 0 ? most : 0};
}

JF_HOST_DEVICE Interval shift_right_arithmetic(Interval x, Interval by) {
  if (!by.is_point() || by.low < 0 || by.low > 31) return unknown();
  const double factor = 1. / (uint32_t{1} << static_cast<int>(by.low));
  return floor({x.low * factor, x.high * factor});
}

JF_HOST_DEVICE Interval lt(Interval a, Interval b) {
  return truth(a.high < b.low, a.low >= b.high);
}
JF_HOST_DEVICE Interval le(Interval a, Interval b) {
  return truth(a.high <= b.low, a.low > b.high);
}
JF_HOST_DEVICE Interval gt(Interval a, Interval b) { return lt(b, a); }
JF_HOST_DEVICE Interval ge(Interval a, Interval b) { return le(b, a); }

JF_HOST_DEVICE Interval eq(Interval a, Interval b) {
  return truth(a.is_point() && b.is_point() && a.low == b.low, a.high < b.low || b.high < a.low);
}

JF_HOST_DEVICE Interval logical_not(Interval x) { return {1 - x.high, 1 - x.low}; }
JF_HOST_DEVICE Interval ne(Interval a, Interval b) { return logical_not(eq(a, b)); }

JF_HOST_DEVICE Interval select(Interval condition, Interval if_false, Interval if_true) {
  return condition.low == 1 ? if_true : condition.high == 0 ? if_false : hull(if_false, if_true);
}

}  // namespace jax_fused::rule::interval
