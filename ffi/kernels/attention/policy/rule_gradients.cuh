// Sums the gradients of a rule's vectors over a transposed fragment, and adds them to memory.
//
// A thread has keys a and a + 8, with a = lane / 4. In each group of 8 queries it has 2q and 2q +
// 1, with q = lane % 4. Each class is given a group's four terms by add(r, c, term), first r = 0,
// and is then told end_group(group). It sums across the warp before it touches memory.
#pragma once

#include "kernels/attention/policy/gradient_tile.cuh"
#include "kernels/attention/policy/rule_reads.h"

namespace jax_fused::rule {

// Where a warp's sums go. The site is the thread's first entry.
struct GradientTarget {
  const Site& site;
  bool is_enabled;
  int groups;

  // Skipping zeros saves traffic, and keeps the entries beyond a tile's edge from being touched.
  JF_DEVICE void add(int operand, int64_t index, float sum) const {
    add_if(is_enabled && sum != 0, site.gradient_row(operand) + index, sum);
  }
};

template <int kOperand>
class HeadGradient {
 public:
  JF_DEVICE void add(int r, int, float term) { sums_[r] += term; }

  JF_DEVICE void end_group(const GradientTarget& to, int group) {
    if (group < to.groups - 1) return;
    const float sum = sum_across<kWarpSize>(sums_[0] + sums_[1]);
    to.add(kOperand, to.site.head_index(kOperand), lane_index() == 0 ? sum : 0);
  }

 private:
  float sums_[2] = {};
};

template <int kOperand>
class KeyGradient {
 public:
  JF_DEVICE void add(int r, int, float term) { sums_[r] += term; }

  JF_DEVICE void end_group(const GradientTarget& to, int group) {
    if (group < to.groups - 1) return;
    const int lane = lane_index();
    float sum = reduce_scatter<1>(sums_);
    sum += __shfl_xor_sync(~0u, sum, 2);
    to.add(kOperand, to.site.key_index() + 8 * (lane % 2), lane % 4 < 2 ? sum : 0);
  }

 private:
  float sums_[2] = {};
};

// Four groups at a time give each lane one query's sum.
template <int kOperand>
class QueryGradient {
 public:
  JF_DEVICE void add(int r, int c, float term) {
    sums_[c % 8] = r == 0 ? term : sums_[c % 8] + term;
  }

  JF_DEVICE void end_group(const GradientTarget& to, int group) {
    if (group % 4 < 3 && group < to.groups - 1) return;
    const int a = lane_index() / 4;
    to.add(kOperand, to.site.query_index() + group / 4 * 32 + a / 2 * 8 + a % 2,
           reduce_scatter<4>(sums_));
  }

 private:
  float sums_[8] = {};
};

// Row 1 of a group lies on the same diagonals as row 0 of the group before it, so a thread adds
// those first. Entry e of that sum is on diagonal a - (2q + e) + 8 - 8 * group. Rotating the rows
// by 2q + e then gives lane a only diagonals a + 8n, where an entry that wraps round joins the next
// n.
template <int kOperand>
class DiagonalGradient {
 public:
  JF_DEVICE void add(int r, int c, float term) { terms_[r][c % 2] = term; }

  JF_DEVICE void end_group(const GradientTarget& to, int group) {
    rotate(to, group);
    if (group < to.groups - 1) return;
    // Two more rounds carry the last row 0 and what wraps round, and end a run of four.
#pragma unroll
    for (int later = group + 1; later < round_up(to.groups + 2, 4); ++later) {
      terms_[0][0] = terms_[0][1] = terms_[1][0] = terms_[1][1] = 0;
      rotate(to, later);
    }
  }

 private:
  JF_DEVICE void rotate(const GradientTarget& to, int group) {
    const int lane = lane_index(), a = lane / 4, q = lane % 4;
    float received[2] = {};
#pragma unroll
    for (int e = 0; e < 2 && group < to.groups + 2; ++e) {
      const int turn = 2 * q + e;
      const float sum = terms_[1][e] + waiting_[e];
      received[e] = __shfl_sync(~0u, a < turn ? previous_[e] : sum, lane + 4 * turn);
      previous_[e] = sum;
      waiting_[e] = terms_[0][e];
    }
    rotated_[group % 4] = received[0] + received[1];
    if (group % 4 < 3) return;
    const int own_group = group - 3 + q;
    to.add(kOperand, to.site.diagonal_index() + 2 * q + 8 - 8 * own_group,
           reduce_scatter<1>(rotated_));
  }

  float terms_[2][2];
  float waiting_[2] = {};
  float previous_[2] = {};
  float rotated_[4];
};

}  // namespace jax_fused::rule
