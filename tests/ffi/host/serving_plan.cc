// The serving kernels' plan covers every visible key once, fits its workspace, and shares out work.
#include <algorithm>
#include <queue>
#include <vector>

#include "check.h"
#include "kernels/attention/work/step.h"

using namespace jax_fused;
using namespace jax_fused::serving;

constexpr Window kCausal = {Window::kOpen, 0};
constexpr int kGroup = 4, kKeyHeads = 8, kHeads = kGroup * kKeyHeads;
constexpr Tiling kTiling = {128, 128, 132, 1 << 16};

Demand demand_of(int queries, int keys, Window window = kCausal) {
  return Demand::of(Band::of(window, keys - queries, queries, keys), kGroup, kKeyHeads, kTiling);
}

void check_parts_are_a_partition() {
  for (int count = 0; count <= 40; ++count)
    for (int parts = 1; parts <= 45; ++parts) {
      int next = 7;
      for (int part = 0; part < parts; ++part) {
        const Span own = part_of({7, 7 + count}, part, parts);
        const int size = own.end - own.begin;
        CHECK(own.begin == next && size >= count / parts && size <= ceil_div(count, parts), count,
              parts, part);
        next = own.end;
      }
      CHECK(next == 7 + count, count, parts);
    }
}

void check_a_sequence_has_work_if_a_query_sees_a_key() {
  for (const Window window :
       {kCausal, Window{0, 0}, Window{200, 3}, Window{Window::kOpen, 1 << 20}})
    for (const int queries : {0, 1, 32, 33, 300})
      for (const int keys : {0, 1, 128, 129, 1000}) {
        const Demand demand = demand_of(queries, keys, window);
        const int tiles = keys == 0 ? 0 : ceil_div(queries * kGroup, kTiling.rows) * kKeyHeads;
        CHECK(demand.tiles == tiles && (demand.steps > 0) == (tiles > 0), queries, keys);
        CHECK((demand.parts(kWholeSequence) == 1) == (tiles > 0), queries, keys);
      }
}

void check_fixed_parts_fit_the_workspace() {
  for (int queries = 0; queries <= 40; ++queries)
    for (const int keys : {40, 1025, 20000, 1 << 28}) {
      const int parts = demand_of(queries, keys).fixed_parts(kTiling);
      const AttentionShape shape = {1, queries, keys, kHeads, kKeyHeads, 128, 128};
      const int64_t rows = parts > 1 ? parts * queries * kHeads : 0;
      CHECK(rows <= Workspace(shape, 1, true, false).partials.rows, queries, keys);
    }
}

// Runs the best candidate's items in their order, each on the first block that is free. Gives the
// time over that of an even share, for items that take their steps and one more.
double imbalance(const std::vector<Demand>& demands) {
  float total = 0;
  for (const Demand& demand : demands) total += static_cast<float>(demand.tiles) * demand.steps;
  int best_steps = 0;
  float best_time = 1e37f;
  for (int candidate = 0; candidate < kCandidates; ++candidate) {
    const int steps = candidate_steps(candidate, total, kTiling);
    Estimate estimate = {};
    for (const Demand& demand : demands) estimate.add(demand, demand.parts(steps), kHeads, kTiling);
    if (estimate.time(kTiling) >= best_time) continue;
    best_steps = steps, best_time = estimate.time(kTiling);
    CHECK(estimate.partial_rows <= kTiling.partial_rows, candidate);
  }
  std::priority_queue<int, std::vector<int>, std::greater<>> free_at;
  for (int block = 0; block < kTiling.blocks; ++block) free_at.push(0);
  int end = 0;
  double unsplit = 0;
  for (const Demand& demand : demands) {
    const int parts = demand.parts(best_steps);
    unsplit += demand.tiles * (demand.steps + 1.0);
    for (int item = 0; item < demand.tiles * parts; ++item) {
      const Span own = part_of({0, demand.steps}, item / demand.tiles, parts);
      const int finished = free_at.top() + own.end - own.begin + 1;
      free_at.pop();
      free_at.push(finished);
      end = std::max(end, finished);
    }
  }
  return end / (unsplit / kTiling.blocks);
}

void check_uneven_steps_are_shared_out() {
  for (const int shorts : {0, 3, 40, 255})
    for (const int longest : {50000, 131072, 1 << 20})
      for (const bool is_first : {false, true}) {
        std::vector<Demand> demands(shorts, demand_of(1, 512));
        demands.insert(is_first ? demands.begin() : demands.end(), demand_of(1, longest));
        CHECK(imbalance(demands) < 1.25, shorts, longest, is_first, imbalance(demands));
      }
  for (const int queries : {4, 16, 32, 100})
    CHECK(imbalance({demand_of(queries, 131072)}) < 1.25, queries);
  for (int batch = 8; batch <= 200; ++batch) {
    std::vector<Demand> demands(batch, demand_of(1, 8192));
    CHECK(imbalance(demands) < 1.25, batch, imbalance(demands));
    demands.push_back(demand_of(1024, 8192));
    CHECK(imbalance(demands) < 1.25, batch, imbalance(demands));
  }
}

// A prefix's few long items must not hide among the many short ones that follow them.
void check_earlier_items_keep_their_own_time() {
  Estimate prefix = {}, own = {};
  prefix.add(demand_of(32, 32768), 1, kHeads, kTiling);
  for (int sequence = 0; sequence < 32; ++sequence) own.add(demand_of(1, 128), 1, kHeads, kTiling);
  CHECK(prefix.time_with(own, kTiling) >= 32768 / 128, prefix.time_with(own, kTiling));
  CHECK(Estimate{}.time_with(own, kTiling) == own.time(kTiling), own.time(kTiling));
  CHECK(own.time_with(own, kTiling) > own.time(kTiling), own.time(kTiling));
}

int main() {
  check_parts_are_a_partition();
  check_a_sequence_has_work_if_a_query_sees_a_key();
  check_fixed_parts_fit_the_workspace();
  check_uneven_steps_are_shared_out();
  check_earlier_items_keep_their_own_time();
}
