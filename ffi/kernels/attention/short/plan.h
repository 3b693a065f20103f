// How the kernels for short sequences lay out shared memory, and which problems each block takes.
#pragma once

#include "kernels/attention/core/params.h"
#include "kernels/sm80/row_format.h"

namespace jax_fused::short_sequences {

inline constexpr int kMaxLength = 64;
inline constexpr int kChunkColumns = 32;  // of a result, that a warp sums at a time

// The descriptions of some steps are made together, while that of the step before is still in use.
inline constexpr int kTasksAtOnce = 8;
inline constexpr int kTaskSlots = kTasksAtOnce + 1;
inline constexpr int kTaskBytes = 208;

// A warp's scores are 16 rows against one whole side: the keys, or in the backward pass the
// queries. That side's length is the only size that the kernels are compiled for.
inline int columns_for(int length) { return length <= 16 ? 16 : length <= 32 ? 32 : kMaxLength; }

enum class Direction { kForward, kBackward, kBackwardWithRemainder };

// What the backward pass knows of each query. It is loaded as the comments say.
template <int kQueries>
struct StagedStats {
  float lse[kQueries];
  float row_max[kQueries];  // from the split log-sum-exp, if there is one
  float log_sum[kQueries];  // likewise
  float delta[kQueries];    // dLSE
};

// Offsets count bytes. A stage of queries is Q, and in the backward pass also dO, O with any
// remainder, and the rows' statistics. dS later takes the place of O. A stage of keys is K and V.
struct Layout {
  int warps;
  int columns;
  int query_rows;
  int key_rows;
  sm80::RowFormat of_keys;  // and of the queries
  sm80::RowFormat of_values;
  int exchange_pitch;

  int d_output;  // these four within a stage of queries
  int output;
  int remainder;
  int stats;
  int query_stage;
  int value;  // within a stage of keys
  int key_stage;

  // These come between the descriptions of steps and the stages, and may be empty.
  int d_key_sums;  // a warp's dK so far, where heads are grouped
  int d_value_sums;
  int bias_sums;  // for each head of a group
  int stages_start;

  int stages = 1;

  Layout() = default;

  Layout(const AttentionShape& shape, int entry_bytes, Direction direction, bool keeps_bias_sums) {
    const bool is_backward = direction != Direction::kForward;
    warps = ceil_div(is_backward ? shape.keys : shape.queries, kWarpRows);
    columns = columns_for(is_backward ? shape.queries : shape.keys);
    query_rows = is_backward ? columns : warps * kWarpRows;
    key_rows = is_backward ? warps * kWarpRows : columns;
    of_keys = {shape.head_size * entry_bytes, warps * kWarpSize};
    of_values = {shape.value_size * entry_bytes, warps * kWarpSize};
    exchange_pitch = sm80::pitch_of(columns * entry_bytes);

    d_output = query_rows * of_keys.pitch;
    output = d_output + query_rows * of_values.pitch;
    remainder = output + query_rows * of_values.pitch;
    const int outputs = direction == Direction::kBackwardWithRemainder ? 2 : 1;
    stats = output + greater(outputs * query_rows * of_values.pitch, key_rows * exchange_pitch);
    query_stage = is_backward ? stats + query_rows * sizeof(StagedStats<1>) : d_output;
    value = key_rows * of_keys.pitch;
    key_stage = value + key_rows * of_values.pitch;

    const int group = shape.heads / shape.key_heads;
    const auto sums_of = [&](int size) -> int {
      return is_backward && group > 1 ? key_rows * round_up(size, kChunkColumns) * sizeof(float)
                                      : 0;
    };
    d_key_sums = kTaskSlots * kTaskBytes;
    d_value_sums = d_key_sums + sums_of(shape.head_size);
    bias_sums = d_value_sums + sums_of(shape.value_size);
    // The limit keeps a group that is far too large from overflowing.
    const int bias_tiles = keeps_bias_sums ? lesser(group, 1 << 10) : 0;
    stages_start = bias_sums + bias_tiles * key_rows * columns * sizeof(float);
  }

  JF_HOST_DEVICE bool keeps_bias_sums() const { return stages_start > bias_sums; }

  JF_HOST_DEVICE int queries_at(int stage) const {
    return stages_start + stage * (query_stage + key_stage);
  }
  JF_HOST_DEVICE int keys_at(int stage) const { return queries_at(stage) + query_stage; }

  // A last chunk of columns may read past its row's end, into sums that are never stored.
  int bytes() const { return queries_at(stages) + kChunkColumns * sizeof(float); }

