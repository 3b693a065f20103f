// Who zeroes the workspace's dQ before a backward pass adds to it, if anyone has to.
//
// Zeroing is bound by memory, and the main kernel by arithmetic. So where the main kernel has spare
// warps, the kernel before it zeroes only the planes that it starts on. Those warps zero the late
// planes while it runs. A plane is one key head of one batch entry, with its group of query heads.
#pragma once

#include "kernels/attention/core/params.h"

namespace jax_fused {

struct QuerySlot {
  int batch;
  int head;
  int tile;
};

class DqPlan {
 public:
  DqPlan() = default;

  // Planes count in the main kernel's order, in which batch entries vary fastest if `is_by_head`.
  DqPlan(const AttentionShape& shape, int query_tiles, int early_planes, bool is_by_head)
      : planes_(shape.batch * shape.key_heads),
        early_planes_(lesser(early_planes, planes_)),
        is_by_head_(is_by_head),
        fastest_(is_by_head ? shape.batch : shape.key_heads),
        group_(shape.heads / shape.key_heads),
        plane_slots_(group_.value() * query_tiles) {}

  // With one tile of keys there is nothing to sum. The main kernel then stores dQ itself, and the
  // kernel before it zeroes the rows that no key may reach.
  bool is_direct = false;
  bool reaches_all_rows = false;

  // How long a warp sleeps after each part that it has zeroed in a late plane.
  int pause_ns = 0;

  JF_HOST_DEVICE int late_planes() const { return planes_ - early_planes_; }
  JF_HOST_DEVICE int plane_slots() const { return plane_slots_.value<int>(); }
  JF_HOST_DEVICE int late_slots() const { return late_planes() * plane_slots(); }

  // Its number among the late planes, which is negative for an early one.
  JF_HOST_DEVICE int late_plane(int batch, int head) const {
    const int key_head = group_.quotient(head);
    const int slowest = is_by_head_ ? key_head : batch, fastest = is_by_head_ ? batch : key_head;
    return slowest * fastest_.value<int>() + fastest - early_planes_;
  }

  JF_HOST_DEVICE QuerySlot late_slot(int number) const {
    int tile = plane_slots_.take_remainder(number);
    const int member = group_.take_remainder(tile);
    int slowest = early_planes_ + number;
    const int fastest = fastest_.take_remainder(slowest);
    const int key_head = is_by_head_ ? slowest : fastest;
    return {is_by_head_ ? fastest : slowest, key_head * group_.value<int>() + member, tile};
  }

 private:
  int planes_ = 0;
  int early_planes_ = 0;
  bool is_by_head_ = false;
  Divisor fastest_;
  Divisor group_;
  Divisor plane_slots_;
};

}  // namespace jax_fused
