// Band, Span and interleaved, against the visibility rule applied to each query and key.
#include "kernels/attention/core/band.h"

#include <vector>

#include "check.h"
#include "kernels/attention/core/params.h"

using namespace jax_fused;

bool contains(Span span, int index) { return span.begin <= index && index < span.end; }

struct Rule {
  Window window;
  int offset;
  int queries;
  int keys;
  bool keys_are_rows;

  int rows() const { return keys_are_rows ? keys : queries; }
  int columns() const { return keys_are_rows ? queries : keys; }

  bool sees(int row, int column) const {
    if (row >= rows() || column < 0 || column >= columns()) return false;
    const int64_t query = keys_are_rows ? column : row, key = keys_are_rows ? row : column;
    const int64_t distance = query + offset - key;
    return distance <= window.left && -distance <= window.right;
  }

  int count_seeing(int first, int count, int column) const {
    int seeing = 0;
    for (int row = first; row < first + count; ++row) seeing += sees(row, column);
    return seeing;
  }

  Band band() const {
    const Band band = Band::of(window, offset, queries, keys);
    return keys_are_rows ? band.transposed() : band;
  }
};

std::ostream& operator<<(std::ostream& out, const Rule& rule) {
  return out << "{window " << rule.window.left << ' ' << rule.window.right << ", offset "
             << rule.offset << ", " << rule.queries << " x " << rule.keys
             << (rule.keys_are_rows ? ", transposed}" : "}");
}

void check_column(const Rule& rule, int first, int count, int column) {
  const Band band = rule.band();
  const int seeing = rule.count_seeing(first, count, column);
  CHECK(contains(band.seen_by_any(first, count), column) == (seeing > 0), rule, first, count,
        column);
  CHECK(contains(band.seen_by_all(first, count), column) == (seeing == count), rule, first, count,
        column);
}

// With `reproducible`, a key tile waits only for the one just before it. That orders all additions
// to a query tile only if its visitors have no gap.
void check_tiles(const Rule& rule, int height, int width) {
  const Band band = rule.band();
  for (int tile = 0; tile * width <= rule.columns(); ++tile) {
    int runs_of_visitors = 0;
    bool visited_before = false;
    for (int first = 0; first <= rule.rows(); first += height) {
      int seen = 0;
      for (int column = tile * width; column < (tile + 1) * width; ++column) {
        seen += rule.count_seeing(first, height, column);
      }
      const bool visits = contains(band.seen_by_any(first, height).tiles(width), tile);
      CHECK(visits == (seen > 0), rule, first, height, tile, width);
      CHECK(band.seen_by_all(first, height).holds(tile * width, width) == (seen == height * width),
            rule, first, height, tile, width);
      runs_of_visitors += visits && !visited_before;
      visited_before = visits;
    }
    CHECK(runs_of_visitors <= 1, rule, height, tile, width);
  }
}

void check_everywhere(const Rule& rule) {
  for (const int count : {1, 2, 4}) {
    for (int first = 0; first <= rule.rows() + 1; ++first) {
      for (int column = -1; column <= rule.columns(); ++column) {
        check_column(rule, first, count, column);
      }
    }
    for (const int width : {2, 4}) check_tiles(rule, count, width);
  }
}

// Too large to go through, so only where the band claims to begin and end, and at the borders.
void check_at_edges(const Rule& rule) {
  constexpr int kCount = 128;
  for (const int first : {0, rule.rows() / 2, greater(rule.rows() - kCount, 0), rule.rows()}) {
    const Span any = rule.band().seen_by_any(first, kCount);
    const Span all = rule.band().seen_by_all(first, kCount);
    for (const int edge : {0, rule.columns(), any.begin, any.end, all.begin, all.end}) {
      for (const int column : {edge - 1, edge}) check_column(rule, first, kCount, column);
    }
  }
}

template <typename Check>
void for_each_rule(const std::vector<int>& lengths, const std::vector<int>& offsets, Check check) {
  const int64_t sides[] = {0, 1, 5, INT32_MAX - 1, Window::kOpen};
  for (const int64_t left : sides)
    for (const int64_t right : sides)
      for (const int offset : offsets)
        for (const int queries : lengths)
          for (const int keys : lengths)
            for (const bool keys_are_rows : {false, true})
              check(Rule{{left, right}, offset, queries, keys, keys_are_rows});
}

void check_interleaved(Span span, int step) {
  for (int remainder = 0; remainder < step; ++remainder) {
    int last = -1, count = 0;
    for (int i = span.begin; i < span.end; ++i) {
      if (i % step == remainder) last = i, ++count;
    }
    const Interleaved own = interleaved(span, Divisor(step), remainder);
    CHECK(own.count == count && (count == 0 || own.last == last), span.begin, span.end, step,
          remainder);
  }
}

int main() {
  std::vector<int> offsets = {INT32_MIN, INT32_MIN + 3, -(1 << 30), 1 << 30, INT32_MAX};
  for (int offset = -15; offset <= 15; ++offset) offsets.push_back(offset);
  for_each_rule({0, 1, 4, 7, 13}, offsets, check_everywhere);

  constexpr int kLongest = AttentionShape::kMaxLength;
  offsets.insert(offsets.end(), {-kLongest, 1 - kLongest, kLongest / 2, kLongest - 1, kLongest});
  for_each_rule({1, 1000, kLongest}, offsets, check_at_edges);

  for (const int base : {0, kLongest / 64})
    for (int begin = base; begin < base + 20; ++begin)
      for (int end = begin; end < base + 20; ++end)
        for (int step = 1; step < 24; ++step) check_interleaved({begin, end}, step);
}
