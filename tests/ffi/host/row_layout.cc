// Each layout gives the row that a walk through its array in memory order comes to.
#include "kernels/common/row_layout.h"

#include "check.h"

using namespace jax_fused;

constexpr int kEntries = 3;

void check_both_orders(int tokens, int heads) {
  const RowLayout by_token = RowLayout::tokens_first(tokens, heads);
  const RowLayout by_head = RowLayout::heads_first(tokens, heads);
  for (int entry = 0, first = 0; entry < kEntries; ++entry, first += tokens * heads) {
    int row = first;
    for (int token = 0; token < tokens; ++token)
      for (int head = 0; head < heads; ++head, ++row)
        CHECK(by_token.row(entry, token, head) == row, tokens, heads, row);
    row = first;
    for (int head = 0; head < heads; ++head)
      for (int token = 0; token < tokens; ++token, ++row)
        CHECK(by_head.row(entry, token, head) == row, tokens, heads, row);
  }
}

void check_groups(int tokens, int groups, int members, int own) {
  const RowLayout layout = RowLayout::in_groups(tokens, groups, members, own);
  int row = 0;
  for (int entry = 0; entry < kEntries; ++entry)
    for (int token = 0; token < tokens; ++token)
      for (int group = 0, head = 0; group < groups; ++group)
        for (int member = 0; member < members; ++member, ++row) {
          if (member < own)
            CHECK(layout.row(entry, token, head++) == row, tokens, groups, members, own);
        }
}

int main() {
  for (const int tokens : {1, 2, 7})
    for (const int heads : {1, 2, 5}) {
      check_both_orders(tokens, heads);
      for (const int own : {1, 2, 3}) check_groups(tokens, heads, own + 2, own);
    }
}
