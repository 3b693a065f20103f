// The two halves of a policy, around the functions that Python generates from a user's rules.
// jax_fused/_attention/rules/generate.py says what a `Rule` has.
#pragma once

#include "kernels/attention/policy/policy.cuh"
#include "kernels/attention/policy/rule_gradients.cuh"
#include "kernels/common/loads.cuh"

namespace jax_fused {

// What the halves share: the sites of a thread and of a tile.
template <typename Rule>
class RuleSites {
 public:
  template <typename Job>
  JF_DEVICE explicit RuleSites(const Job& job) : operands_(job.operands) {}

 protected:
  template <bool kTransposed>
  using Entry = rule::Entry<kTransposed && !Rule::kIsPacked, !kTransposed && !Rule::kIsPacked>;

  JF_DEVICE rule::Site site(const Sequence& sequence, int head, int origin, int query,
                            int key) const {
    return {operands_,
            sequence.batch,
            head,
            Rule::kIsPacked ? sequence.index : 0,
            Rule::kIsPacked ? sequence.queries.start : 0,
            Rule::kIsPacked ? sequence.keys.start : 0,
            sequence.offset,
            origin,
            query,
            key};
  }

  JF_DEVICE int diagonal_origin(const Sequence& sequence, int head) const {
    return Rule::diagonal_origin(site(sequence, head, 0, 0, 0));
  }

  JF_DEVICE rule::Site site_at(const TileOrigin<false>& at, int origin) const {
    return site(at.sequence, at.head, origin, at.query(), at.key());
  }

  // That of a thread's first entry.
  template <typename Fragment, bool kTransposed>
  JF_DEVICE rule::Site own_site(const TileOrigin<kTransposed>& at, int origin) const {
    const int row = at.row + Fragment::row(0), column = at.column + Fragment::column(0);
    return site(at.sequence, at.head, origin, kTransposed ? column : row,
                kTransposed ? row : column);
  }

  template <bool kTransposed>
  static JF_DEVICE Entry<kTransposed> entry_at(const rule::Site& own, int r, int c) {
    const int down = 8 * r, across = c / 2 * 8 + c % 2;
    return {own, kTransposed ? across : down, kTransposed ? down : across};
  }

  // Calls visit(entry, r, c) for each of a thread's entries, a group of 8 columns at a time, and
  // end_group(group) after each.
  template <typename Fragment, bool kTransposed, typename Visit, typename EndGroup>
  static JF_DEVICE void by_entry(const rule::Site& own, Visit visit, EndGroup end_group) {
    in_runs<Fragment::kPerRow / 2, Rule::kGroupsInARun>([&](int group) {
#pragma unroll
      for (int i = 0; i < 2 * Fragment::kRows; ++i) {
        const int r = i / 2, c = 2 * group + i % 2;
        visit(entry_at<kTransposed>(own, r, c), r, c);
      }
      end_group(group);
    });
  }

  // For a whole warp: brings a tile's parts of the vectors into the L1 cache.
  JF_DEVICE void prefetch_vectors(const Sequence& sequence, int head, int origin, Span queries,
                                  Span keys) const {
    const rule::Site first = site(sequence, head, origin, queries.begin, keys.begin);
    const int height = queries.end - queries.begin, width = keys.end - keys.begin;
    const auto fetch = [](const auto* vector, int count) {
      constexpr int kPerSector = 32 / sizeof(*vector);
      prefetch_to_l1(vector + lesser(lane_index() * kPerSector, count - 1));
    };
    Rule::for_each_vector(
        first, [&](const auto* of_queries) { fetch(of_queries + first.query_index(), height); },
        [&](const auto* of_keys) { fetch(of_keys + first.key_index(), width); },
        [&](const auto* of_diagonals) {
          fetch(of_diagonals + first.diagonal_index() - (height - 1), height + width - 1);
        });
  }

 private:
  const RuleOperands& operands_;
};

template <typename Rule>
class RuleMask : RuleSites<Rule> {
 public:
  static constexpr bool kHasRule = true;

  struct Head {
    int diagonal_origin;
  };

  template <typename Job>
  JF_DEVICE explicit RuleMask(const Job& job) : RuleSites<Rule>(job), arrays_(job) {}

  JF_DEVICE Head describe(const Sequence& sequence, int head) const {
    return {this->diagonal_origin(sequence, head)};
  }

  JF_DEVICE void prefetch(const Head& constants, const Sequence& sequence, int head, Span queries,
                          Span keys, int tile_class) const {
    if (tile_class & kMixedRule)
      this->prefetch_vectors(sequence, head, constants.diagonal_origin, queries, keys);
  }