  bool fits() const { return bytes() <= sm80::kMaxSharedBytes; }
};

// Packed sequences count as the entries of a batch, each of a launch's greatest length.
inline AttentionShape as_batch(AttentionShape shape, int sequences, int longest) {
  if (sequences > 0) shape.batch = sequences - 1, shape.queries = shape.keys = longest;
  return shape;
}

inline bool takes(const AttentionShape& shape, int entry_bytes, Direction direction) {
  return greater(shape.queries, shape.keys) <= kMaxLength &&
         shape.larger_size() * entry_bytes <= sm80::RowFormat::kMaxBytes &&
         Layout(shape, entry_bytes, direction, false).fits();
}

// One head of one batch entry.
struct HeadStep {
  int batch;
  int head;
  int key_head;
  int member;  // of the heads that the block takes in turn
  bool is_first_entry;
  bool is_last_entry;
  int query_stage;
  int key_stage;
};

// A block takes some heads that share their keys through a run of batch entries. Neighbouring
// blocks take neighbouring heads, whose rows share cache lines. Runs are short, so that those
// blocks can't drift apart.
struct Schedule {
  int batch;
  int run;
  Divisor period;   // how far apart a run's entries lie
  Divisor members;  // the heads of a block
  Divisor teams;    // the blocks that share the heads of one run
  Divisor group;

  int64_t blocks() const {
    return teams.value() * period.value() * ceil_div(batch / period.value(), run);
  }
};

// The steps of one block.
class BlockSteps {
 public:
  JF_HOST_DEVICE BlockSteps(const Schedule& schedule, int block) : schedule_(schedule) {
    first_head_ = schedule.teams.take_remainder(block) * schedule.members.value<int>();
    const int within = schedule.period.take_remainder(block);
    first_batch_ = block * schedule.run * schedule.period.value<int>() + within;
    entries_ =
        lesser(schedule.run, schedule.period.quotient(schedule.batch) - block * schedule.run);
  }

  JF_HOST_DEVICE int count() const { return entries_ * schedule_.members.value<int>(); }

  JF_HOST_DEVICE HeadStep at(int index, int stages) const {
    int entry = index;
    const int member = schedule_.members.take_remainder(entry);
    return {first_batch_ + entry * schedule_.period.value<int>(),
            first_head_ + member,
            schedule_.group.quotient(first_head_),
            member,
            entry == 0,
            entry == entries_ - 1,
            index & (stages - 1),
            entry & (stages - 1)};
  }

 private:
  const Schedule& schedule_;
  int first_head_;
  int first_batch_;
  int entries_;
};

// What a GPU holds at a time.
struct Capacity {
  int multiprocessors;
  int shared_bytes;  // of each, like the next
  int warps;         // as the kernel's registers allow
};

struct Plan {
  Layout layout;
  Schedule schedule;

  Plan() = default;

  // `d_bias` is null unless its sums may stay in shared memory.
  Plan(const AttentionShape& shape, int entry_bytes, Direction direction, const RowsOperand* d_bias,
       const Capacity& capacity) {
    constexpr int kMostBlocks = 32, kReservedBytes = 1024;
    constexpr int kLeastWaves = 8, kLongestRun = 8;
    // Entries share a bias if all do, if neighbours do, or if it recurs.
    const int64_t biases = d_bias == nullptr           ? shape.batch
                           : d_bias->batch_stride == 0 ? 1
                                                       : d_bias->batch.run.value();
    layout = {shape, entry_bytes, direction, biases < shape.batch};
    if (!layout.fits()) layout = {shape, entry_bytes, direction, false};
    const bool recurs = layout.keeps_bias_sums() && d_bias->batch.inner.value() == 1;
    const int period = recurs ? biases : 1;

    const auto resident = [&] {
      return clamped(capacity.shared_bytes / (layout.bytes() + kReservedBytes), 1,
                     lesser(capacity.warps / layout.warps, kMostBlocks));
    };
    // A second stage hides a block's own loads, but is worth no other block's place.
    const int with_one_stage = resident();
    layout.stages = 2;
    if (!layout.fits() || resident() < with_one_stage) layout.stages = 1;

    const int64_t wave = int64_t{resident()} * capacity.multiprocessors;
    const int group = shape.heads / shape.key_heads;
    // Only the forward pass can give a group's heads to several blocks.
    const int members =
        direction != Direction::kForward || shape.batch * shape.key_heads >= 2 * wave ? group : 1;
    const int teams = shape.heads / members;
    const int longest = lesser(ceil_div(kLongestRun, members), shape.batch / period);
    const int run = clamped<int64_t>(shape.batch * teams / (kLeastWaves * wave), 1, longest);
    schedule = {shape.batch,    run,           Divisor(period), Divisor(members),
                Divisor(teams), Divisor(group)};
  }
};

template <typename Params>
struct Work {
  Params params;
  Plan plan;
  // It takes the packed sequences whose longer side is above the first, and at most the second.
  int shorter;
  int longest;
};

}  // namespace jax_fused::short_sequences
