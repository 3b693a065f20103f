// The backward pass over lists. A block of threads holds one tile in shared memory, and streams the
// rows that are paired with it past that, a tile at a time:
//
//   P = exp2(Q K^T - lse);  dS = P * (dO V^T - delta)
//   dQ += dS K;  dK += dS^T Q;  dV += P^T dO
//
// The held tile's gradient is summed in registers. The streamed rows' is added to memory at every
// step, which takes most of the time. So a pass by query, which holds queries, suits single keys,
// and a pass by key suits blocks of keys, after Flash Sparse Attention (Yan et al., 2025).
//
// The scores of `top_keys`, sum(w * relu(Q K^T)) over the heads, take a pass by query with other
// terms. It is given their gradient G, and w * Q in the place of dO. Python applies w to dQ.
//
//   P = dS = G * (Q K^T > 0);  dQ += dS K;  dK += P^T dO
#pragma once

#include "kernels/attention/backward/list_tiles.cuh"
#include "kernels/attention/policy/policy.cuh"

namespace jax_fused {

// `Products` is an architecture's ListProducts.
template <typename T, typename Traits, typename Products, typename Policy>
class ListBackward {
  using Queries = ListQueries<T, Traits, Products>;
  using Keys = ListKeys<T, Traits, Products>;
  using Scores = typename Products::Scores;
  using Factor = typename Products::Factor;
  using Slab = typename Products::Slab;

  static constexpr bool kByKey = Traits::kByKey;
  static constexpr int kTile = Traits::kTile;
  static constexpr int kTeams = Traits::kTeams;
  static constexpr int kOwnRows = Queries::kOwnRows;
  static constexpr int kHeadSlabs = Traits::kHeadSize / kListSlabColumns;
  static constexpr int kOwnSlabs = ceil_div(kHeadSlabs, kTeams);
  static_assert(!kByKey || Traits::kHeadSize == Traits::kValueSize);

 public:
  static constexpr int kWarps = Traits::kWarps;

  using Job = WithOperands<ListBackwardWork, typename Policy::Operands>;

  struct Shared {
    Queries queries;
    Keys keys;
    // These two have the held tile's rows.
    typename Products::template Tile<kTile> weights;
    typename Products::template Tile<kTile> d_scores;
    typename Queries::Notes query_notes;
    typename Keys::Notes key_notes;
    ListSegment segment;
  };

  JF_DEVICE explicit ListBackward(const Job& job)
      : job_(job),
        shared_(shared_storage<Shared>()),
        warp_(uniform(threadIdx.x / kWarpSize)),
        team_(kTeams == 1 ? 0 : warp_ / Traits::kTeamWarps) {}

  // A block takes a run of a list's entries. A segment of those has the same held block.
  JF_DEVICE void run() {
    const KeyLists& lists = params().lists;
    int batch = blockIdx.x;
    const int part = job_.parts.take_remainder(batch);
    // Blocks that run together should add to the same rows, which then stay in the L2 cache. By key
    // those are one chunk's queries. By query they are the keys in the same run of sorted lists.
    if constexpr (!kByKey) row_ = job_.rows.take_remainder(batch);
    const int first = job_.runs.take_remainder(batch) * params().run;
    if constexpr (kByKey) row_ = job_.rows.take_remainder(batch);
    const int key_head = job_.key_heads.take_remainder(batch);
    const int* const list = lists.list(batch, row_, key_head);
    const int end = lesser(first + params().run, lists.count);
    // For a fixed order of additions, the block in whose run a segment starts takes all of it.
    const int limit = params().reproducible ? lists.count : end;
#pragma unroll 1
    for (int begin = first, count; begin < end; begin += count) {
      entries_ = list + begin;
      const int entry = __ldg(entries_);
      if (entry < 0 || entry == ListBackwardParams::kPadding) return;
      const int held = kByKey ? params().chunk.quotient(entry) : row_;
      const auto is_in_segment = [&](int own) {
        const int other = __ldg(entries_ + own);
        return other != ListBackwardParams::kPadding &&
               (!kByKey || params().chunk.quotient(other) == held);
      };
      count = uniform(1 + search(limit - begin, is_in_segment));
      if (params().reproducible && begin > 0 && is_in_segment(-1)) continue;
      open_segment(batch, key_head, held, part * kTile, streamed_block(entry));
      take_segment(count);
    }
  }

