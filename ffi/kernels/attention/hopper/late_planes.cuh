// The spare warps' share of a DqPlan, and the producer's wait for it.
//
// Slots come from a counter, and a warp that has taken one waits for nobody. So a plane gets its
// zeros even if other blocks have not started.
#pragma once

#include "kernels/attention/backward/key_tile.cuh"
#include "kernels/attention/hopper/traits.h"
#include "kernels/sm90/tma.cuh"

namespace jax_fused::hopper {

// Zeros that are written at full speed delay the consumers' own writes, so a warp pauses after each
// part. It must still keep ahead of the consumers, and finish its first slot within their first two
// rounds. The pauses take a third of the time that this allows, as a sleep may last twice as long
// as was asked.
template <typename Traits>
int pause_between_parts(const AttentionBackwardParams& params) {
  constexpr int kThirdOfStepNs = 700, kLongestNs = 10000;
  const AttentionShape& shape = params.inputs.shape;
  const Window& window = params.inputs.window;
  const int64_t shorter = lesser(shape.queries, shape.keys);
  const int64_t longer = greater(shape.queries, shape.keys);
  // On average a query sees at least this many keys, and a key this many queries.
  const int64_t seen =
      window.is_open() ? shorter : window.most_keys_seen(shorter) / 2 * shorter / longer;
  const int warps = Traits::kStagesDq && params.reproducible ? 1 : kSpareWarps;
  return lesser<int64_t>(seen * kThirdOfStepNs * warps / (Traits::kKeys * kDqParts<Traits>),
                         kLongestNs);
}

// Leaves to the spare warps all planes but those of the first two rounds of tiles. Where queries
// see few keys, or may, the main kernel is bound by memory too, and would lose what the other
// saves.
template <typename Traits>
void plan_late_planes(BackwardWork<Traits>& work, int blocks) {
  const AttentionInputs& inputs = work.params.inputs;
  const AttentionShape& shape = inputs.shape;
  const int least_keys = inputs.window.is_open() ? 512 : 1024;
  const BackwardLayout layout = BackwardLayout::of<Traits>(shape, inputs.sequences);
  if (!inputs.is_banded() || inputs.window.most_keys_seen(shape.keys) < least_keys ||
      layout.bytes() > work.params.workspace_bytes)
    return;
  int last_unit = 0;
  for (int turn = 0; turn < lesser(2 * blocks, work.scheduler.tiles()); ++turn)
    last_unit = greater(last_unit, work.scheduler.at(turn).unit);
  work.dq_plan = {shape, layout.query_tiles, work.chunks.quotient(last_unit) + 1,
                  inputs.options.bias_in_fragments != 0};
  work.dq_plan.pause_ns = pause_between_parts<Traits>(work.params);
}

// For a spare warp.
template <typename Traits>
JF_DEVICE void clear_late_planes(const BackwardWork<Traits>& work) {
  const DqPlan& plan = work.dq_plan;
  if (plan.late_planes() == 0) return;
  int* const counters = work.workspace.late_counters;
  while (true) {
    const int number = uniform(lane_index() == 0 ? atomicAdd(counters, 1) : 0);
    if (number >= plan.late_slots()) return;
    const QuerySlot slot = plan.late_slot(number);
    const DqPlace place = work.workspace.place(work.params.inputs.shape, slot);
#pragma unroll 1
    for (int warp = 0; warp < kDqParts<Traits>; ++warp) {
      work.workspace.clear(place, warp);
      __nanosleep(plan.pause_ns);
    }
    sm90::order_global_copies();
    __syncwarp();
    if (lane_index() == 0) {
      const int* const cleared = counters + 1 + plan.late_plane(slot.batch, slot.head);
      asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(cleared) : "memory");
    }
  }
}

// For the producer's whole warp, before it gives a tile to the consumers.
template <typename Traits>
JF_DEVICE void wait_for_zeros(const BackwardWork<Traits>& work, const KeyTile& tile) {
  const DqPlan& plan = work.dq_plan;
  if (plan.late_planes() == 0) return;
  const int plane = plan.late_plane(tile.sequence.batch, tile.first_head);
  if (plane >= 0) wait_until_equal(work.workspace.late_counters + 1 + plane, plan.plane_slots());
}

}  // namespace jax_fused::hopper
