// Ampere's asynchronous copies, matrix loads and products, which every later GPU has too.
#pragma once

#include "kernels/common/dtype.cuh"

namespace jax_fused::sm80 {

// Starts a copy of 16 bytes to shared memory. One that isn't live reads nothing and writes zeros.
JF_DEVICE void start_copy(uint32_t to, const void* from, bool is_live) {
  asm volatile(
      "{ .reg .pred dead; setp.eq.u32 dead, %2, 0;"
      "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, dead; }" ::"r"(to),
      "l"(from), "r"(int{is_live})
      : "memory");
}

// The same for one float.
JF_DEVICE void start_copy(float* to, const float* from) {
  const uint32_t address = __cvta_generic_to_shared(to);
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(address), "l"(from) : "memory");
}

JF_DEVICE void start_copy(float* to, const float* from, bool is_live) {
  const uint32_t address = __cvta_generic_to_shared(to);
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(address), "l"(from),
               "r"(is_live ? 4 : 0)
               : "memory");
}

JF_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the last kPending groups of this thread's copies.
template <int kPending>
JF_DEVICE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Four matrices of 8 rows of 16 bytes. Each lane gives the address of one row.
template <bool kTransposed>
JF_DEVICE uint4 load_matrices(uint32_t address) {
  uint4 words;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(address));
  }
  return words;
}

// The tensor cores cut a float32 short, which would bias every product. Half a unit more makes
// that a rounding to nearest. The conversion instruction takes twice as long.
JF_DEVICE uint32_t rounded_to_tf32(float x) {
  const float power = __uint_as_float(__float_as_uint(x) & 0xff800000);
  return __float_as_uint(fmaf(power, 0x1p-11f, x));
}

// The value that the tensor cores see after `rounded_to_tf32`.
JF_DEVICE float as_multiplied(float x) { return __uint_as_float(rounded_to_tf32(x) & 0xffffe000); }

// `rounded_to_tf32` in one instruction, for a result of arithmetic: its NaN is never negative.
JF_DEVICE uint32_t result_to_tf32(float x) {
  return __viaddmax_s32(__float_as_int(x), 0x1000, __float_as_int(x));
}

// Adds a product of 16 x 8 to four sums of each lane. Its terms take 32 bytes.
template <typename T>
JF_DEVICE void multiply_add(float* sums, const uint4& left, uint32_t early, uint32_t late) {
#define JF_MMA(shape, type)                                                  \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(early), "r"(late))
  if constexpr (std::is_same_v<T, f16>) {
    JF_MMA("m16n8k16", "f16");
  } else if constexpr (std::is_same_v<T, bf16>) {
    JF_MMA("m16n8k16", "bf16");
  } else {
    JF_MMA("m16n8k8", "tf32");
  }
#undef JF_MMA
}

}  // namespace jax_fused::sm80
