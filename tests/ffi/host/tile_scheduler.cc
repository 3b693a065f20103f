// A TileScheduler hands out every tile once, and a unit's ranks in rising order. With
// `reproducible`, a tile waits for the rank before it, so any other order could hang.
#include "kernels/attention/work/tile_scheduler.h"

#include <vector>

#include "check.h"

using namespace jax_fused;

bool is_ordered_permutation(const TileScheduler& scheduler, int units, int ranks) {
  std::vector<int> next_rank(units);
  for (int turn = 0; turn < scheduler.tiles(); ++turn) {
    const auto [unit, rank] = scheduler.at(turn);
    if (unit < 0 || unit >= units || rank != next_rank[unit]++) return false;
  }
  return next_rank == std::vector<int>(units, ranks);
}

void check_any_sections() {
  for (int units = 1; units <= 20; ++units)
    for (const int ranks : {1, 2, 3, 7})
      for (int section = 0; section <= units + 1; ++section)
        for (int last = 0; last <= units + 1; ++last)
          CHECK(is_ordered_permutation(TileScheduler(units, ranks, section, last), units, ranks),
                units, ranks, section, last);
}

void check_plans() {
  for (const int groups : {1, 2, 7, 64, 331})
    for (const int sharers : {1, 3, 8})
      for (const int ranks : {1, 2, 33})
        for (const int64_t bytes : {int64_t{32}, int64_t{3} << 20, int64_t{1} << 38})
          for (const bool is_even : {false, true})
            for (const int blocks : {1, 114, 132}) {
              const int units = groups * sharers;
              const TileScheduler scheduler =
                  make_scheduler(units, ranks, sharers, bytes, is_even, blocks);
              CHECK(is_ordered_permutation(scheduler, units, ranks), units, ranks, sharers, bytes,
                    is_even, blocks);
            }
}

void check_the_longest_come_first_where_all_data_fit_in_the_cache() {
  const TileScheduler scheduler = make_scheduler(12, 50, 1, 1024, false, 132);
  for (int turn = 0; turn < 12 * 50; ++turn) CHECK(scheduler.at(turn).rank == turn / 12, turn);
}

void check_the_most_tiles() {
  constexpr int kTiles = 1 << 30;
  for (const int ranks : {1, 1 << 10, 1 << 22}) {
    const int units = kTiles / ranks;
    const TileScheduler scheduler = make_scheduler(units, ranks, 1, 3 << 20, false, 132);
    const WorkTile last = scheduler.at(kTiles - 1);
    CHECK(scheduler.tiles() == kTiles && last.unit == units - 1 && last.rank == ranks - 1, ranks);
  }
}

int main() {
  check_any_sections();
  check_plans();
  check_the_longest_come_first_where_all_data_fit_in_the_cache();
  check_the_most_tiles();
}