  template <bool kTransposed>
  JF_DEVICE void touch(const Sequence& sequence, int head) const {
    if (Rule::kHasMap) arrays_.touch<kTransposed>(sequence, head);
  }

  JF_DEVICE bool skips_tiles() const { return true; }

  JF_DEVICE int classify(const Sequence& sequence, int head, int query, int key) const {
    const int by_arrays = Rule::kHasMap ? arrays_.classify(sequence, head, query, key) : kVisible;
    query -= query % kMapTile, key -= key % kMapTile;
    const rule::Site first =
        this->site(sequence, head, this->diagonal_origin(sequence, head), query, key);
    const rule::interval::Interval visible =
        Rule::visibility(rule::Tile{first, lesser(sequence.band.rows - query, kMapTile),
                                    lesser(sequence.band.columns - key, kMapTile)});
    return by_arrays == 0 || visible.high == 0 ? 0
           : visible.low == 1                  ? by_arrays
                                               : by_arrays | kMixedRule;
  }

  // For a whole warp: the part of a span of keys that the tile at `query` may see. If transposed,
  // the span is of queries and the tile at a key. Each lane looks at a stretch of many tiles.
  template <bool kTransposed>
  JF_DEVICE Span narrowed(const Sequence& sequence, int head, int at, Span span) const {
    const Span tiles = span.tiles(kMapTile);
    if (tiles.end - tiles.begin <= 2 * kWarpSize) return span;
    const int each = ceil_div(tiles.end - tiles.begin, kWarpSize) * kMapTile;
    const int start = tiles.begin * kMapTile, first = start + lane_index() * each;
    at -= at % kMapTile;
    bool is_seen = first < span.end;
    if (is_seen) {
      const int length = lesser(span.end - first, each);
      const int across =
          lesser((kTransposed ? sequence.band.columns : sequence.band.rows) - at, kMapTile);
      const rule::Site own = this->site(sequence, head, this->diagonal_origin(sequence, head),
                                        kTransposed ? first : at, kTransposed ? at : first);
      const rule::Area<true> area = {own, kTransposed ? length : across,
                                     kTransposed ? across : length};
      is_seen = Rule::visibility(area).high != 0;
    }
    const uint32_t seen = __ballot_sync(~0u, is_seen);
    if (seen == 0) return {};
    return {greater(span.begin, start + (__ffs(seen) - 1) * each),
            lesser(span.end, start + (kWarpSize - __clz(seen)) * each)};
  }

  template <typename Fragment, bool kTransposed>
  JF_DEVICE void hide(Fragment& fragment, float fill, const Head& head,
                      const TileOrigin<kTransposed>& at, int tile_class, bool is_edge) const {
    arrays_.hide(fragment, fill, {}, at, Rule::kHasMap ? tile_class : kVisible, is_edge);
    if (!(tile_class & kMixedRule)) return;
    const rule::Site own = this->template own_site<Fragment>(at, head.diagonal_origin);
    EntryMask visible = {~0u, ~0u};
    Rule::for_each_repeating_term([&](auto bits, auto holds) {
      require<Fragment, kTransposed, decltype(bits)::kValue>(own, holds, visible);
    });
    visible.fill_others(fragment, fill);
    this->template by_entry<Fragment, kTransposed>(
        own,
        [&](const auto& entry, int r, int c) {
          fragment.at(r, c) = Rule::other_terms_hold(entry) ? fragment.at(r, c) : fill;
        },
        [](int) {});
  }

  JF_DEVICE bool sees(const Head& head, const TileOrigin<false>& at) const {
    const rule::Site own = this->site_at(at, head.diagonal_origin);
    return (!Rule::kHasMap || arrays_.sees({}, at)) & Rule::is_visible(rule::LoneEntry{own});
  }

 private:
  // Takes the entries for which a term fails out of `visible`. Within a tile the term depends only
  // on the column's kBits, so it is asked once for all the columns that agree in those.
  template <typename Fragment, bool kTransposed, int kBits, typename Holds>
  static JF_DEVICE void require(const rule::Site& own, Holds holds, EntryMask& visible) {
    constexpr int kOwnBits =
        (kBits & 1) | (kBits >> 2 & 0b11110);  // of a thread's count of columns
    uint32_t agreeing = 1;
#pragma unroll
    for (int bit = 1; bit < kWarpSize; bit *= 2) agreeing |= kOwnBits & bit ? 0 : agreeing << bit;
#pragma unroll
    for (int i = 0; i < Fragment::kRows * Fragment::kPerRow; ++i) {
      const int r = i / Fragment::kPerRow, c = i % Fragment::kPerRow;
      if (c & ~kOwnBits) continue;
      if (!holds(RuleMask::template entry_at<kTransposed>(own, r, c)))
        visible.rows[r] &= ~(agreeing << c);
    }
  }

