// A policy is all that a kernel knows of the options. It answers these questions:
//
//   What is the logit of a score?                        Logits::apply
//   What is the gradient of the score?                   Logits::gradients
//   What is the tangent of the logit?                    Logits::push
//   Is a tile of scores hidden, whole or mixed?          Mask::classify
//   Which entries of a tile that isn't whole are hidden? Mask::hide
//
// Keys that aren't evenly spaced are asked about an entry at a time, with Logits::at_entry,
// Logits::pull_entry and Mask::sees.
//
// Every attention kernel takes one as a template argument. A policy is only a view of the kernel's
// parameters, so making one costs nothing.
#pragma once

#include "kernels/attention/core/online_softmax.cuh"
#include "kernels/attention/policy/array_mask.cuh"
#include "kernels/attention/policy/builtin_logits.cuh"
#include "kernels/attention/policy/dropout.cuh"

namespace jax_fused {

// A kernel's one parameter: its job, and what its policy reads beyond the job's inputs.
template <typename Job, typename Operands>
struct WithOperands : Job {
  Operands operands;
};

struct NoOperands {};

template <typename LogitsPart, typename MaskPart, typename OperandsType>
struct Policy {
  using Logits = LogitsPart;
  using Mask = MaskPart;
  using Operands = OperandsType;

  static constexpr bool kReadsPositions = Logits::kHasRule || Mask::kHasRule;

  // What stays the same for one head of one sequence. It is worked out once, by the producer.
  struct Head {
    typename Logits::Head logits;
    DrawSource draws;
    typename Mask::Head mask;
  };

  const AttentionInputs& inputs;
  Logits logits;
  Mask mask;

  template <typename Job>
  JF_DEVICE explicit Policy(const Job& job) : inputs(job.params.inputs), logits(job), mask(job) {}

  // Whether the running maximum must never lag, as the caller wants each row's greatest logit.
  JF_DEVICE bool is_exact() const { return static_cast<int>(inputs.options.exact_top); }

  template <Pass kPass>
  JF_DEVICE Head describe(const Sequence& sequence, int head, float scale) const {
    return {logits.template describe<kPass>(sequence, head, scale),
            logits.has_dropout() ? DrawSource::of(inputs.dropout, sequence, head) : DrawSource{},
            mask.describe(sequence, head)};
  }

  // For a whole warp of a producer: fetches what the consumers will read for a tile into a cache.
  JF_DEVICE void prefetch(const Head& constants, const Sequence& sequence, int head, Span queries,
                          Span keys, int tile_class) const {
    logits.prefetch(constants.logits, sequence, head, queries, keys);
    mask.prefetch(constants.mask, sequence, head, queries, keys, tile_class);
  }

  // The keys for which the rows from `first` on need no `is_edge` in `finish_logits`.
  JF_DEVICE Span inner_keys(const Head& head, const Sequence& sequence, int first, int rows) const {
    // Rows beyond the sequence's end aren't stored, so they may see anything.
    const int stored = lesser(rows, sequence.queries.size - first);
    return logits.needs_sign(head.logits) ? Span{} : sequence.band.seen_by_all(first, stored);
  }

  // The second half of making logits, after `logits.apply`: puts -inf where a key is hidden. They
  // are then in base 2, but for `logits.factor`.
  template <typename Fragment>
  JF_DEVICE void finish_logits(Fragment& scores, const Head& head, const TileOrigin<false>& at,
                               int tile_class, bool is_edge) const {
    if (is_edge && logits.needs_sign(head.logits)) logits.apply_sign(scores, head.logits);
    mask.hide(scores, -kInfinity<float>, head.mask, at, tile_class, is_edge);
  }

  // Turns logits into weights that aren't normalised yet.
  template <bool kFirst, typename T, typename Fragment>
  JF_DEVICE Correction absorb(OnlineSoftmax<T>& softmax, Fragment& scores, float factor) const {
    return softmax.template absorb<kFirst, Logits::kMayHide>(
        scores, factor, is_exact() ? 0 : OnlineSoftmax<T>::kRescaleThreshold);
  }

  // Whether to speculate on the next tile. A maximum that has just grown often grows again.
  template <typename T>
  JF_DEVICE bool should_speculate(const OnlineSoftmax<T>& softmax, float factor,
                                  bool has_max_moved) const {
    return softmax.can_speculate(factor) && !has_max_moved && !is_exact();
  }

  // `absorb` for a kernel that has registers for the rounded weights beside the logits. It tries a
  // speculative softmax first if `speculates`, and keeps that up to date.
  template <typename T, typename Fragment, typename Rounded>
  JF_DEVICE Correction weigh(OnlineSoftmax<T>& softmax, Fragment& scores, float factor,
                             Rounded& rounded, bool& speculates) const {
    const auto round = [&](const Fragment& weights) {
      rounded.assign(weights);
      rounded.pin();
      return true;
    };
    if (speculates && softmax.speculate(scores, Scaled{factor}, round)) return {{1, 1}, false};
    scores.pin();
    const Correction correction = absorb<false>(softmax, scores, factor);
    speculates = should_speculate(softmax, factor, correction.is_needed);
    round(scores);
    return correction;
  }

  // Turns transposed fragments of the scores and of dP into the weights for dV, and dS. Neither
  // leaves with its constant factor, which is dropout's boost and the scale.
  //
  // tile() gives a GradientTile. It is a function so that each field is read from shared memory
  // where it is used, and takes no register before.
  // The fragments may still be on their way: `products` has wait_for_scores() and wait_for_both(),
  // to be called once each, and wait_early() for a rare branch that needs both before that.
  // `round_weights` is called as soon as `p` is final, which frees its registers.
  template <typename Fragment, typename Describe, typename Products, typename RoundWeights>
  JF_DEVICE void make_gradients(Fragment& p, Fragment& ds, const Head& head, Describe tile,
                                Products products, RoundWeights round_weights) const {
    const auto hide = [&](float fill) {
      mask.hide(p, fill, head.mask, tile().at, tile().tile_class, tile().is_edge);
    };
    logits.gradients(p, ds, head.logits, head.draws, tile, hide, products, round_weights);
  }
};

template <Features kFeatures>
using BuiltinPolicy = Policy<BuiltinLogits<kFeatures>, ArrayMask, NoOperands>;

}  // namespace jax_fused
