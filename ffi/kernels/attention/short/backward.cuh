// The backward pass over short sequences, in one kernel. A step is one whole head of one sequence,
// and each warp takes 16 of its keys against all of its queries:
//
//   delta = diag(O dO^T) - dLSE
//   S^T = K Q^T;  dP^T = V dO^T;  P, dS = the policy's weights and gradients
//   dV = P^T dO;  dK = dS^T Q;  dQ = dS K
//
// Only dS goes through shared memory, for dQ. What is summed over steps waits there too: dK and dV
// over the heads of a group, and a bias's gradient over the batch entries that share the bias.
#pragma once

#include "kernels/attention/core/store_rows.cuh"
#include "kernels/attention/short/block.cuh"
#include "kernels/common/remainder.cuh"

namespace jax_fused::short_sequences {

// A place in shared memory where each thread of a block keeps its part of some fragments.
template <typename Fragment>
class Stash {
 public:
  JF_DEVICE Stash(uint8_t* first, int index)
      : own_(reinterpret_cast<float4*>(first) +
             (index * (blockDim.x / kWarpSize) + thread_index() / kWarpSize) * kPieces * kWarpSize +
             lane_index()) {}

  JF_DEVICE void keep(const Fragment& sums) const {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const float* x = sums.values + 4 * i;
      own_[i * kWarpSize] = {x[0], x[1], x[2], x[3]};
    }
  }

  JF_DEVICE void add_to(Fragment& sums) const {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const float4 kept = own_[i * kWarpSize];
      float* x = sums.values + 4 * i;
      x[0] += kept.x, x[1] += kept.y, x[2] += kept.z, x[3] += kept.w;
    }
  }

 private:
  static constexpr int kPieces = Fragment::kPerRow / 2;

  float4* own_;
};

struct BackwardStep {
  // The numbers of its first rows.
  uint32_t d_output;
  uint32_t output;
  uint32_t remainder;
  uint32_t lse;
  uint32_t d_lse;
  uint32_t split_lse;
  bool is_last_member;
  // Whether the block's entries before and after this one add to the same gradient of the bias.
  bool has_bias_sums;
  bool keeps_bias_sums;
};

template <typename T, int kQueries, typename Policy>
class Backward : public Block<T, Policy, AttentionBackwardParams, BackwardStep> {
  using Base = Block<T, Policy, AttentionBackwardParams, BackwardStep>;

#if __CUDA_ARCH__ >= 1000
  static constexpr int kRegistersForHalves = 136;
#else
  static constexpr int kRegistersForHalves = 128;
#endif

 public:
  // As few as do without spills, for more blocks in flight. A rule may need any number.
  static constexpr int kRegisters = Policy::kReadsPositions ? (kQueries <= 32 ? 168 : 255)
                                    : kQueries <= 16        ? 80
                                    : kQueries <= 32        ? 96
                                    : kIsHalf<T>            ? kRegistersForHalves
                                                            : 168;

  using Base::Base;

  JF_DEVICE void run() const {
    this->for_each_task(
        [&](const HeadStep& step, const Sequence& own) { return describe(step, own); },
        [&](const Task& task) { load(task); }, [&](const Task& task) { differentiate(task); });
  }

 private:
  using Base::inputs, Base::job_, Base::key, Base::layout, Base::own_row, Base::params,
      Base::policy, Base::query, Base::shape, Base::value, Base::warp, Base::shared;
  using Chunk = typename Base::Chunk;
  using Task = typename Base::Task;
  using Tile = typename Base::Tile;
  using Scores = Sums<kQueries>;
  using Held = sm80::HeldRows<T, kQueries>;

  JF_DEVICE Tile d_output(const Task& task) const {
    return {shared(task.queries_at + layout().d_output), layout().of_values.pitch};
  }
  JF_DEVICE Tile output(const Task& task) const {
    return {shared(task.queries_at + layout().output), layout().of_values.pitch};
  }
  JF_DEVICE bool has_remainder() const { return kIsHalf<T> && params().output_remainder.data; }
  JF_DEVICE Tile remainder(const Task& task) const {
    return {shared(task.queries_at + layout().remainder), layout().of_values.pitch};
  }
  JF_DEVICE Tile exchanged(const Task& task) const {
    return {shared(task.queries_at + layout().output), layout().exchange_pitch};
  }
  JF_DEVICE StagedStats<kQueries>& stats(const Task& task) const {
    return *reinterpret_cast<StagedStats<kQueries>*>(shared(task.queries_at + layout().stats));
  }