 private:
  JF_DEVICE const ListBackwardParams& params() const { return job_.params; }
  JF_DEVICE const AttentionInputs& inputs() const { return job_.params.inputs; }
  JF_DEVICE const ListSegment& segment() const { return shared_.segment; }

  // The first of a thread's two rows of a product, and the row that it loads.
  JF_DEVICE int product_row() const {
    return warp_ % Traits::kTeamWarps * kWarpRows + lane_index() / 4;
  }
  JF_DEVICE int loaded_row() const { return warp_ * kOwnRows + lane_index() % kOwnRows; }

  JF_DEVICE const Divisor& streamed_size() const {
    return kByKey ? job_.block_rows : params().lists.block_keys;
  }

  JF_DEVICE int streamed_block(int entry) const {
    if (!kByKey) return entry;
    return row_ * params().chunk.template value<int>() + params().chunk.take_remainder(entry);
  }

  template <bool kKeys>
  JF_DEVICE void start_loading(BlockRow own) {
    if constexpr (kKeys) {
      shared_.keys.start_loading(job_, segment(), shared_.key_notes, warp_ * kOwnRows, own);
    } else {
      shared_.queries.start_loading(job_, segment(), shared_.query_notes, warp_ * kOwnRows, own);
    }
    sm80::commit_copies();
  }

  template <bool kKeys>
  JF_DEVICE void settle() {
    kKeys ? shared_.keys.settle(warp_ * kOwnRows) : shared_.queries.settle(warp_ * kOwnRows);
  }

