// Tiles whose rows share a list: some of a block's queries times the heads of a group.
//
// The main loops step through the listed keys as if those lay side by side. Only the loads and the
// policy see true positions. These are not evenly spaced, so the policy takes an entry at a time.
#pragma once

#include "kernels/attention/keys/key_lists.cuh"
#include "kernels/attention/rows/group_rows.cuh"

namespace jax_fused {

struct ListItem : Item {
  const int* list;
  Span seen_by_all;  // of the true positions, like `keys.seen`
};

// `Work` is a ListWork.
template <typename Types, typename Traits, typename Policy, typename Work>
struct ListRows : GroupRows<Types, Traits, Policy, Work> {
  using Base = GroupRows<Types, Traits, Policy, Work>;
  using Base::kKeys;
  using typename Base::Job;
  using typename Base::Row;
  using Tile = ListItem;

  static constexpr bool kMayDrop = true;
  static constexpr bool kMayKeepRemainder = true;
  static constexpr int kMaps = kMixedArrays;

  static JF_DEVICE int position(const Job& job, const ListItem& item, int key) {
    return listed_position(job.lists, item.list, key);
  }

  static JF_DEVICE bool is_plain(const Job& job, int step) {
    return !Work::kKeepsLogits && Base::is_plain(job, step);
  }

  // For a whole warp: the first key plus the TileClass, or 0 after the last step.
  static JF_DEVICE int next_step(const Job& job, const ListItem& item, StepWalker& walker) {
#pragma unroll 1
    while (true) {
      const auto [index, exists] = walker.take(false, [](int) { return 0; });
      if (!exists) return 0;
      bool any = Work::kKeepsLogits, all = !Policy(job).mask.skips_tiles();
#pragma unroll
      for (int first = 0; first < kKeys; first += kWarpSize) {
        const int own = position(job, item, index * kKeys + (first + lane_index()) % kKeys);
        any |= item.keys.seen.holds(own, 1);
        all &= item.seen_by_all.holds(own, 1);
      }
      if (__any_sync(~0u, any))
        return index * kKeys + (__all_sync(~0u, all) ? kVisible : kVisible | kMixedMask);
    }
  }

  // For the scores of the rows from `first` on.
  template <typename Fragment>
  static JF_DEVICE void make_logits(const Job& job, const ListItem& item, int first, int step,
                                    Fragment (&scores)[1]) {
    make_logits(job, item, first, step & ~kClassBits, step, step & kMaps, scores[0]);
  }

  // The same for scores that aren't the true ones.
  template <typename Fragment>
  static JF_DEVICE void probe(const Job& job, const ListItem& item, int first, int step,
                              Fragment (&scores)[1]) {
    make_logits<false>(job, item, first, step & ~kClassBits, step, step & kMaps, scores[0]);
  }

  // A step that isn't kVisible must be an edge.
  template <bool kKeeps = Work::kKeepsLogits, typename Fragment>
  static JF_DEVICE void make_logits(const Job& job, const ListItem& item, int first, int key,
                                    int step_class, bool is_edge, Fragment& scores) {
    const Policy policy(job);
    if (is_edge || !policy.logits.is_plain()) {
      by_entry<Fragment>(job, item, first, key, [&](int r, int c, const Entry& entry) {
        const bool is_seen = entry.is_in_band && step_class & kVisible &&
                             policy.mask.sees(entry.constants.mask, entry.at);
        const float logit =
            policy.logits.at_entry(scores.at(r, c), entry.constants.logits, entry.at);
        scores.at(r, c) = is_seen ? logit : -kInfinity<float>;
      });
    }
    if constexpr (kKeeps) keep(job, item, first, key, scores);
  }

  // What dropout keeps of a fragment.
  template <typename Fragment>
  static JF_DEVICE auto draw(const Job& job, const ListItem& item, int first, int key) {
    KeptEntries<4 * Fragment::kPerRow, false> kept = {};
    by_entry<Fragment>(job, item, first, key, [&](int r, int c, const Entry& entry) {
      kept.add_if(is_kept(job.params.inputs.dropout, entry.constants.draws, entry.at), r, c);
    });
    return kept;
  }

 private:
  struct Entry {
    const typename Policy::Head& constants;
    TileOrigin<false> at;  // with key 0 in the place of one that the band hides
    bool is_in_band;
  };

  // Calls visit(r, c, entry) for each of a thread's entries.
  template <typename Fragment, typename Visit>
  static JF_DEVICE void by_entry(const Job& job, const ListItem& item, int first, int key,
                                 Visit visit) {
    Row rows[2];
    Span seen[2];
    typename Policy::Head constants[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      rows[r] = Base::row_at(job, item, first + Fragment::row(r));
      seen[r] = item.sequence.band.seen_by_any(rows[r].query, 1);
      constants[r] = Base::constants_of(job, item, rows[r].head);
    }
    key += Fragment::column(0);
    in_runs<Fragment::kPerRow, 4>([&](int c) {
      const int own = position(job, item, key + Fragment::ahead(c));
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const bool is_in_band = seen[r].holds(own, 1);
        visit(r, c,
              Entry{constants[r],
                    {item.sequence, rows[r].head, rows[r].query, is_in_band ? own : 0},
                    is_in_band});
      }
    });
  }

  template <typename Fragment>
  static JF_DEVICE void keep(const Job& job, const ListItem& item, int first, int key,
                             const Fragment& logits) {
    const float factor = item.factor;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int own = first + Fragment::row(r);
      const Row row = Base::row_at(job, item, own);
      const int group = job.logits.group, member = row.head - item.keys.head * group;
      float* const target = job.logits.of(item.sequence.batch,
                                          item.sequence.queries.start + row.query, item.keys.head) +
                            int64_t{key} * group + member * job.logits.kRun + lane_index() % 4 * 4;
#pragma unroll
      for (int c = 0; c < Fragment::kPerRow; c += 4) {
        const auto at = [&](int i) { return logits.at(r, c + i) * factor; };
        if (own < item.rows)
          __stcs(reinterpret_cast<float4*>(target + 4 * c * group), {at(0), at(1), at(2), at(3)});
      }
    }
    __syncwarp();
  }
};

}  // namespace jax_fused
