// What the plan notes of the leading pages that sequences share. find_prefixes.cuh finds them.
//
// A prefix is a run of keys that several sequences read from the same pages. It takes the place of
// a sequence whose queries are all of theirs, and its results are partial. A sequence's prefixes
// follow one another, each shared by fewer, and its own items start where the last ends.
#pragma once

#include "kernels/attention/work/step_plan.h"

namespace jax_fused::serving {

inline constexpr int kPrefixGranule = 128;  // in keys; every kernel's step divides it
inline constexpr int kMostNestedPrefixes = 6;
inline constexpr int kSharedQueryBytes = 48;

struct Prefix {
  SequencePlan plan;
  Span seen;        // by any of its queries
  int inner_begin;  // From here on all of them see it.
  int leader;       // the sequence whose table is read
  int first_query;  // in the list of shared queries
  int queries;

  // It shows all keys to all queries, and leaves it to each row to hide its own.
  JF_HOST_DEVICE Band band() const { return {-queries, seen.end, queries, seen.end}; }
};

// One sequence's part in the prefixes.
struct alignas(16) Sharer {
  int own_begin;  // 0 if it has none
  int count;
  struct {
    int prefix;
    int first_query;  // among that prefix's
  } memberships[kMostNestedPrefixes];
};

}  // namespace jax_fused::serving
