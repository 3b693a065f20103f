// Every tile of queries is zeroed once: early, or as a late slot of the plane that waits for it.
#include "kernels/attention/backward/dq_plan.h"

#include <set>
#include <tuple>

#include "check.h"

using namespace jax_fused;

void check_plan(const AttentionShape& shape, int tiles, int early_planes, bool is_by_head) {
  const DqPlan plan(shape, tiles, early_planes, is_by_head);
  std::set<std::tuple<int, int, int>> slots;
  for (int number = 0; number < plan.late_slots(); ++number) {
    const QuerySlot slot = plan.late_slot(number);
    CHECK(slot.batch < shape.batch && slot.head < shape.heads && slot.tile < tiles, number);
    CHECK(plan.late_plane(slot.batch, slot.head) == number / plan.plane_slots(), number);
    CHECK(slots.insert({slot.batch, slot.head, slot.tile}).second, number);
  }
  for (int batch = 0; batch < shape.batch; ++batch) {
    for (int head = 0; head < shape.heads; ++head) {
      for (int tile = 0; tile < tiles; ++tile)
        CHECK(slots.count({batch, head, tile}) == (plan.late_plane(batch, head) >= 0), batch, head);
    }
  }
}

int main() {
  for (int batch : {1, 5}) {
    for (int key_heads : {1, 3}) {
      for (int group : {1, 4}) {
        for (int early_planes : {1, 2, 7, 99}) {
          const AttentionShape shape = {batch, 1, 1, key_heads * group, key_heads, 8, 8};
          for (bool is_by_head : {false, true}) check_plan(shape, 3, early_planes, is_by_head);
        }
      }
    }
  }
}
