// What the two passes over short sequences share: a block's loop over its steps, and their keys.
#pragma once

#include "kernels/attention/policy/policy.cuh"
#include "kernels/attention/short/plan.h"
#include "kernels/sm80/padded_tile.cuh"

namespace jax_fused::short_sequences {

template <typename Kernel>
__global__ void __maxnreg__(Kernel::kRegisters)
    main_kernel(const __grid_constant__ typename Kernel::Job job) {
  Kernel(job).run();
}

// `Extra` is what one pass adds to the description of a step.
template <typename T, typename Policy, typename Params, typename Extra>
class Block {
 public:
  using Job = WithOperands<Work<Params>, typename Policy::Operands>;

  // A launch takes only as much of this as its layout needs.
  struct Shared {
    uint8_t bytes[sm80::kMaxSharedBytes];
  };

  JF_DEVICE explicit Block(const Job& job) : job_(job) {}

 protected:
  static constexpr bool kIsBackward = std::is_same_v<Params, AttentionBackwardParams>;

  using Tile = sm80::PaddedTile<T>;
  using Chunk = Sums<kChunkColumns>;

  // A step, with all that its threads would otherwise each work out.
  struct alignas(16) Task {
    typename Policy::Head constants;
    Sequence sequence;
    HeadStep step;
    int index;  // among the block's
    int keys;   // to load, for all heads of the group
    int tile_class;
    float scale;
    int queries_at;  // the offsets of its stages
    int keys_at;
    uint32_t first_query;  // the numbers of its first rows
    uint32_t first_key;
    uint32_t first_value;
    Extra extra;

    JF_DEVICE bool has_rows() const { return (sequence.queries.size | sequence.keys.size) != 0; }
  };
  static_assert(sizeof(Task) <= kTaskBytes);

  // describe(step, sequence) gives a step's Extra, and `load` starts the copies for its queries.
  template <typename Describe, typename Load, typename Compute>
  JF_DEVICE void for_each_task(Describe describe, Load load, Compute compute) const {
    const int count = BlockSteps(job_.plan.schedule, blockIdx.x).count();
    const bool loads_ahead = layout().stages > 1;
    const auto task_at = [](uint32_t index) -> Task& {
      return *reinterpret_cast<Task*>(shared(index % kTaskSlots * kTaskBytes));
    };
#pragma unroll 1
    for (int ahead = 0; ahead - loads_ahead < count; ++ahead) {
      if (ahead < count) {
        // Describing a step takes longer than a small one's arithmetic, so lanes share that work.
        if (ahead % kTasksAtOnce == 0) {
          if (const int own = ahead + thread_index(); own < lesser(ahead + kTasksAtOnce, count))
            fill(task_at(own), own, describe);
          __syncthreads();
        }
        const Task& task = task_at(ahead);
        // The next descriptions may overwrite these only after a barrier.
        if (!task.has_rows() && !loads_ahead && (ahead + 1) % kTasksAtOnce != 0) continue;
        if (task.has_rows()) {
          if (task.step.member == 0) load_keys(task);
          load(task);
        }
        if (inputs().has_map())
          policy().mask.template touch<kIsBackward>(task.sequence, task.step.head);
      }
      sm80::commit_copies();
      if (ahead < loads_ahead) continue;
      loads_ahead ? sm80::wait_copies<1>() : sm80::wait_copies<0>();
      __syncthreads();
      compute(task_at(ahead - loads_ahead));
      __syncthreads();
    }
  }

  // The number of a step's first row in an array that lies as the forward results do.
  JF_DEVICE uint32_t first_in(const BatchOperand& array, const Sequence& sequence, int head) const {
    return inputs().result_row(array.batch(sequence.batch), sequence.queries.start, head);
  }

  // Starts to fill a tile of queries, or one like it. With no key to see, not even a NaN in it
  // counts.
  JF_DEVICE void load_rows(const Tile& to, const sm80::RowFormat& format, const void* array,
                           const RowLayout& rows, uint32_t first, const Band& band) const {
    to.load(format, layout().query_rows, array, first, rows.token_rows,
            band.columns == 0 ? 0 : band.rows);
  }

