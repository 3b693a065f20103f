#pragma once

struct __half {
  unsigned short bits;

  __half() = default;
  explicit __half(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  explicit operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
};

inline __half __ldg(const __half* address) {
  __half x;
  x.bits = __ldg(&address->bits);
  return x;
}
