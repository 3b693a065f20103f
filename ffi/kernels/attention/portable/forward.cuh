// The portable forward pass. A block takes one tile of queries past the key tiles that it sees,
// last first. A step's values load during its scores, and the next step's keys during its output.
#pragma once

#include "kernels/attention/online_softmax.cuh"
#include "kernels/attention/portable/rows.cuh"
#include "kernels/attention/query_tile.cuh"
#include "kernels/common/launch.cuh"

namespace jax_fused::portable {

template <typename T, int kHeadSize>
class Forward {
 public:
  static constexpr int kWarps = 4;
  // Two parts of 16 rows a warp halve the reads of shared memory, if their output fits in
  // registers.
  static constexpr int kParts = kHeadSize <= 128 ? 2 : 1;
  static constexpr int kWarpQueries = kParts * kWarpRows;
  static constexpr int kQueries = kWarps * kWarpQueries;
  static constexpr int kKeys = lesser<int>(64, 16384 / (kHeadSize * sizeof(T)));
  static constexpr int kWarpKeys = kKeys / kWarps;  // those that each warp loads

  using Tiles = QueryTiles<T, kQueries, kKeys, Extras::kAny>;
  using Scores = Sums<kKeys>;
  using Kept = KeptEntries<kKeys, false>;

  struct Shared {
    sm80::SharedTile<T, kQueries, kHeadSize> query;
    sm80::SharedTile<T, kKeys, kHeadSize> key;
    sm80::SharedTile<T, kKeys, kHeadSize> value;
    QueryTile tile;          // here it takes no registers
    uint32_t first_rows[2];  // the numbers of the first key and the first value, if not paged
  };
  static_assert(sizeof(Shared) <= sm80::kMaxSharedBytes);

  static cudaError_t launch(const AttentionParams& params, cudaStream_t stream);

  JF_DEVICE explicit Forward(const ForwardWork& work)
      : work_(work), shared_(shared_storage<Shared>()), warp_(uniform(threadIdx.x / kWarpSize)) {}

  JF_DEVICE void run() {
    if (warp_ == 0) {
      const QueryTile described = Tiles::describe(work_, work_.schedule.at(blockIdx.x));
      const auto first_of = [&](const BatchOperand& array) {
        const AttentionShape& shape = inputs().shape;
        const uint32_t row =
            array.batch(described.sequence.batch) * shape.keys + described.sequence.keys.start;
        return row * shape.key_heads + described.key_head;
      };
      if (threadIdx.x == 0) {
        shared_.tile = described;
        shared_.first_rows[0] = first_of(inputs().key);
        shared_.first_rows[1] = first_of(inputs().value);
      }
    }
    __syncthreads();
#pragma unroll
    for (int part = 0; part < kParts; ++part) softmax_[part].clear();
    if (uniform(tile().steps.count) > 0) take_steps();
    write();
  }

 private:
  // The longest runs of terms with which ptxas doesn't spill.
#if __CUDA_ARCH__ >= 900
  static constexpr int kScoreRun = kHeadSize == 128 ? 64 : kHeadSize;
  static constexpr int kOutputRun = kKeys;
#else
  static constexpr int kScoreRun = kHeadSize == 128 ? 32 : kHeadSize;
  static constexpr int kOutputRun = kHeadSize == 128 ? 32 : kKeys;
#endif

  JF_DEVICE const AttentionInputs& inputs() const { return work_.params.inputs; }
  JF_DEVICE const QueryTile& tile() const { return shared_.tile; }
  JF_DEVICE int own_row() const { return warp_ * kWarpQueries; }

  // The first key plus the Sight, or 0 after the last step.
  JF_DEVICE int next_step(StepWalker& walker) const {
    const StepWalker::Step step = walker.take(inputs(), Tiles::sight_at(work_, tile()));
    return uniform(step.sight == 0 ? 0 : tile().last_key - step.index * kKeys + step.sight);
  }

  template <bool kValues>
  JF_DEVICE void load(int step) {
    const AttentionShape& shape = inputs().shape;
    const BatchOperand& array = kValues ? inputs().value : inputs().key;
    const int size = kValues ? shape.value_size : shape.head_size;
    const int row = warp_ * kWarpKeys, key = (step & ~kSightBits) + row;
    const Sequence& sequence = tile().sequence;
    auto& to = kValues ? shared_.value : shared_.key;
    if (inputs().pages.tables.data != nullptr) {
      const KeyPlace place(inputs(), sequence, key + lane_index() % kWarpKeys);
      to.template load<kWarpKeys>(
          row, place.in<T>(inputs(), array, size, sequence.batch, tile().key_head));
    } else {
      const uint32_t heads = shape.key_heads;
      to.template load<kWarpKeys>(
          row, sm80::StridedRows<T>{static_cast<const T*>(array.data), size,
                                    shared_.first_rows[kValues] + key * heads, heads,
                                    sequence.band.columns - key});
    }
    sm80::commit_copies();
  }

