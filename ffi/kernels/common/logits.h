// What a logit is and which keys a query sees. jax_fused/_core/logits.py is its Python twin.
#pragma once

#include <cstdint>

#include "kernels/common/host_device.h"

namespace jax_fused {

// The indices [begin, end).
struct Range {
  int64_t begin;
  int64_t end;
};

// How far before and after its own position a query sees.
struct Window {
  static constexpr int64_t kOpen = int64_t{1} << 62;

  int64_t left;
  int64_t right;

  bool is_valid() const { return 0 <= lesser(left, right) && greater(left, right) <= kOpen; }
  JF_HOST_DEVICE bool is_open() const { return left == kOpen && right == kOpen; }

  JF_HOST_DEVICE int64_t most_keys_seen(int64_t keys) const {
    return lesser(lesser(left, keys) + lesser(right, keys) + 1, keys);
  }

  JF_HOST_DEVICE Range around(int64_t position) const {
    return {position - left, position + right + 1};
  }

  JF_HOST_DEVICE Range keys_seen_from(int64_t position, int64_t keys) const {
    const Range seen = around(position);
    return {clamped<int64_t>(seen.begin, 0, keys), clamped<int64_t>(seen.end, 0, keys)};
  }
};

// A log-sum-exp in base 2, in two parts: beside a large bias, one float can't hold both.
struct alignas(8) SplitLse {
  float row_max;
  float log_sum;  // of the weights exp2(z - row_max)
};

template <typename Real>
JF_HOST_DEVICE bool bias_hides(Real bias) {
  return bias <= static_cast<Real>(-1e30);
}

template <typename Real>
JF_HOST_DEVICE bool mask_hides(Real mask) {
  return mask == 0;
}

}  // namespace jax_fused
