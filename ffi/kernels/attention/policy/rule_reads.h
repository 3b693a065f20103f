// How a generated rule reads its operands: at one entry, or as intervals over a tile.
#pragma once

#include "kernels/attention/policy/rule_interval.h"
#include "kernels/attention/policy/rule_operands.h"
#include "kernels/attention/policy/tile_map.h"

namespace jax_fused::rule {

// A query and a key of one head of one sequence. Operands are named by their places in `operands`.
struct Site {
  const RuleOperands& operands;
  int batch;
  int head;
  int sequence;     // among those packed
  int query_start;  // of the sequence, among the rows of its batch entry
  int key_start;
  int offset;           // the position of the sequence's first query
  int diagonal_origin;  // where a diagonal's vector has distance 0
  int query;            // within the sequence, like the next
  int key;

  template <typename T>
  JF_HOST_DEVICE const T* row(int operand) const {
    const RuleOperand& own = operands.each[operand];
    const T* first =
        static_cast<const T*>(own.data) + int64_t{own.rows.of(batch, head)} * own.length;
#ifdef __CUDA_ARCH__
    __builtin_assume(__isGlobal(first));
#endif
    return first;
  }

  JF_HOST_DEVICE float* gradient_row(int operand) const {
    const RuleOperand& own = operands.each[operand];
    return own.gradient + int64_t{own.gradient_rows.of(batch, head)} * own.length;
  }

  // Where this site lies in each kind of vector.
  JF_HOST_DEVICE int head_index(int operand) const {
    return sequence != 0 && operands.each[operand].length > 1 ? sequence : 0;
  }
  JF_HOST_DEVICE int query_index() const { return query_start + query; }
  JF_HOST_DEVICE int key_index() const { return key_start + key; }
  JF_HOST_DEVICE int diagonal_index() const { return key - query + (diagonal_origin - offset); }

  template <typename T>
  JF_HOST_DEVICE T of_head(int operand) const {
    return row<T>(operand)[head_index(operand)];
  }
};

// An entry some way from a thread's site. The steps are constants once a loop is unrolled, so all
// entries share one address for each vector, and entries that read the same value share the load.
// Where `kPairedQueries` or `kPairedKeys`, the site's index is even, and neighbours load as pairs.
template <bool kPairedQueries, bool kPairedKeys>
struct Entry {
  const Site& site;
  int query_step;
  int key_step;

  JF_HOST_DEVICE int i() const { return site.offset + site.query + query_step; }
  JF_HOST_DEVICE int j() const { return site.key + key_step; }

  template <typename T>
  JF_HOST_DEVICE T of_head(int operand) const {
    return site.of_head<T>(operand);
  }

  // Within a tile, the vector's entry depends only on the index's kBits.
  template <typename T, int kBits = kMapTile - 1>
  JF_HOST_DEVICE T of_query(int operand) const {
    return from<kPairedQueries, kBits>(site.row<T>(operand), site.query_index(), query_step);
  }

  template <typename T, int kBits = kMapTile - 1>
  JF_HOST_DEVICE T of_key(int operand) const {
    return from<kPairedKeys, kBits>(site.row<T>(operand), site.key_index(), key_step);
  }

  template <typename T>
  JF_HOST_DEVICE T of_diagonal(int operand) const {
    return (site.row<T>(operand) + site.diagonal_index())[key_step - query_step];
  }

  template <typename T>
  JF_HOST_DEVICE T of_table(int operand, uint32_t index) const {
    return site.row<T>(operand)[index];
  }

 private:
  // Only vectors that start at a tile have fewer bits, and there a site and a step share none.
  template <bool kPaired, int kBits, typename T>
  static JF_HOST_DEVICE T from(const T* vector, int index, int step) {
    constexpr int kKept = kBits | -kMapTile;
    const T* const first = vector + (index & kKept);
    if constexpr (kPaired && kBits % 2 == 1 && sizeof(T) == 4) {
      // The compiler would load a struct's members one by one.
      const uint64_t pair = *reinterpret_cast<const uint64_t*>(first + (step & kKept & -2));
      return bitcast<T>(static_cast<uint32_t>(step % 2 ? pair >> 32 : pair));
    }
    return first[step & kKept];
  }
};

// A number as a type.
template <int kNumber>
struct Constant {
  static constexpr int kValue = kNumber;
};

// The entry at a site itself.
using LoneEntry = Entry<false, false>;

// So many rows and columns from a site on: those of one tile, or with `kIsLarge` of several.
template <bool kIsLarge>
struct Area {
  using Interval = interval::Interval;