  template <typename Tile>
  JF_DEVICE void wait_for(Tile& keys_or_values) {
    sm80::wait_copies<0>();
    keys_or_values.template settle<kWarpKeys>(warp_ * kWarpKeys);
    __syncthreads();
  }

  JF_DEVICE void take_steps() {
    const AttentionShape& shape = inputs().shape;
    shared_.query.template load<kWarpQueries>(
        own_row(), query_rows<T>(shape, inputs().query, shape.head_size, tile().sequence,
                                 tile().head, tile().row + own_row()));
    StepWalker walker(tile().steps.span);
    int step = next_step(walker);
    load<false>(step);
    sm80::wait_copies<0>();
    shared_.query.template settle<kWarpQueries>(own_row());
    do {
      wait_for(shared_.key);
      load<true>(step);
      const int next = next_step(walker), key = step & ~kSightBits;
      // A warp with nothing to see only loads: a short sequence may share a batch with long ones.
      const Span seen = tile().sequence.band.seen_by_any(tile().row + own_row(), kWarpQueries);
      const bool is_seen = uniform(seen.begin < key + kKeys && key < seen.end);
      // Drawn while there are registers for it.
      Kept kept[kParts] = {};
      if (inputs().has_dropout()) {
#pragma unroll
        for (int part = 0; part < kParts; ++part) {
          const int row = tile().row + own_row() + part * kWarpRows;
          kept[part] = Kept::draw(inputs().dropout, tile().draws, row, key);
        }
      }
      Scores scores[kParts] = {};
      if (is_seen) {
        sm80::add_product<T, kHeadSize, kParts, kScoreRun>(
            scores, shared_.query.left_rows(own_row()), shared_.key.right_rows(0));
      }
      wait_for(shared_.value);
      if (next != 0) load<false>(next);
      if (is_seen) {
        take_softmax(scores, step, kept);
        sm80::add_product<T, kKeys, kParts, kOutputRun>(output_, sm80::rounded<T>(scores),
                                                        shared_.value.right_columns(0));
      }
      step = next;
    } while (step != 0);
  }

  JF_DEVICE void take_softmax(Scores (&scores)[kParts], int step, const Kept (&kept)[kParts]) {
    const int key = step & ~kSightBits;
    const auto each_part = [&](auto visit) {
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const int row = tile().row + own_row() + part * kWarpRows;
        visit(scores[part], Corner<false>{tile().sequence, tile().head, row, key});
      }
    };
    float unit = tile().unit;
    // The maximum is taken before scaling, so a negative or NaN scale is applied first.
    if (inputs().soft_cap != 0 || inputs().has_terms() || !(unit >= 0)) {
      each_part([&](Scores& own, const Corner<false>& at) {
        make_logits(own, inputs(), tile().scale_over_cap, unit, tile().slope, at);
      });
      unit = 1;
    }
    const Span plain = tile().sequence.band.seen_by_all(tile().row + own_row(), kWarpQueries);
    if (step & kMixed || !plain.holds(key, kKeys)) {
      each_part([&](Scores& own, const Corner<false>& at) {
        visible_entries<Scores>(inputs(), at, step).fill_others(own, -kInfinity<float>);
      });
    }
    OnlineSoftmax::Correction corrections[kParts];
    bool is_needed = false;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      corrections[part] = softmax_[part].template absorb<false, true>(scores[part], positive(unit));
      is_needed |= corrections[part].is_needed;
    }
    if (is_needed) {
#pragma unroll
      for (int part = 0; part < kParts; ++part) corrections[part].apply(output_[part]);
    }
    if (inputs().has_dropout()) {
#pragma unroll
      for (int part = 0; part < kParts; ++part) kept[part].zero_others(scores[part]);
    }
  }

  JF_DEVICE void write() {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      Tiles::write(work_, tile(), own_row() + part * kWarpRows, softmax_[part], output_[part]);
    }
  }

  const ForwardWork& work_;
  Shared& shared_;
  const int warp_;
  OnlineSoftmax softmax_[kParts];
  Sums<kHeadSize> output_[kParts] = {};
};

template <typename Kernel>
__global__ void __launch_bounds__(Kernel::kWarps* kWarpSize, 1)
    forward(const __grid_constant__ ForwardWork work) {
  Kernel(work).run();
}

template <typename T, int kHeadSize>
cudaError_t Forward<T, kHeadSize>::launch(const AttentionParams& params, cudaStream_t stream) {
  int multiprocessors;
  JF_RETURN_IF_ERROR(count_multiprocessors(&multiprocessors));
  ForwardWork work;
  Tiles::plan(work, params, 2 * multiprocessors);
  return launch_with<Shared, Module::kPortableForward, forward<Forward>>(
      work.schedule.tiles(), kWarps * kWarpSize, stream, work);
}

}  // namespace jax_fused::portable
