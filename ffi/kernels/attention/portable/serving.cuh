// The main serving kernel for every GPU from sm_80 on; serving/params.h has the outline. A warp
// takes 16 of an item's rows past its keys:
//
//   S = Q K^T;  P = online softmax of the policy's logits of S;  O = O * correction + P V
//
// A step's values load during its first product, and the next step's keys during its second.
#pragma once

#include "kernels/attention/rows/group_rows.cuh"
#include "kernels/attention/keys/gather.cuh"
#include "kernels/attention/serving/main_kernel.cuh"
#include "kernels/attention/serving/traits.h"
#include "kernels/sm80/tile.cuh"

namespace jax_fused::portable {

template <typename T, typename Traits, typename Policy>
class Serving {
  static constexpr int kRows = Traits::kRows;
  static constexpr int kKeys = Traits::kKeys;
  static constexpr int kWarps = Traits::kWarps;
  static constexpr int kSlabColumns = serving::kSlabBytes / sizeof(T);

  template <int kHeight, int kColumns>
  using Slabs = sm80::SharedTile<T, kHeight, kSlabColumns>[kColumns / kSlabColumns];

  template <int kHeight, int kColumns>
  using Copy = serving::WarpCopy<T, kHeight, kColumns, kHeight / kWarps>;

 public:
  static constexpr int kThreads = kWarps * kWarpSize;

  using Job = WithOperands<serving::Work, typename Policy::Operands>;

  struct Shared {
    Slabs<kRows, Traits::kHeadSize> query;
    Slabs<kKeys, Traits::kHeadSize> key;
    Slabs<kKeys, Traits::kValueSize> value;
    serving::Item item;
  };
  static_assert(sizeof(Shared) <= sm80::kMaxSharedBytes);

  static JF_DEVICE void run(const Job& job) {
    Shared& shared = shared_storage<Shared>();
    const int warp = uniform(threadIdx.x / kWarpSize);
    while (true) {
      if (warp == 0) {
        const int turn = uniform(lane_index() == 0 ? atomicAdd(job.counter, 1) : 0);
        const serving::Item item = serving::describe_item<T, Traits, Policy>(job, turn);
        if (lane_index() == 0) shared.item = item;
      }
      __syncthreads();
      if (shared.item.rows == 0) return;
      take_item(job, shared, warp);
      __syncthreads();
    }
  }

 private:
  static JF_DEVICE void take_item(const Job& job, Shared& shared, int warp) {
    const serving::Item& item = shared.item;
    const bool is_float8 = job.params.is_float8();
    const int row = warp / Traits::kColumnParts * kWarpRows;
    const int column = warp % Traits::kColumnParts * Traits::kOwnColumns;
    const bool has_rows = row < item.rows;
    const int own_query = warp * (kRows / kWarps), own_key = warp * (kKeys / kWarps);
    const Copy<kRows, Traits::kHeadSize> queries(shared.query, own_query);
    const Copy<kKeys, Traits::kHeadSize> keys(shared.key, own_key);
    const Copy<kKeys, Traits::kValueSize> values(shared.value, own_key);
    const auto look_up = [&](serving::KeyBlock step) {
      return serving::PagedKey(job, item, step, own_key + lane_index() % (kKeys / kWarps));
    };
    const auto finish_copies = [&](const auto& copy, bool is_narrow) {
      sm80::commit_copies();
      sm80::wait_copies<0>();
      copy.settle(is_narrow);
    };

    queries.start(serving::query_rows<T>(job, item, own_query), false);
    serving::ItemSteps<Traits, Policy, Job> steps(job, item);
    serving::KeyBlock step = steps.take();
    serving::PagedKey place = look_up(step);
    keys.start(place.keys<T>(job.params, item), is_float8);
    finish_copies(queries, false);

    serving::ItemRows<T, Policy, Job> rows(job, item, row);
    Sums<Traits::kOwnColumns> output = {};
    for (bool is_last = false; !is_last;) {
      if (place.is_missing(job.params)) shared.item.misses_pages = true;
      finish_copies(keys, is_float8);
      __syncthreads();
      values.start(place.values<T>(job.params, item), is_float8);
      const serving::KeyBlock own = step;
      is_last = own.is_last();
      if (!is_last) place = look_up(step = steps.take());

      Sums<kKeys> scores = {};
      if (has_rows) {
        add_scores(scores, shared, row);
        const auto correction = rows.absorb(scores, own);
        if (correction.is_needed) correction.apply(output);
      }
      finish_copies(values, is_float8);
      __syncthreads();
      if (!is_last) keys.start(place.keys<T>(job.params, item), is_float8);
      if (has_rows) add_output(output, scores, shared, column);
    }
    if (!has_rows) return;
    rows.template spoil_if_pages_miss<Traits, Sums<kKeys>>();
    rows.write(output, column);
  }

  static JF_DEVICE void add_scores(Sums<kKeys>& scores, const Shared& shared, int row) {
    in_runs<Traits::kHeadSize / kSlabColumns, 1>([&](int slab) {
      sm80::add_product<T, kSlabColumns>(&scores, shared.query[slab].left_rows(row),
                                         shared.key[slab].right_rows(0));
    });
  }

  static JF_DEVICE void add_output(Sums<Traits::kOwnColumns>& output, const Sums<kKeys>& weights,
                                   const Shared& shared, int column) {
    constexpr int kParts = kSlabColumns / 16;
    const auto* const slabs = shared.value + column / kSlabColumns;
    sm80::add_product<T, kKeys, 1, sm80::kStepDepth<T>>(
        &output, sm80::rounded<T>(&weights), [&](int part, int step) {
          return slabs[part / kParts].right_columns(0)(part % kParts, step);
        });
  }
};

}  // namespace jax_fused::portable
