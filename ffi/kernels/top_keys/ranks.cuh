// A rank is a score's bits, changed so that they compare as unsigned integers do.
#pragma once

#include "kernels/attention/core/sequence.cuh"
#include "kernels/top_keys/top_keys.h"

namespace jax_fused::top_keys {

inline constexpr uint32_t kHidden = 0;  // No score has this rank.
inline constexpr uint32_t kSign = 1u << 31;

// A NaN ranks first, so that it shows, and the two zeros are equal.
JF_DEVICE uint32_t rank_of(float score) {
  const uint32_t bits = __float_as_uint(score == 0 ? 0 : score);
  return isnan(score) ? ~0u : bits & kSign ? ~bits : bits | kSign;
}

JF_DEVICE float score_of(uint32_t rank) {
  return __uint_as_float(rank & kSign ? rank ^ kSign : ~rank);
}

// `query` counts from the slab's first.
JF_DEVICE uint32_t* ranks_of(const Slab& slab, int batch, int query, int key_head) {
  const int row = (batch * slab.queries + query) * slab.params.inputs.shape.key_heads + key_head;
  return static_cast<uint32_t*>(slab.params.workspace) + int64_t{row} * slab.width;
}

// This query's entry of an array [batch, queries].
JF_DEVICE int of_query(const Slab& slab, const BatchOperand& array, int batch, int query) {
  return __ldg(entries_of<int>(array, batch, slab.params.inputs.shape.queries) + slab.first_query +
               query);
}

JF_DEVICE int reach_of(const Slab& slab, int batch, int query) {
  return clamped(of_query(slab, slab.params.reach, batch, query), 0, slab.params.inputs.shape.keys);
}

}  // namespace jax_fused::top_keys
