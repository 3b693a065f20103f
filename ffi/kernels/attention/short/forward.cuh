// The forward pass over short sequences. A step is one whole head of one sequence, and each warp
// takes 16 of its queries against all of its keys:
//
//   S = Q K^T;  P = softmax of the policy's logits of S;  O = P V
//
// Memory is the limit, so blocks are small and many, and the head sizes are loop counts.
#pragma once

#include "kernels/attention/rows/head_rows.cuh"
#include "kernels/attention/short/block.cuh"

namespace jax_fused::short_sequences {

// A task's extra is its sink.
template <typename Types, int kColumns, typename Policy>
class Forward : public Block<typename Types::Product, Policy, AttentionParams, float> {
  using T = typename Types::Product;
  using Base = Block<T, Policy, AttentionParams, float>;

 public:
  static constexpr int kQueries = kMaxLength;
  static constexpr int kKeys = kColumns;
  static constexpr bool kIsWide = false;
  // As few as do without spills, for more blocks in flight. A rule may need any number.
  static constexpr int kLeastRegisters = kKeys > 32 ? 96 : kKeys == 16 && kIsHalf<T> ? 72 : 80;
  static constexpr int kRegisters = Policy::kReadsPositions ? 168 : kLeastRegisters;

  using Base::Base;

  JF_DEVICE void run() const {
    const auto sink = [&](const HeadStep& at, const Sequence& sequence) {
      return sink_of(inputs(), sequence.batch, at.head);
    };
    Spoilt spoilt;
    spoilt.clear();
    this->for_each_task(
        sink, [&](const Task& task) { this->load_queries(task); },
        [&](const Task& task) { attend(task, spoilt); });
    spoilt.redo(job_, own_row(), 0, inputs().shape.value_size, [&](int turn) -> auto& {
      // The tasks' slots are free by now, and spare the registers.
      uint8_t* const slots = Base::shared(2 * Base::warp() * kTaskBytes);
      auto& tile = *reinterpret_cast<typename Tiles::Tile*>(slots);
      Task& task = *reinterpret_cast<Task*>(slots + kTaskBytes);
      static_assert(sizeof(tile) <= kTaskBytes);
      if (lane_index() == 0) {
        this->fill(task, turn, sink);
        tile = whole(task);
      }
      __syncwarp();
      return tile;
    });
  }

 private:
  using Base::inputs, Base::job_, Base::key, Base::layout, Base::own_row, Base::policy, Base::query,
      Base::value;
  using Task = typename Base::Task;
  using Tiles = HeadRows<Types, Forward, Policy, Work<AttentionParams>>;
  using Epilogue = typename Tiles::Epilogue;
  using Scores = Sums<kKeys>;
  using Spoilt = SpoiltTiles<Tiles, 1, 1>;

  static JF_DEVICE auto whole(const Task& task) {
    auto tile = Tiles::whole(task.constants, task.sequence, task.step.head, task.step.key_head, 0,
                             task.extra);
    tile.turn = task.index;
    return tile;
  }

  JF_DEVICE void attend(const Task& task, Spoilt& spoilt) const {
    if (own_row() >= task.sequence.queries.size) return;
    const auto tile = whole(task);
    KeptEntries<kKeys, false> kept = {};
    if (policy().logits.has_dropout())
      kept = Tiles::template draw<Scores>(job_, tile, own_row(), 0);
    Scores logits[1] = {sm80::product<T, kKeys>(layout().of_keys.steps,
                                                query(task).from(own_row(), 0).left_rows(),
                                                key(task).right_rows())};
    Tiles::make_logits(job_, tile, own_row(), task.tile_class, logits);
    Scores& scores = logits[0];
    OnlineSoftmax<T> softmax;
    policy().template absorb<true>(softmax, scores, policy().logits.factor(task.constants.logits));
    if (policy().logits.has_dropout()) Epilogue::drop_weights(job_.params, softmax, scores, kept);
    const auto weights = sm80::held<T>(scores);
    if (Epilogue::sums_rounded_weights(job_.params))
      softmax.add_rounded(sm80::row_sums<T, kKeys>(weights.left()));

    const RowFactors factors = Tiles::template finish<Scores>(job_, tile, own_row(), 0, softmax);
    const auto target = Tiles::output_of(job_, tile, own_row());
    float sum = 0;
#pragma unroll 1
    for (int column = 0; column < inputs().shape.value_size; column += kChunkColumns) {
      typename Base::Chunk output = {};
      sm80::add_product<T, kKeys>(&output, weights.left(),
                                  value(task).from(0, column).right_columns());
      Epilogue::store(job_.params, output, factors, target.from_column(column));
      sum += checksum(softmax, output, inputs().shape.value_size - column);
    }
    spoilt.add_if(is_spoilt(sum), job_, tile, own_row(), 0);
  }
};

}  // namespace jax_fused::short_sequences