  JF_DEVICE void load_queries(const Task& task) const {
    load_rows(query(task), layout().of_keys, inputs().query.data, inputs().query.layout,
              task.first_query, task.sequence.band);
  }

  JF_DEVICE const Params& params() const { return job_.params; }
  JF_DEVICE const AttentionInputs& inputs() const { return job_.params.inputs; }
  JF_DEVICE const AttentionShape& shape() const { return inputs().shape; }
  JF_DEVICE const Layout& layout() const { return job_.plan.layout; }
  JF_DEVICE Policy policy() const { return Policy(job_); }
  static JF_DEVICE int warp() { return threadIdx.x / kWarpSize; }
  static JF_DEVICE int own_row() { return warp() * kWarpRows; }
  static JF_DEVICE uint8_t* shared(int offset) { return shared_storage<Shared>().bytes + offset; }

  JF_DEVICE Tile query(const Task& task) const {
    return {shared(task.queries_at), layout().of_keys.pitch};
  }
  JF_DEVICE Tile key(const Task& task) const {
    return {shared(task.keys_at), layout().of_keys.pitch};
  }
  JF_DEVICE Tile value(const Task& task) const {
    return {shared(task.keys_at + layout().value), layout().of_values.pitch};
  }

  template <typename Describe>
  JF_DEVICE void fill(Task& task, int index, Describe describe) const {
    const HeadStep step = BlockSteps(job_.plan.schedule, blockIdx.x).at(index, layout().stages);
    Sequence sequence = sequence_of(step);
    const float scale = entry_of<float>(inputs().scale, sequence.batch);
    const int keys = sequence.band.rows == 0 ? 0 : sequence.band.columns;
    int tile_class = keys > 0 ? kVisible : 0;
    if (tile_class != 0 && policy().mask.skips_tiles())
      tile_class = policy().mask.classify(sequence, step.head, 0, 0);
    // A step with nothing to see still has zeros to write, so it goes on with no keys.
    if (tile_class == 0) sequence.band.columns = 0;
    const auto first_row = [&](const HeadsOperand& array, Extent own, int head) -> uint32_t {
      return array.layout.row(array.batch(sequence.batch), own.start, head);
    };
    constexpr Pass kPass = kIsBackward ? Pass::kBackward : Pass::kForward;
    task = {policy().template describe<kPass>(sequence, step.head, scale),
            sequence,
            step,
            index,
            keys,
            tile_class | kVisible,
            scale,
            layout().queries_at(step.query_stage),
            layout().keys_at(step.key_stage),
            first_row(inputs().query, sequence.queries, step.head),
            first_row(inputs().key, sequence.keys, step.key_head),
            first_row(inputs().value, sequence.keys, step.key_head),
            describe(step, sequence)};
  }

  const Job& job_;

 private:
  // One of another length is another launch's, and has no rows here.
  JF_DEVICE Sequence sequence_of(const HeadStep& step) const {
    if (inputs().sequences == 0)
      return padded_sequence<false, Policy::kReadsPositions>(inputs(), step.batch);
    const Sequence own = packed_sequence(inputs(), 0, step.batch);
    const int length = greater(own.queries.size, own.keys.size);
    return job_.shorter < length && length <= job_.longest ? own : Sequence{};
  }

  JF_DEVICE void load_keys(const Task& task) const {
    const auto load = [&](const Tile& to, const sm80::RowFormat& format, const HeadsOperand& array,
                          uint32_t first) {
      to.load(format, layout().key_rows, array.data, first, array.layout.token_rows, task.keys);
    };
    load(key(task), layout().of_keys, inputs().key, task.first_key);
    load(value(task), layout().of_values, inputs().value, task.first_value);
  }
};

}  // namespace jax_fused::short_sequences