  // Scanning more of a table would take longer than masking the tile does.
  static constexpr int kMostTableEntries = 81;

  const Site& site;
  int queries;
  int keys;

  JF_HOST_DEVICE Interval i() const {
    return interval::between(site.offset + site.query, site.offset + site.query + queries - 1);
  }
  JF_HOST_DEVICE Interval j() const { return interval::between(site.key, site.key + keys - 1); }

  template <typename T>
  JF_HOST_DEVICE Interval of_head(int operand) const {
    return interval::point(site.of_head<T>(operand));
  }

  template <typename T, int = 0>
  JF_HOST_DEVICE Interval of_query(int operand) const {
    return range<T>(operand, site.query_index(), beyond_first(queries));
  }

  template <typename T, int = 0>
  JF_HOST_DEVICE Interval of_key(int operand) const {
    return range<T>(operand, site.key_index(), beyond_first(keys));
  }

  // A diagonal's ranges each cover the 2 * kMapTile - 1 distances of a tile.
  template <typename T>
  JF_HOST_DEVICE Interval of_diagonal(int operand) const {
    return range<T>(operand, site.diagonal_index() - (kMapTile - 1) - beyond_first(queries),
                    beyond_first(queries) + beyond_first(keys));
  }

  template <typename T, int kRank>
  JF_HOST_DEVICE Interval of_table(int operand, const Interval (&indices)[kRank],
                                   const int (&shape)[kRank]) const {
    int first = 0, counts[kRank];
    float count = 1;
#pragma unroll
    for (int axis = 0; axis < kRank; ++axis) {
      const bool is_known = indices[axis].is_known();
      const int low =
          is_known ? clamped(static_cast<int>(indices[axis].low), 0, shape[axis] - 1) : 0;
      const int high =
          clamped(is_known ? static_cast<int>(indices[axis].high) : INT32_MAX, 0, shape[axis] - 1);
      first = first * shape[axis] + low;
      counts[axis] = high - low + 1;
      count *= counts[axis];
    }
    if (count > kMostTableEntries)
      return std::is_same_v<T, bool> ? Interval{0, 1} : interval::unknown();
    const T* const box = site.row<T>(operand) + first;
    T least = *box, most = least;
#pragma unroll 1
    for (int entry = 1; entry < static_cast<int>(count); ++entry) {
      uint32_t index = 0, stride = 1, rest = entry;
#pragma unroll
      for (int axis = kRank - 1; axis >= 0; --axis) {
        index += (axis == 0 ? rest : rest % counts[axis]) * stride;
        rest /= counts[axis];
        stride *= shape[axis];
      }
      least = min(least, box[index]);
      most = max(most, box[index]);
    }
    return interval::between(least, most);
  }

 private:
  // How far the last tile starts after the first.
  static JF_HOST_DEVICE int beyond_first(int size) {
    return kIsLarge ? (size - 1) / kMapTile * kMapTile : 0;
  }

  // A packed sequence's tile may lie across two of the vector's.
  template <typename T>
  JF_HOST_DEVICE Interval range(int operand, uint32_t index, int further) const {
    const RuleOperand& own = site.operands.each[operand];
    const T* ranges = static_cast<const T*>(own.ranges) +
                      int64_t{own.rows.of(site.batch, site.head)} * (2 * own.length / kMapTile);
    const T *first = ranges + index / kMapTile * 2,
            *last = ranges + ceil_div(index + further, kMapTile) * 2;
    T least = min(first[0], last[0]), most = max(first[1], last[1]);
#pragma unroll 4
    for (const T* between = first + 2; kIsLarge && between < last; between += 2)
      least = min(least, between[0]), most = max(most, between[1]);
    return interval::between(least, most);
  }
};

using Tile = Area<false>;

}  // namespace jax_fused::rule
