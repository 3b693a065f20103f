// Division by a constant, and the index of a broadcast operand.
#pragma once

#include <cstdint>

#include "kernels/common/host_device.h"

namespace jax_fused {

// Divides by a multiplication (Granlund and Montgomery, 1994), as a GPU has no integer divider.
// An Index is int32_t, which is several times cheaper, or int64_t. It must be able to hold the
// divisor, and is never negative.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int64_t value) : value_(value) {
    while ((uint64_t{1} << shift_) < static_cast<uint64_t>(value)) ++shift_;
    const unsigned __int128 excess = (uint64_t{1} << shift_) - value;
    multiplier_ = static_cast<uint64_t>((excess << 64) / value) + 1;
    narrow_multiplier_ = static_cast<uint32_t>((excess << 32) / value) + 1;
  }

  template <typename Index = int64_t>
  JF_HOST_DEVICE Index value() const {
    return static_cast<Index>(value_);
  }

  JF_HOST_DEVICE int32_t quotient(int32_t n) const {
    const uint32_t high = uint64_t{narrow_multiplier_} * static_cast<uint32_t>(n) >> 32;
    return (high + n) >> shift_;
  }

  JF_HOST_DEVICE int64_t quotient(int64_t n) const {
#ifdef __CUDA_ARCH__
    const uint64_t high = __umul64hi(multiplier_, n);
#else
    const uint64_t high = (static_cast<unsigned __int128>(multiplier_) * n) >> 64;
#endif
    return (high + n) >> shift_;
  }

  // Replaces n by its quotient, and returns the remainder.
  template <typename Index>
  JF_HOST_DEVICE Index take_remainder(Index& n) const {
    const Index whole = n;
    n = quotient(whole);
    return whole - n * value<Index>();
  }

 private:
  int64_t value_ = 1;
  uint64_t multiplier_ = 1;
  uint32_t narrow_multiplier_ = 1;
  int shift_ = 0;
};

// Maps a flat index over some axes to that of an operand which has one unbroken run of them.
struct BroadcastIndex {
  Divisor inner;  // the size of the broadcast axes after the run
  Divisor run;    // the size of the run

  template <typename Index>
  JF_HOST_DEVICE Index operator()(Index index) const {
    if constexpr (sizeof(Index) == 8) {
      // Wide divisions are worth a branch.
      if (run.value() == 1) return 0;
      if (inner.value() == 1 && index < run.value()) return index;
    }
    index = inner.quotient(index);
    return run.take_remainder(index);
  }
};

}  // namespace jax_fused