  // The numbers of a thread's two rows in their gradient.
  template <bool kKeys>
  JF_DEVICE void find_rows(int (&rows)[2]) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int index = product_row() + 8 * r;
      rows[r] = kKeys ? shared_.key_notes.row(job_, segment(), index)
                      : shared_.query_notes.row(job_, segment(), index);
    }
  }

  // Starts to load the held tile, which has the rows of the block `held` from `first` on.
  JF_DEVICE void open_segment(int batch, int key_head, int held, int first, int first_streamed) {
    const KeyLists& lists = params().lists;
    const int size = lists.block_queries.value<int>();
    const int query = lesser(kByKey ? first_streamed : held, inputs().shape.queries / size) * size;
    const Sequence sequence = sequence_of_row<false>(inputs(), batch, query);
    Span seen = {0, sequence.band.columns};
    if (kByKey) {
      held -= lists.block_keys.quotient(sequence.keys.start) + sequence.index;
    } else {
      const Span hull = sequence.band.seen_by_any(query - sequence.queries.start, size);
      seen = {hull.begin, greater(hull.end, hull.begin)};
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      shared_.segment = {sequence,
                         KeySource::of<Cache::kContiguous>(inputs(), sequence, key_head, seen),
                         entry_of<float>(inputs().scale, batch)};
    }
    __syncthreads();
    start_loading<kByKey>({held, first + loaded_row()});
  }

  // The entry that has this lane's row of the step which starts at the streamed row `first`.
  JF_DEVICE int look_up(int first, int count) const {
    const int index = streamed_size().quotient(first + loaded_row());
    return index < count ? __ldg(entries_ + index) : -1;
  }

  JF_DEVICE void start_streaming(int first, int entry) {
    int own = first + loaded_row();
    start_loading<!kByKey>(
        {entry < 0 ? -1 : streamed_block(entry), streamed_size().take_remainder(own)});
    if constexpr (Traits::kIsIndexer) {
      const auto* const lists = static_cast<const int*>(params().lists.entries.data);
      const float* const given = static_cast<const float*>(params().d_key_scores.data);
      if (entry >= 0 && lane_index() < kOwnRows) {
        sm80::start_copy(&shared_.key_notes.d_scores[loaded_row()],
                         given + (entries_ - lists) + own);
      }
      sm80::commit_copies();
    }
  }

  JF_DEVICE void meet() const {
    Products::publish();
    __syncthreads();
  }

  JF_DEVICE void take_segment(int count) {
    Slab held[kByKey ? 2 : 1][kOwnSlabs] = {};  // dQ, or dK and dV
    const int total = count * streamed_size().template value<int>();
    start_streaming(0, look_up(0, count));
#pragma unroll 1
    for (int first = 0; first < total; first += kTile) {
      const int next = look_up(first + kTile, count);
      sm80::wait_copies<0>();
      if (first == 0) settle<kByKey>();
      settle<!kByKey>();
      meet();
      add_to_held(held);
      int rows[2];
      find_rows<!kByKey>(rows);
      // The streamed rows' gradient needs only the held tile, so the next rows load meanwhile.
      meet();
      if (first + kTile < total) start_streaming(first + kTile, next);
      if (!params().reproducible) add_to_streamed(rows);
    }
    int rows[2];
    find_rows<kByKey>(rows);
#pragma unroll
    for (int i = 0; i < kOwnSlabs; ++i) {
      if constexpr (kByKey) {
        d_key().add(held[0][i], segment().scale, rows, i * kTeams + team_);
        d_value().add(held[1][i], inputs().dropout.boost, rows, i * kTeams + team_);
      } else {
        d_query().add(held[0][i], query_factor(), rows, i * kTeams + team_);
      }
    }
  }

  template <typename Held>
  JF_DEVICE void add_to_held(Held& held) {
    Queries& queries = shared_.queries;
    Keys& keys = shared_.keys;
    constexpr int kHeadSize = Traits::kHeadSize, kValueSize = Traits::kValueSize;
    Scores p, ds;
    if constexpr (kByKey) {
      Products::template start_scores<kHeadSize>(p, keys.key(), queries.query, team_);
      Products::template start_scores<kValueSize>(ds, keys.value(), queries.d_output, team_);
    } else {
      Products::template start_scores<kHeadSize>(p, queries.query, keys.key(), team_);
      if constexpr (!Traits::kIsIndexer)
        Products::template start_scores<kValueSize>(ds, queries.d_output, keys.value(), team_);
    }
    if constexpr (Traits::kIsIndexer) {
      Products::finish(p);
      make_indexer_gradients(p);
      ds = p;
    } else {
      Products::finish(p, ds);
      make_gradients(p, ds);
    }
    Factor weights(p), d_scores(ds);
    if (!Traits::kIsIndexer && (!kByKey || Products::kScoreParts > 1))
      Products::store(shared_.weights, weights, team_);
    Products::store(shared_.d_scores, d_scores, team_);
    if (Products::kScoreParts > 1) meet();
#pragma unroll
    for (int i = 0; i < kOwnSlabs; ++i) {
      // A team that has no slab here repeats the last, and never adds that to memory.
      const int slab = lesser(i * kTeams + team_, kHeadSlabs - 1);
      if constexpr (kByKey) {
        Products::start_held(held[0][i], d_scores, shared_.d_scores, queries.query, slab);
        Products::start_held(held[1][i], weights, shared_.weights, queries.d_output, slab);
      } else {
        Products::start_held(held[0][i], d_scores, shared_.d_scores, keys.key(), slab);
      }
    }
#pragma unroll
    for (auto& slabs : held) {
#pragma unroll
      for (Slab& slab : slabs) Products::finish(slab);
    }
  }

  JF_DEVICE int first_score_column() const {
    return team_ % Products::kScoreParts * 4 * Scores::kPerRow + Scores::column(0);
  }

  JF_DEVICE void make_indexer_gradients(Scores& products) const {
    const int column = first_score_column();
    products.for_each([&](float& product, int, int c) {
      const int key = column + Scores::ahead(c);
      const bool passes = Traits::kKeyScores == KeyScores::kPlain || product > 0;
      product =
          passes && shared_.key_notes.positions[key] >= 0 ? shared_.key_notes.d_scores[key] : 0;
    });
  }

  // Turns the scores into the weights for dV, and dP into dS. Neither has its constant factor.
  JF_DEVICE void make_gradients(Scores& p, Scores& ds) const {
    const Policy policy(job_);
    const Sequence& sequence = segment().sequence;
    const float scale = segment().scale;
    const int row = product_row();
    const int column = first_score_column();
    const bool adds_gradients = team_ < Products::kScoreParts;
    in_runs<Scores::kPerRow, 4>([&](int c) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const int held = row + 8 * r, streamed = column + Scores::ahead(c);
        const auto note = shared_.query_notes.each[kByKey ? streamed : held];
        const QueryStats stats = shared_.query_notes.stats[kByKey ? streamed : held];
        const int position = shared_.key_notes.positions[kByKey ? held : streamed];
        const bool is_in_band = static_cast<uint32_t>(position - note.first_key) < note.keys;
        const TileOrigin<false> at = {sequence, note.head, note.query, is_in_band ? position : 0};
        const auto head = policy.template describe<Pass::kBackward>(sequence, note.head, scale);
        const float score = p.at(r, c);
        const float logit = __fmul_rn(policy.logits.at_entry(score, head.logits, at),
                                      policy.logits.factor(head.logits));
        const bool is_seen = is_in_band & policy.mask.sees(head.mask, at);
        const float weight = is_seen ? stats.weight_of(logit) : 0;
        const bool drops = policy.logits.has_dropout();
        const bool is_dropped = drops && !is_kept(inputs().dropout, head.draws, at);
        const float d_weight = is_dropped || stats.has_sole_key() ? 0
                               : drops ? ds.at(r, c) * inputs().dropout.boost
                                       : ds.at(r, c);
        const float d_logit = weight == 0 ? 0 : weight * (d_weight - stats.delta);
        ds.at(r, c) =
            policy.logits.pull_entry(score, d_logit, head.logits, at, params(), adds_gradients);
        p.at(r, c) = is_dropped ? 0 : weight;
      }
    });
  }

  JF_DEVICE void add_to_streamed(const int (&rows)[2]) {
    const Queries& queries = shared_.queries;
    const float scale = segment().scale, boost = inputs().dropout.boost;
    if constexpr (kByKey) {
      add_product(d_query(), rows, shared_.d_scores, shared_.keys.key(), query_factor());
    } else if constexpr (Traits::kIsIndexer) {
      add_product(d_key(), rows, shared_.d_scores, queries.d_output, 1);
    } else if constexpr (Traits::kIsLatent) {
      // One addition to memory serves for the keys and the values.
      for_own_slabs(d_key(), [&](Slab& sums, int slab) {
        Products::start_streamed(sums, shared_.d_scores, queries.query, slab, false);
        Products::finish(sums);
        sums.for_each([factor = scale / boost](float& sum, int, int) { sum *= factor; });
        if (slab < Traits::kValueSize / kListSlabColumns) {
          Products::start_streamed(sums, shared_.weights, queries.d_output, slab, true);
          Products::finish(sums);
        }
        d_key().add(sums, boost, rows, slab);
      });
    } else {
      add_product(d_key(), rows, shared_.d_scores, queries.query, scale);
      add_product(d_value(), rows, shared_.weights, queries.d_output, boost);
    }
  }

  template <typename Visit>
  JF_DEVICE void for_own_slabs(const GradientRows& gradient, Visit visit) const {
#pragma unroll 1
    for (int slab = team_; slab * kListSlabColumns < gradient.width; slab += kTeams) {
      Slab sums;
      visit(sums, slab);
    }
  }

  template <typename Stored, typename Held>
  JF_DEVICE void add_product(const GradientRows& gradient, const int (&rows)[2],
                             const Stored& stored, const Held& held, float factor) const {
    for_own_slabs(gradient, [&](Slab& sums, int slab) {
      Products::start_streamed(sums, stored, held, slab, false);
      Products::finish(sums);
      gradient.add(sums, factor, rows, slab);
    });
  }

  JF_DEVICE float query_factor() const { return params().unscaled_d_query ? 1 : segment().scale; }

  JF_DEVICE GradientRows d_query() const {
    return {static_cast<float*>(params().d_query), inputs().shape.head_size};
  }
  JF_DEVICE GradientRows d_key() const {
    return {static_cast<float*>(params().d_key), inputs().shape.head_size};
  }
  JF_DEVICE GradientRows d_value() const {
    return {static_cast<float*>(params().d_value), inputs().shape.value_size};
  }

  const Job& job_;
  Shared& shared_;
  const int warp_;
  const int team_;
  int row_;  // of the lists
  const int* entries_;
};

}  // namespace jax_fused
