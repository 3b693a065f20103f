// Attention for a few queries, where reading the keys and values takes all the time. Each warp
// loads its own part of every step's keys, some steps ahead, and waits for no other until the end.
#pragma once

#include "kernels/attention/portable/few_rows.cuh"
#include "kernels/attention/portable/traits.h"
#include "kernels/attention/work/decode_items.cuh"

namespace jax_fused::portable {

template <typename Rows>
class DecodeLoop {
  using Traits = typename Rows::Traits;
  using T = typename Rows::Types::Product;
  using Item = typename Rows::Tile;
  using Few = FewRows<Rows, Sums<Traits::kValueSize>, Traits::kWarps, kWarpRows>;

  static constexpr int kHeadSize = Traits::kHeadSize;
  static constexpr int kWarpKeys = Few::kWarpKeys;
  static constexpr int kStages = Traits::kStages;

 public:
  static constexpr int kWarps = Traits::kWarps;

  using Job = typename Rows::Job;

  struct Stage {
    sm80::SharedTile<T, kWarpKeys, kHeadSize> key;
    sm80::SharedTile<T, kWarpKeys, Traits::kValueSize> value;
  };

  struct Shared {
    union {
      Stage stages[kWarps][kStages];
      typename Few::Outputs outputs;
    };
    std::conditional_t<Traits::kHoldsQueries, char, sm80::SharedTile<T, kWarpRows, kHeadSize>>
        query;
    typename Few::Notes notes;
    Item item;
  };
  static_assert(sizeof(Shared) <= sm80::kMaxSharedBytes);

  JF_DEVICE explicit DecodeLoop(const Job& job)
      : job_(job), shared_(shared_storage<Shared>()), warp_(uniform(threadIdx.x / kWarpSize)) {}

  JF_DEVICE void run() {
    const AttentionInputs& inputs = job_.params.inputs;
    const Item& item = shared_.item;
    if (warp_ == 0) {
      const Item described = Job::template describe<Rows>(job_, blockIdx.x);
      if (threadIdx.x == 0) shared_.item = described;
    } else if constexpr (Job::kMayBeClustered) {
      if (warp_ == 1) job_.prefetch_table(blockIdx.x);
    }
    __syncthreads();
    Few few(job_, item, warp_);
    StepWalker walker = Rows::walk(item);
    int ahead, loading[kStages] = {};
    typename Rows::Place place;
    bool misses_pages = false;
    const auto look_ahead = [&] {
      ahead = Rows::next_step(job_, item, walker);
      const int key = (ahead & ~kClassBits) + warp_ * kWarpKeys + lane_index() % kWarpKeys;
      if (ahead != 0) place = {inputs, item.keys, Rows::position(job_, item, key)};
    };
    load_queries(item);
    look_ahead();
    // The first turns only load. A separate prologue would be a second copy of the loading code,
    // and a short kernel would wait for it to be fetched.
#pragma unroll 1
    for (int at = 0; (ahead | loading[0] | loading[1] | loading[kStages - 1]) != 0;
         at = at + 1 == kStages ? 0 : at + 1) {
      Stage& stage = shared_.stages[warp_][at];
      if (loading[0] != 0) take_step(few, item, stage, loading[0]);
      if (ahead != 0) {
        misses_pages |= place.is_missing(inputs);
        gather<kWarpKeys>(stage.key, 0).start(place.template rows<false>(inputs, item.keys));
        gather<kWarpKeys>(stage.value, 0).start(place.template rows<true>(inputs, item.keys));
      }
      sm80::commit_copies();
#pragma unroll
      for (int i = 0; i < kStages; ++i) loading[i] = i + 1 < kStages ? loading[i + 1] : ahead;
      look_ahead();
    }
    if (!write(few, __any_sync(~0u, misses_pages))) return;
    constexpr int kShare = greater(Traits::kValueSize / kWarps, kCarefulColumns);
    __syncthreads();
    redo_rows<Rows>(job_, item, 0, warp_ * kShare, kShare);
  }

 private:
  // Returns whether this block is to make its item again. A cluster's first takes all of the keys.
  JF_DEVICE bool write(Few& few, bool misses_pages) {
    const auto meet = [] { __syncthreads(); };
#if __CUDA_ARCH__ >= 900
    if constexpr (Job::kMayBeClustered) {
      const bool is_clustered = job_.params.is_clustered;
      const bool is_spoilt =
          few.write(misses_pages, shared_.outputs, shared_.notes, meet, is_clustered);
      if (!is_clustered) return is_spoilt;
      if (!few.write_with_cluster(job_.params.splits, shared_.outputs, shared_.notes) ||
          sm90::block_in_cluster() != 0)
        return false;
      if (threadIdx.x == 0) shared_.item = Job::template describe<Rows>(job_, blockIdx.x, true);
      return true;
    }
#endif
    return few.write(misses_pages, shared_.outputs, shared_.notes, meet);
  }

  JF_DEVICE void load_queries(const Item& item) {
    if constexpr (Traits::kHoldsQueries) {
      query_.load(Rows::queries(job_, item, 0));
    } else {
      constexpr int kOwnRows = kWarpRows / kWarps;
      const auto copy = gather<kOwnRows>(shared_.query, warp_ * kOwnRows);
      copy.start(Rows::queries(job_, item, warp_ * kOwnRows));
      sm80::commit_copies();
      sm80::wait_copies<0>();
      copy.settle();
      __syncthreads();
    }
  }

  JF_DEVICE void take_step(Few& few, const Item& item, Stage& stage, int step) {
    sm80::wait_copies<kStages - 1>();
    gather<kWarpKeys>(stage.key, 0).settle();
    gather<kWarpKeys>(stage.value, 0).settle();
    __syncwarp();
    typename Few::Scores scores = {};
    if constexpr (Traits::kHoldsQueries) {
      sm80::add_product<T, kHeadSize>(&scores, query_.left(), stage.key.right_rows(0));
    } else {
      sm80::add_product<T, kHeadSize>(&scores, shared_.query.left_rows(0), stage.key.right_rows(0));
    }
    const int key = step & ~kClassBits;
    few.weigh(scores, key, step,
              step & kMixedArrays || !item.inner.holds(key + warp_ * kWarpKeys, kWarpKeys));
    sm80::add_product<T, kWarpKeys>(&few.output, sm80::rounded<T>(&scores),
                                    stage.value.right_columns(0));
    __syncwarp();
  }

  const Job& job_;
  Shared& shared_;
  const int warp_;
  sm80::HeldRows<T, kHeadSize> query_;
};

template <typename Types, typename Traits, typename Policy>
using Decode = DecodeLoop<GroupRows<Types, Traits, Policy, DecodeWork>>;

}  // namespace jax_fused::portable
