// The order in which a grid's blocks take tiles. A tile's number in that order is its turn.
#pragma once

#include "kernels/common/index.h"

namespace jax_fused {

// A unit is a run of tiles that read the same data: those of one head of one sequence. A unit's
// tiles are ranked from the longest to the shortest, and are always taken in that order.
struct WorkTile {
  int unit;
  int rank;
};

// Units form sections whose data fit in the L2 cache together. Within a section, all tiles of one
// rank come before the next rank. The last section may be larger: it takes many short tiles to
// even out the time at which the blocks finish.
class TileScheduler {
 public:
  TileScheduler() = default;
  TileScheduler(int units, int ranks, int section_units, int last_section_units)
      : tiles_(units * ranks),
        units_(units),
        ranks_(ranks),
        last_(clamped(last_section_units, 1, units)),
        section_(clamped(section_units, 1, units)),
        section_tiles_(section_.value() * ranks) {
    const int first_units = (units - last_.value()) % section_.value();
    first_ = Divisor(greater(first_units, 1));
    first_units_ = first_units;
  }

  // All tiles of one rank come before the next, so the later ranks can be left out.
  static TileScheduler by_rank(int units, int ranks) { return {units, ranks, units, units}; }

  JF_HOST_DEVICE int tiles() const { return tiles_; }
  JF_HOST_DEVICE int units() const { return units_; }

  JF_HOST_DEVICE WorkTile at(int turn) const {
    const int last_unit = units_ - last_.value<int>();
    if (turn >= last_unit * ranks_) {
      const int place = turn - last_unit * ranks_;
      const bool fits = last_.value<int>() <= section_.value<int>();
      return fits ? within(last_, last_unit, place) : in_bands(last_unit, place);
    }
    if (turn < first_units_ * ranks_) return within(first_, 0, turn);
    int section = turn - first_units_ * ranks_;
    const int place = section_tiles_.take_remainder(section);
    return within(section_, first_units_ + section * section_.value<int>(), place);
  }

 private:
  static JF_HOST_DEVICE WorkTile within(const Divisor& units, int first_unit, int place) {
    const int unit = units.take_remainder(place);
    return {first_unit + unit, place};
  }

  // For a section too large for the cache: a unit's tiles start a band of ranks at a time, and so
  // read their data together. Bands narrow towards the end.
  JF_HOST_DEVICE WorkTile in_bands(int first_unit, int place) const {
    for (int rank = 0;;) {
      const int band = greater((ranks_ - rank) / 4, 1);
      if (place < band * last_.value<int>())
        return {first_unit + place / band, rank + place % band};
      place -= band * last_.value<int>();
      rank += band;
    }
  }

  int tiles_;
  int units_;
  int ranks_;
  int first_units_;  // the units that are left over form the first section
  Divisor first_;
  Divisor last_;
  Divisor section_;
  Divisor section_tiles_;
};

// `sharers` neighbouring units read the same `shared_bytes`. A section has `least_units` or more.
inline TileScheduler make_scheduler(int units, int ranks, int sharers, int64_t shared_bytes,
                                    bool is_even, int blocks, int least_units = 1) {
  constexpr int64_t kCachedBytes = 16 << 20;
  const int64_t groups = is_even ? 1 : kCachedBytes / greater<int64_t>(shared_bytes, 1);
  const int section =
      lesser<int64_t>(greater<int64_t>(groups, ceil_div(least_units, sharers)) * sharers, units);
  if (is_even) return TileScheduler(units, ranks, section, section);
  return TileScheduler(units, ranks, section, greater(section, ceil_div(2 * blocks, ranks)));
}

}  // namespace jax_fused