  JF_DEVICE BackwardStep describe(const HeadStep& step, const Sequence& sequence) const {
    const Schedule& schedule = job_.plan.schedule;
    const auto first_in = [&](const BatchOperand& array) {
      return this->first_in(array, sequence, step.head);
    };
    const auto shares_bias = [&](bool exists, int entries_on) {
      const RowsOperand& rows = params().d_bias.rows;
      const int other = step.batch + entries_on * schedule.period.value<int>();
      return layout().keeps_bias_sums() && exists && rows.batch(other) == rows.batch(step.batch);
    };
    return {first_in(params().d_output),
            first_in(params().output),
            first_in(params().output_remainder),
            first_in(params().lse),
            first_in(params().d_lse),
            first_in(params().split_lse),
            step.member == schedule.members.value<int>() - 1,
            shares_bias(!step.is_first_entry, -1),
            shares_bias(!step.is_last_entry, 1)};
  }

  JF_DEVICE void load(const Task& task) const {
    const Band band = task.sequence.band;
    const BackwardStep first = task.extra;
    const auto load_like_output = [&](const Tile& to, const BatchOperand& array, uint32_t row) {
      this->load_rows(to, layout().of_values, array.data, inputs().results, row, band);
    };
    this->load_queries(task);
    load_like_output(d_output(task), params().d_output, first.d_output);
    load_like_output(output(task), params().output, first.output);
    if (has_remainder())
      load_like_output(remainder(task), params().output_remainder, first.remainder);
    StagedStats<kQueries>& to = stats(task);
#pragma unroll 1
    for (int row = threadIdx.x; row < band.rows; row += blockDim.x) {
      const auto source = [&](const BatchOperand& array, uint32_t of_first, int floats) {
        return static_cast<const float*>(array.data) +
               (of_first + row * inputs().results.token_rows) * floats;
      };
      sm80::start_copy(to.lse + row, source(params().lse, first.lse, 1));
      if (params().d_lse.data != nullptr)
        sm80::start_copy(to.delta + row, source(params().d_lse, first.d_lse, 1));
      if (params().split_lse.data != nullptr) {
        sm80::start_copy(to.row_max + row, source(params().split_lse, first.split_lse, 2));
        sm80::start_copy(to.log_sum + row, source(params().split_lse, first.split_lse, 2) + 1);
      }
    }
  }

  // Turns the loaded statistics into a GradientTile's. Says whether any of this thread's is huge.
  JF_DEVICE bool prepare_stats(const Task& task, int live_rows) const {
    const Sequence& sequence = task.sequence;
    StagedStats<kQueries>& own = stats(task);
    bool has_huge_logits = false;
#pragma unroll 1
    for (int first = own_row(); first < kQueries; first += layout().warps * kWarpRows) {
      const auto times_d_output = [&](const Tile& rows) {
        return sm80::product<T, kWarpRows>(layout().of_values.steps,
                                           rows.from(first, 0).left_rows(),
                                           d_output(task).from(first, 0).right_rows());
      };
      auto dots = times_d_output(output(task));
      if (has_remainder()) {
        const auto more = times_d_output(remainder(task));
        dots.for_each(
            [&](float& dot, int r, int c) { dot = with_remainder<T>(dot, more.at(r, c)); });
      }
      // A quad's lanes hold both of its rows' entries on the diagonal in one lane, which passes the
      // second to its neighbour.
      const int lane = lane_index(), holder = lane / 4 * 4 + lane / 8;
      const bool is_odd = lane / 4 % 2;
      const float second = __shfl_xor_sync(~0u, is_odd ? dots.at(1, 3) : dots.at(1, 2), 1);
      const float dot = lane != holder ? second : is_odd ? dots.at(0, 1) : dots.at(0, 0);
      if (lane / 2 != holder / 2) continue;
      const int row = first + lane / 4 + (lane == holder ? 0 : 8);
      const float lse = row < live_rows ? own.lse[row] : -kInfinity<float>;
      const QueryStats query = QueryStats::of(params(), lse, {own.row_max[row], own.log_sum[row]},
                                              dot, params().d_lse.data ? own.delta[row] : 0);
      own.row_max[row] = query.row_max;
      own.log_sum[row] = query.lse;
      own.delta[row] = query.delta;
      has_huge_logits |= query.is_huge;
      if (params().delta != nullptr && row < sequence.queries.size) {
        params().delta[inputs().result_row(sequence.batch, sequence.queries.start + row,
                                           task.step.head)] = query.delta;
      }
    }
    return has_huge_logits;
  }

  JF_DEVICE void differentiate(const Task& task) const {
    if (!task.has_rows()) return;
    const Sequence& sequence = task.sequence;
    const bool has_huge_logits = __syncthreads_or(prepare_stats(task, sequence.band.rows));
    if (own_row() < rows_of_keys(task)) differentiate_keys(task, has_huge_logits);
    __syncthreads();
    write_d_query(task, sequence.band.rows, task.scale);
  }

  // Those that the warps take. A packed sequence may leave some warps none.
  static JF_DEVICE int rows_of_keys(const Task& task) {
    return round_up(greater(task.sequence.keys.size, 1), kWarpRows);
  }

