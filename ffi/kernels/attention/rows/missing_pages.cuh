// A key lies in no page if its entry of the table names none, or if the table ends before it. Such
// a key must read as NaN for the rows that see it, and for no others. A NaN in a product would
// reach them all, so the main loops load zeros, and only note that a page was missing.
#pragma once

#include "kernels/attention/policy/policy.cuh"
#include "kernels/attention/rows/row_of.cuh"

namespace jax_fused {

struct Row {
  int query;
  int head;
};

// For a whole warp, after such a loop: spoils those of a thread's two rows that see a missing key
// among `keys`. row_at(r) gives a Row.
template <typename Policy, typename T, typename RowAt>
JF_DEVICE void spoil_rows_with_missing_keys(const Policy& policy, const int* table,
                                            const Sequence& sequence, float scale, Span keys,
                                            RowAt row_at, OnlineSoftmax<T>& softmax) {
  using Scores = Sums<kWarpRows>;
  const Pages& pages = policy.inputs.pages;
#pragma unroll 1
  for (int first = keys.begin / kWarpRows * kWarpRows; first < keys.end; first += kWarpRows) {
    const int key = first + lane_index() % kWarpRows;
    const uint32_t missing = __ballot_sync(
        ~0u, key >= pages.capacity() || !pages.has(__ldg(table + pages.size.quotient(key))));
    if (missing == 0) continue;
    Scores scores = {};
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      RowOf<Scores> logits = {scores, r};
      const Row row = row_at(r);
      const TileOrigin<false> at = {sequence, row.head, row.query, first};
      const auto constants = policy.template describe<Pass::kForward>(sequence, row.head, scale);
      if (Policy::Logits::kHasRule) policy.logits.apply(logits, constants.logits, at, [] {});
      policy.finish_logits(logits, constants, at, kVisible | kMixedRule, true);
      logits.for_each([&](float& logit, int, int c) {
        if (missing >> Scores::column(c) & 1 && !hides_row(logit)) softmax.spoil(r);
      });
    }
  }
}

}  // namespace jax_fused
