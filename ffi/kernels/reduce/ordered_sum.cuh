// The sum of a few equally shaped arrays, added in their order. Both reductions are built on it.
#pragma once

#include "kernels/common/index.h"
#include "kernels/common/launch.cuh"
#include "kernels/common/pack.cuh"

namespace jax_fused {

inline constexpr int kSumThreads = 128;

template <typename T>
using Accumulator = std::conditional_t<std::is_integral_v<T>, int64_t, Compute<T>>;

// A batch of problems with `size` sums each, as a flat list of threads.
struct SumLayout {
  int64_t batch;
  int64_t size;
  Divisor threads;  // for each problem

  Grid grid() const { return {ceil_div(batch * threads.value(), kSumThreads), kSumThreads}; }
};

// The sums that one thread makes from parts of type T. They are neighbours if every array is
// aligned for vectors; if not they lie a warp apart, so that single elements still coalesce.
template <typename T, bool kVector, int kSums, int kInFlight>
class SumSlice {
 public:
  static constexpr bool kIsVector = kVector;
  static constexpr int kWidth = kSums;

  static SumLayout layout(int64_t batch, int64_t size) {
    return {batch, size, Divisor(round_up(size, kWidth * kStep) / kWidth)};
  }

  JF_DEVICE explicit SumSlice(const SumLayout& layout) {
    batch_ = int64_t{blockIdx.x} * kSumThreads + threadIdx.x;
    const uint64_t thread = layout.threads.take_remainder(batch_);
    first_ = thread / kStep * kStep * kWidth + thread % kStep;
    remaining_ = batch_ < layout.batch ? layout.size - first_ : 0;
  }

  JF_DEVICE int64_t batch() const { return batch_; }
  JF_DEVICE int64_t index(int e) const { return first_ + e * kStep; }
  JF_DEVICE bool has(int e) const { return kVector || e * kStep < remaining_; }
  JF_DEVICE bool is_empty() const { return remaining_ <= 0; }

  // `parts` is [count, kArrays, size]. Summing arrays together keeps more loads in flight.
  template <int kArrays>
  JF_DEVICE void sum(const T* parts, int64_t count, int64_t size,
                     Accumulator<T> (&sums)[kArrays][kWidth]) const {
    constexpr int kAccesses = kVector ? 1 : kWidth;
    static_assert(kInFlight % kArrays == 0);
#pragma unroll
    for (int i = 0; i < kArrays * kWidth; ++i) sums[i / kWidth][i % kWidth] = 0;
    parts += first_;
    for (int64_t rows = count * kArrays; rows > 0; rows -= kInFlight) {
      const int loads = lesser<int64_t>(rows, kInFlight);
      Pack<T, kWidth / kAccesses> packs[kInFlight][kAccesses];
#pragma unroll
      for (int p = 0; p < kInFlight; ++p, parts += size) {
#pragma unroll
        for (int e = 0; e < kAccesses; ++e) {
          if (p < loads && has(e)) packs[p][e].load(parts + e * kStep);
        }
      }
#pragma unroll
      for (int p = 0; p < kInFlight && p < loads; ++p) {
#pragma unroll
        for (int e = 0; e < kWidth; ++e) {
          sums[p % kArrays][e] +=
              packs[p][e % kAccesses].template as<Accumulator<T>>(e / kAccesses);
        }
      }
    }
  }

  template <typename Out, typename Value>
  JF_DEVICE void store(Out* output, const Value (&values)[kWidth]) const {
    if constexpr (kVector) {
      Pack<Out, kWidth>::of(values).store(output + first_);
    } else {
#pragma unroll
      for (int e = 0; e < kWidth; ++e) {
        if (has(e)) output[index(e)] = convert<Out>(values[e]);
      }
    }
  }

 private:
  static constexpr int kStep = kVector || kWidth == 1 ? 1 : kWarpSize;

  int64_t batch_;
  int64_t first_;
  int64_t remaining_;
};

// Calls launch with a null pointer to the SumSlice for so many sums of so many loads each. A few
// loads take few registers, which leaves room for more threads.
template <typename T, typename Launch>
cudaError_t launch_sum(bool is_vector, int64_t sums, int64_t loads, Launch launch) {
  constexpr int kWidth = kVectorBytes / sizeof(T), kFew = 4, kMany = 8;
  // So few sums leave most of the GPU idle, and their time is that of one thread's waits.
  constexpr int kFewSums = 1 << 15, kDeep = 32;
  if (sums <= kFewSums && loads > kMany)
    return launch(static_cast<SumSlice<T, false, 1, kDeep>*>(nullptr));
  if (!is_vector)
    return launch(static_cast<SumSlice<T, false, kWidth, sizeof(T) == 2 ? kFew : kMany>*>(nullptr));
  return loads <= kFew ? launch(static_cast<SumSlice<T, true, kWidth, kFew>*>(nullptr))
                       : launch(static_cast<SumSlice<T, true, kWidth, kMany>*>(nullptr));
}

}  // namespace jax_fused