  ArrayMask arrays_;
};

// The rule's logit has the scale, the cap, ALiBi and the bias in it.
template <typename Rule>
class RuleLogits : RuleSites<Rule> {
 public:
  static constexpr bool kHasRule = true;
  static constexpr bool kMayHide = true;
  static constexpr bool kHasPolynomial = false;
  static constexpr bool kAlwaysDrops = Rule::kHasDropout;
  static constexpr bool kLoadsOrDraws = kAlwaysDrops;
  static constexpr bool kPrefetches = true;
  static constexpr bool kMayBePlain = false;
  static constexpr bool kStreamsBias = false;

  struct Head {
    float scale;
    int diagonal_origin;
  };

  template <typename Job>
  JF_DEVICE explicit RuleLogits(const Job& job)
      : RuleSites<Rule>(job), inputs_(job.params.inputs) {}

  JF_DEVICE bool has_dropout() const { return Rule::kHasDropout; }
  JF_DEVICE bool is_plain() const { return false; }
  JF_DEVICE float factor(const Head&) const { return 1; }
  JF_DEVICE bool needs_sign(const Head&) const { return false; }

  template <typename Fragment>
  JF_DEVICE void apply_sign(Fragment&, const Head&) const {}

  template <Pass kPass>
  JF_DEVICE Head describe(const Sequence& sequence, int head, float scale) const {
    return {scale, this->diagonal_origin(sequence, head)};
  }

  JF_DEVICE void prefetch(const Head& constants, const Sequence& sequence, int head, Span queries,
                          Span keys) const {
    this->prefetch_vectors(sequence, head, constants.diagonal_origin, queries, keys);
    if (kHasBias) prefetch_bias(inputs_, sequence.batch, head, queries, keys);
  }

  template <typename Fragment>
  JF_DEVICE void touch(const TileOrigin<false>& at) const {
    if (kHasBias) touch_bias<Fragment>(inputs_.bias, at);
  }

  template <typename Fragment, typename FreeRegisters>
  JF_DEVICE void apply(Fragment& scores, const Head& head, const TileOrigin<false>& at,
                       FreeRegisters free_registers) const {
    if (Rule::kGathers) free_registers();
    const rule::Site own = this->template own_site<Fragment>(at, head.diagonal_origin);
    const float scale = head.scale;
    this->template by_entry<Fragment, false>(
        own,
        [&](const auto& entry, int r, int c) {
          scores.at(r, c) = Rule::logit(entry, scores.at(r, c), scale, bias_at(entry));
        },
        [](int) {});
  }

  // Does `apply`, and takes the scores' tangents to those of the logits, but for the factor that it
  // returns, which is the scale.
  template <typename Fragment>
  JF_DEVICE float push(Fragment& scores, Fragment& d_scores, const Head& head,
                       const TileOrigin<false>& at) const {
    const rule::Site own = this->template own_site<Fragment>(at, head.diagonal_origin);
    const float scale = head.scale;
    this->template by_entry<Fragment, false>(
        own,
        [&](const auto& entry, int r, int c) {
          const float product = scores.at(r, c), bias = bias_at(entry);
          scores.at(r, c) = Rule::logit(entry, product, scale, bias);
          d_scores.at(r, c) *= Rule::slope(entry, product, scale, bias);
        },
        [](int) {});
    return scale;
  }

  JF_DEVICE float at_entry(float score, const Head& head, const TileOrigin<false>& at) const {
    const rule::Site own = this->site_at(at, head.diagonal_origin);
    return Rule::logit(rule::LoneEntry{own}, score, head.scale, bias_at(rule::LoneEntry{own}));
  }

  // Takes one logit's gradient to its score's, but for the scale, and may add to the others.
  JF_DEVICE float pull_entry(float score, float d_logit, const Head& head,
                             const TileOrigin<false>& at, const AttentionBackwardParams& params,
                             bool adds_gradients) const {
    const rule::Site own = this->site_at(at, head.diagonal_origin);
    const rule::LoneEntry entry = {own};
    typename Rule::Gradients no_sums;
    return Rule::pull(entry, score, head.scale, bias_at(entry), d_logit, d_logit != 0, 0, 0,
                      no_sums, rule::GradientTarget{own, adds_gradients}, [&](float term) {
                        add_if(adds_gradients && term != 0, entry_in<float>(params.d_bias, at),
                               term);
                      });
  }

