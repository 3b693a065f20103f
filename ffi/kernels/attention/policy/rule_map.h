#pragma once

#include "kernels/attention/core/params.h"

namespace jax_fused {

// For a mask rule as the map of a mask [queries, keys].
struct RuleMapParams {
  AttentionInputs inputs;  // It reads only the lengths in their shape, and the offset.
  MapClass* classes;
  TileBits* bits;
};

}  // namespace jax_fused
