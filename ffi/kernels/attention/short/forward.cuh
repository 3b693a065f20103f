// The forward pass over short sequences. A step is one whole head of one sequence, and each warp
// takes 16 of its queries against all of its keys:
//
//   S = Q K^T;  P = softmax of the policy's logits of S;  O = P V
//
// Memory is the limit, so blocks are small and many, and the head sizes are loop counts.
#pragma once

#include "kernels/attention/rows/query_tile.cuh"
#include "kernels/attention/short/block.cuh"

namespace jax_fused::short_sequences {

struct Sink {
  float logit;  // in base 2
};

template <typename T, int kColumns, typename Policy>
class Forward : public Block<T, Policy, AttentionParams, Sink> {
  using Base = Block<T, Policy, AttentionParams, Sink>;

 public:
  static constexpr int kQueries = kMaxLength;
  static constexpr int kKeys = kColumns;
  static constexpr bool kIsWide = false;
  // As few as do without spills, for more blocks in flight. A rule may need any number.
  static constexpr int kRegisters = Policy::kReadsPositions ? 168 : kKeys <= 32 ? 72 : 96;

  using Base::Base;

  JF_DEVICE void run() const {
    this->for_each_task(
        [&](const HeadStep& step) { return Sink{sink_of(inputs(), step.batch, step.head)}; },
        [&](const Task& task) {
          this->load_rows(query(task), layout().of_keys, inputs().query, task.first_query,
                          task.sequence.band);
        },
        [&](const Task& task) { attend(task); });
  }

 private:
  using Base::inputs, Base::job_, Base::key, Base::layout, Base::own_row, Base::policy, Base::query,
      Base::value;
  using Task = typename Base::Task;
  using Tiles = QueryTiles<T, Forward, Policy, typename Base::Job>;
  using Scores = Sums<kKeys>;

  JF_DEVICE void attend(const Task& task) const {
    const TileOrigin<false> at = {task.sequence, task.step.head, own_row(), 0};
    KeptEntries<kKeys, false> kept = {};
    if (policy().logits.has_dropout())
      kept = draw_kept<Scores>(inputs().dropout, task.constants.draws, at);
    Scores scores = sm80::product<T, kKeys>(
        layout().of_keys.steps, query(task).from(own_row(), 0).left_rows(), key(task).right_rows());
    if (!policy().logits.is_plain())
      policy().logits.apply(scores, task.constants.logits, at, [] {});
    const Span inner = policy().inner_keys(task.constants, task.sequence, own_row(), kWarpRows);
    policy().finish_logits(scores, task.constants, at, task.tile_class,
                           task.tile_class & kMixedArrays || !inner.holds(0, kKeys));
    OnlineSoftmax<T> softmax;
    policy().template absorb<true>(softmax, scores, policy().logits.factor(task.constants.logits));
    if (policy().logits.has_dropout()) drop_weights(job_.params, softmax, scores, kept);
    const auto weights = sm80::held<T>(scores);
    if (sums_rounded_weights<T>(job_.params))
      softmax.add_rounded(sm80::row_sums<T, kKeys>(weights.left()));

    typename Tiles::QueryTile tile = {};
    tile.sequence = task.sequence;
    tile.plane = task.sequence.batch;
    tile.head = task.step.head;
    tile.sink = task.extra.logit;
    const RowFactors factors = Tiles::template finish<Scores>(job_, tile, own_row(), softmax);
    RowsTarget<T> target = Tiles::output_of(job_, tile, own_row());
#pragma unroll 1
    for (int column = 0; column < inputs().shape.value_size; column += kChunkColumns) {
      typename Base::Chunk output = {};
      sm80::add_product<T, kKeys>(&output, weights.left(),
                                  value(task).from(0, column).right_columns());
      store_output(job_.params, output, factors, target.from_column(column));
    }
  }
};

}  // namespace jax_fused::short_sequences