  JF_DEVICE void differentiate_keys(const Task& task, bool has_huge_logits) const {
    const Sequence& sequence = task.sequence;
    Scores p = sm80::product<T, kQueries>(
        layout().of_keys.steps, key(task).from(own_row(), 0).left_rows(), query(task).right_rows());
    Scores ds = sm80::product<T, kQueries>(layout().of_values.steps,
                                           value(task).from(own_row(), 0).left_rows(),
                                           d_output(task).right_rows());
    const Span inner = sequence.band.transposed().seen_by_all(own_row(), kWarpRows);
    const TileOrigin<true> at = {sequence, task.step.head, own_row(), 0};
    const int tile_class = task.tile_class;
    // A rule adds up its own gradients. Those of the bias and slopes are sums of dS, taken below.
    const GradientTile tile = {params(),
                               at,
                               tile_class,
                               tile_class & kMixedArrays || !inner.holds(0, kQueries),
                               Policy::Logits::kHasRule,
                               has_huge_logits,
                               stats(task).log_sum,
                               stats(task).delta,
                               stats(task).row_max,
                               true};
    policy().make_gradients(p, ds, task.constants, [&] { return tile; }, FinishedProducts(), [] {});
    const Held weights = sm80::held<T>(p), d_scores = sm80::held<T>(ds);
    exchanged(task).from(own_row(), 0).store(d_scores);
    if constexpr (!Policy::Logits::kHasRule) add_bias_gradients(task, ds, at);
    write_by_keys(task, weights, d_output(task), params().d_value, shape().value_size,
                  layout().d_value_sums, inputs().dropout.boost);
    write_by_keys(task, d_scores, query(task), params().d_key, shape().head_size,
                  layout().d_key_sums, task.scale);
  }

  JF_DEVICE void add_bias_gradients(const Task& task, Scores& ds,
                                    const TileOrigin<true>& at) const {
    if (params().d_slopes.data != nullptr) add_slope_gradient(ds, params().d_slopes, at);
    const BiasTable& d_bias = params().d_bias;
    if (d_bias.rows.data == nullptr) return;
    const Stash<Scores> sums(shared(layout().bias_sums), task.step.member);
    if (task.extra.has_bias_sums) sums.add_to(ds);
    task.extra.keeps_bias_sums ? sums.keep(ds) : add_bias_gradient(ds, d_bias, at);
  }

  // dK or dV, which is `left` times `right`, summed over the group.
  JF_DEVICE void write_by_keys(const Task& task, const Held& left, const Tile& right, void* array,
                               int size, int sums_offset, float factor) const {
    const RowLayout& rows = params().of_d_key;
    const int64_t first = rows.row_in_slot(
        rows.token(task.sequence.batch, task.sequence.keys.start + own_row()), task.step.key_head);
    const RowsTarget<T> target = {static_cast<T*>(array) + first * size,
                                  int64_t{rows.token_rows} * size,
                                  task.sequence.keys.size - own_row(), size};
#pragma unroll 1
    for (int column = 0; column < size; column += kChunkColumns) {
      Chunk sums = {};
      sm80::add_product<T, kQueries>(&sums, left.left(), right.from(0, column).right_columns());
      const Stash<Chunk> earlier(shared(sums_offset), column / kChunkColumns);
      if (task.step.member > 0) earlier.add_to(sums);
      if (task.extra.is_last_member) {
        store_rows(sums, {factor, factor}, target.from_column(column));
      } else {
        earlier.keep(sums);
      }
    }
  }

  // The warps take the chunks in turn.
  JF_DEVICE void write_d_query(const Task& task, int live_rows, float scale) const {
    constexpr int kParts = kQueries / kWarpRows;
    const Extent queries = task.sequence.queries;
    const int size = shape().head_size, chunks = kParts * ceil_div(size, kChunkColumns);
#pragma unroll 1
    for (uint32_t chunk = warp(); chunk < chunks; chunk += layout().warps) {
      const int row = chunk % kParts * kWarpRows, column = chunk / kParts * kChunkColumns;
      if (row >= queries.size) continue;
      const Chunk sums = sm80::product<T, kChunkColumns>(
          rows_of_keys(task) / sm80::kStepDepth<T>, exchanged(task).from(0, row).left_columns(),
          key(task).from(0, column).right_columns());
      const auto write = [&](auto type, float factor) {
        using Out = decltype(type);
        // Rows beyond the length are zero even if the scale is NaN.
        const auto of_row = [&](int r) { return row + sums.row(r) < live_rows ? factor : 0; };
        const RowsTarget<Out> target = {
            params().template d_query_at<Out>(task.sequence.batch, queries.start + row,
                                              task.step.head),
            params().d_query_stride(), queries.size - row, size};
        store_rows(sums, {of_row(0), of_row(1)}, target.from_column(column));
      };
      params().unscaled_d_query ? write(float(), 1) : write(T(), scale);
    }
  }
};

}  // namespace jax_fused::short_sequences