  // With P = exp2(z - row_max - lse) and dz = P * (dP - delta), the rule's `pull` turns dz into dS
  // and into the terms of its operands' gradients. See Policy::make_gradients.
  template <typename Fragment, typename Describe, typename Hide, typename Products,
            typename RoundWeights>
  JF_DEVICE void gradients(Fragment& p, Fragment& ds, const Head& head, const DrawSource& draws,
                           Describe tile, Hide hide, Products products,
                           RoundWeights round_weights) const {
    KeptEntries<4 * Fragment::kPerRow, true> kept;
    if (Rule::kHasDropout) kept = draw_kept<Fragment>(inputs_.dropout, draws, tile().at);
    const float scale = head.scale;
    const rule::Site own = this->template own_site<Fragment>(tile().at, head.diagonal_origin);
    const float* const row_maxes = own_stats<Fragment>(tile().row_max);
    const float* const lses = own_stats<Fragment>(tile().lse);
    if (!tile().is_row_max_shared) __builtin_assume(__isGlobal(row_maxes));
    const auto weight_of = [&](const auto& entry, float score) {
      const float logit = Rule::logit(entry, score, scale, bias_at(entry));
      return QueryStats{row_maxes[entry.query_step], lses[entry.query_step]}
          .template weight_of<Rule::kWeightBoost>(logit);
    };
    if (tile().has_huge_logits) {
      products.wait_early();
      zero_dp_of_sole_keys(ds, tile().lse);
    }
    products.wait_for_scores();
    // Unless a derivative needs the scores, they become the weights while dP is still on its way.
    if constexpr (!Rule::kPullNeedsScore) {
      this->template by_entry<Fragment, true>(
          own, [&](const auto& entry, int r, int c) { p.at(r, c) = weight_of(entry, p.at(r, c)); },
          [](int) {});
    }
    hide(Rule::kPullNeedsScore ? -kInfinity<float> : 0);
    p.pin();
    products.wait_for_both();

    const rule::Site again = this->template own_site<Fragment>(tile().at, head.diagonal_origin);
    const rule::GradientTarget target = {again, tile().adds_gradients, Fragment::kPerRow / 2};
    const float* const deltas = own_stats<Fragment>(tile().delta);
    const BiasTable& d_bias = tile().params.d_bias;
    typename Rule::Gradients sums;
    this->template by_entry<Fragment, true>(
        again,
        [&](const auto& entry, int r, int c) {
          const float score = p.at(r, c);
          float weight = score;
          if (Rule::kPullNeedsScore)
            weight = score == -kInfinity<float> ? 0 : weight_of(entry, score);
          const bool is_kept = !Rule::kHasDropout || kept.has(r, c);
          const float d_weight = !Rule::kHasDropout ? ds.at(r, c)
                                 : is_kept          ? inputs_.dropout.boost * ds.at(r, c)
                                                    : 0;
          const auto add_to_bias = [&](float term) {
            add_if(target.is_enabled && term != 0, address_of<float>(d_bias, entry), term);
          };
          ds.at(r, c) = Rule::pull(entry, score, scale, bias_at(entry),
                                   weight * (d_weight - deltas[entry.query_step]), weight != 0, r,
                                   c, sums, target, add_to_bias);
          p.at(r, c) = is_kept ? weight : 0;
        },
        [&](int group) { sums.end_group(target, group); });
    round_weights();
  }

 private:
  using Bias = typename Rule::Bias;
  static constexpr bool kHasBias = !std::is_same_v<Bias, void>;

  template <typename Fragment>
  static JF_DEVICE const float* own_stats(const float* of_tile) {
    return static_cast<const float*>(__builtin_assume_aligned(of_tile + Fragment::column(0), 8));
  }

  template <typename Element, typename Entry>
  static JF_DEVICE Element* address_of(const BiasTable& table, const Entry& entry) {
    const rule::Site& site = entry.site;
    return row_in<Element>(table, site.batch, site.head, site.query + entry.query_step) +
           lesser(entry.j(), table.width - 1);
  }

  template <typename Entry>
  JF_DEVICE float bias_at(const Entry& entry) const {
    if constexpr (kHasBias) return convert<float>(*address_of<const Bias>(inputs_.bias, entry));
    return 0;
  }

  const AttentionInputs& inputs_;
};

// What a compiled program's host needs to know of a kernel. Its mangled name spells the numbers.
template <int kSharedBytes, int kJobBytes>
__device__ bool kSizes;

}  // namespace jax_fused
