// What the tangent kernels are given.
#pragma once

#include "kernels/attention/core/params.h"

namespace jax_fused {

// Each is shaped like what it is the tangent of.
struct Tangents {
  static constexpr int kMaxHeadSize = 256;

  // One that is known to be zero is null.
  BatchOperand query;
  BatchOperand key;
  BatchOperand value;
  void* output;
  float* lse;  // may be null
};

struct AttentionTangentParams : AttentionParams {
  Tangents tangents;
};

}  // namespace jax_fused
