#pragma once

struct __nv_bfloat16 {
  unsigned short bits;

  __nv_bfloat16() = default;
  explicit __nv_bfloat16(float x) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  explicit operator float() const { return __uint_as_float(unsigned{bits} << 16); }
};

inline __nv_bfloat16 __ldg(const __nv_bfloat16* address) {
  __nv_bfloat16 x;
  x.bits = __ldg(&address->bits);
  return x;
}
