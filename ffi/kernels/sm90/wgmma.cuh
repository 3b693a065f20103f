// The warpgroup's product of 64 x 16 by 16 x N in half precision, and that of twice the depth in
// 8 bits.
#pragma once

#include "kernels/common/dtype.cuh"

namespace jax_fused::sm90 {

// Goes before the first product that uses registers which ordinary instructions have written.
JF_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

JF_DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the last `kPending` committed groups.
template <int kPending>
JF_DEVICE void wait_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// `a` is a descriptor of shared memory, or four registers. An operand is "transposed" when its
// rows in memory run along the axis that is summed over.
template <int kN>
struct Wgmma;

// PTX names every accumulator, so the lists have to be spelled out.
// clang-format off
#define JF_SUM(i) "+f"(d[i])
#define JF_FOUR(i) JF_SUM(i), JF_SUM(i + 1), JF_SUM(i + 2), JF_SUM(i + 3)
#define JF_EIGHT(i) JF_FOUR(i), JF_FOUR(i + 4)
#define JF_NAMES_4 "%0, %1, %2, %3"
#define JF_NAMES_8 JF_NAMES_4 ", %4, %5, %6, %7"
#define JF_NAMES_16 JF_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define JF_NAMES_24 JF_NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define JF_NAMES_32 JF_NAMES_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define JF_NAMES_36 JF_NAMES_32 ", %32, %33, %34, %35"
#define JF_NAMES_40 JF_NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define JF_NAMES_48 JF_NAMES_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define JF_NAMES_56 JF_NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define JF_NAMES_64 JF_NAMES_56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define JF_NAMES_68 JF_NAMES_64 ", %64, %65, %66, %67"
#define JF_NAMES_72 JF_NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define JF_NAMES_80 JF_NAMES_72 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define JF_NAMES_88 JF_NAMES_80 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define JF_NAMES_96 JF_NAMES_88 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define JF_NAMES_104 JF_NAMES_96 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define JF_NAMES_112 JF_NAMES_104 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define JF_NAMES_120 JF_NAMES_112 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define JF_NAMES_128 JF_NAMES_120 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define JF_OUTPUTS_4 JF_FOUR(0)
#define JF_OUTPUTS_8 JF_EIGHT(0)
#define JF_OUTPUTS_16 JF_OUTPUTS_8, JF_EIGHT(8)
#define JF_OUTPUTS_24 JF_OUTPUTS_16, JF_EIGHT(16)
#define JF_OUTPUTS_32 JF_OUTPUTS_24, JF_EIGHT(24)
#define JF_OUTPUTS_36 JF_OUTPUTS_32, JF_FOUR(32)
#define JF_OUTPUTS_40 JF_OUTPUTS_32, JF_EIGHT(32)
#define JF_OUTPUTS_48 JF_OUTPUTS_40, JF_EIGHT(40)
#define JF_OUTPUTS_56 JF_OUTPUTS_48, JF_EIGHT(48)
#define JF_OUTPUTS_64 JF_OUTPUTS_56, JF_EIGHT(56)
#define JF_OUTPUTS_68 JF_OUTPUTS_64, JF_FOUR(64)
#define JF_OUTPUTS_72 JF_OUTPUTS_64, JF_EIGHT(64)
#define JF_OUTPUTS_80 JF_OUTPUTS_72, JF_EIGHT(72)
#define JF_OUTPUTS_88 JF_OUTPUTS_80, JF_EIGHT(80)
#define JF_OUTPUTS_96 JF_OUTPUTS_88, JF_EIGHT(88)
#define JF_OUTPUTS_104 JF_OUTPUTS_96, JF_EIGHT(96)
#define JF_OUTPUTS_112 JF_OUTPUTS_104, JF_EIGHT(104)
#define JF_OUTPUTS_120 JF_OUTPUTS_112, JF_EIGHT(112)
#define JF_OUTPUTS_128 JF_OUTPUTS_120, JF_EIGHT(120)

#define JF_WGMMA(type, n, count, operands, ...)                                         \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #count ", 0; "                        \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {"     \
               JF_NAMES_##count "}, " operands "; }"                                    \
               : JF_OUTPUTS_##count : "r"(int{accumulate}), __VA_ARGS__)

#define JF_WGMMA_OF_T(...)                                                              \
  if constexpr (std::is_same_v<T, f16>) JF_WGMMA("f16", __VA_ARGS__);                   \
  else JF_WGMMA("bf16", __VA_ARGS__)

// After n come the number of accumulators, which is that of the first input, and the next six.
#define JF_DEFINE_WGMMA(n, count, i1, i2, i3, i4, i5, i6)                               \
  template <>                                                                           \
  struct Wgmma<n> {                                                                     \
    template <typename T, bool kTransposedA, bool kTransposedB>                         \
    static JF_DEVICE void run(float (&d)[count], uint64_t a, uint64_t b, bool accumulate) { \
      JF_WGMMA_OF_T(n, count, "%" #i1 ", %" #i2 ", p, 1, 1, %" #i3 ", %" #i4,           \
                    "l"(a), "l"(b), "n"(int{kTransposedA}), "n"(int{kTransposedB}));    \
    }                                                                                   \
    template <typename T, bool kTransposedB>                                            \
    static JF_DEVICE void run(float (&d)[count], const uint32_t* a, uint64_t b, bool accumulate) { \
      JF_WGMMA_OF_T(n, count,                                                           \
                    "{%" #i1 ", %" #i2 ", %" #i3 ", %" #i4 "}, %" #i5 ", p, 1, 1, %" #i6, \
                    "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kTransposedB})); \
    }                                                                                   \
  };

JF_DEFINE_WGMMA(8, 4, 5, 6, 7, 8, 9, 10)
JF_DEFINE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
JF_DEFINE_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
JF_DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
JF_DEFINE_WGMMA(72, 36, 37, 38, 39, 40, 41, 42)
JF_DEFINE_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
JF_DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
JF_DEFINE_WGMMA(136, 68, 69, 70, 71, 72, 73, 74)
JF_DEFINE_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
JF_DEFINE_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)

JF_DEVICE void multiply_float8(float (&d)[68], const uint32_t* a, uint64_t b, bool accumulate) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %68, 0; "
               "wgmma.mma_async.sync.aligned.m64n136k32.f32.e4m3.e4m3 {" JF_NAMES_68 "}, "
               "{%69, %70, %71, %72}, %73, p, 1, 1; }"
               : JF_OUTPUTS_68
               : "r"(int{accumulate}), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

#undef JF_SUM
#define JF_SUM(i) "+r"(d[i])
JF_DEVICE void multiply_int8(int (&d)[64], uint64_t a, uint64_t b, bool accumulate) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %64, 0; "
               "wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 {" JF_NAMES_64 "}, %65, %66, p; }"
               : JF_OUTPUTS_64 : "r"(int{accumulate}), "l"(a), "l"(b));
}
// clang-format on

}  // namespace jax_fused::sm90
