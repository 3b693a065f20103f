// Which weights dropout keeps. jax_fused/_attention/dropout.py defines the pattern.
#pragma once

#include "kernels/attention/sequence.cuh"
#include "kernels/sm90/warpgroup.cuh"

namespace jax_fused {

// Philox4x32-7 (Salmon et al., 2011).
JF_DEVICE uint4 philox(uint4 words, uint2 key) {
#pragma unroll
  for (int round = 0; round < 7; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * words.x, second = uint64_t{0xCD9E8D57} * words.z;
    words = {static_cast<uint32_t>(second >> 32) ^ words.y ^ key.x, static_cast<uint32_t>(second),
             static_cast<uint32_t>(first >> 32) ^ words.w ^ key.y, static_cast<uint32_t>(first)};
    key = {key.x + 0x9E3779B9, key.y + 0xBB67AE85};
  }
  return words;
}

// Sets the top bit of each byte that is below `threshold`, in [1, 256], and clears all other bits.
JF_DEVICE uint32_t bytes_below(uint32_t bytes, int threshold) {
  constexpr uint32_t kTops = 0x80808080;
  const uint32_t limits = (threshold - 1) * 0x01010101u;
  const uint32_t low_fits = (limits | kTops) - (bytes & ~kTops);
  return ((limits & ~bytes) | (~(limits ^ bytes) & low_fits)) & kTops;
}

// What one head of one sequence adds to the draws.
struct alignas(16) DrawSource {
  uint2 key;
  uint32_t head;
  uint32_t example;

  static JF_DEVICE DrawSource of(const Dropout& dropout, const Sequence& sequence, int head) {
    const uint32_t* seed = entries_of<uint32_t>(dropout.seed, sequence.batch, 2);
    DrawSource source = {{__ldg(seed), __ldg(seed + 1)}, 0, 0};
    if (dropout.heads.data != nullptr) {
      source.head = entry_of<int>(dropout.heads, sequence.batch, head);
      source.example = entry_of<int>(dropout.examples, sequence.batch) + sequence.index;
    }
    return source;
  }
};

// For a warp's 16 rows from (row, column) on. Two lanes with neighbouring rows need the same draws,
// a different half of each. So each makes half of the draws, and hands over the other's bits.
template <int kColumns, bool kTransposed>
JF_DEVICE EntrySet kept_entries(const DrawSource& source, int threshold, uint32_t row,
                                uint32_t column) {
  constexpr int kDraws = kColumns / 32, kOwnBits = 4 * kDraws;
  const uint32_t lane = sm90::lane_index(), parity = lane / 4 % 2;
  const uint32_t row_block = row / 4 + lane / 8;
  const uint32_t first_block = column / 4 + 4 * kDraws * parity + lane % 4;

  uint32_t by_parity[2] = {};  // row r's bits start at 16 * r
  uint32_t gathered[4] = {};   // 128 times the bits of two draws, for each word
  // The backward pass has registers for only two draws at a time.
  in_runs<kDraws, kTransposed ? 2 : kDraws>([&](int draw) {
    const uint32_t column_block = first_block + 4 * draw;
    const uint4 drawn =
        philox({kTransposed ? row_block : column_block, kTransposed ? column_block : row_block,
                source.head, source.example},
               source.key);
    // Words go by query and bytes by key, each as 2 * half + parity.
    const uint32_t words[4] = {drawn.x, drawn.y, drawn.z, drawn.w};
    uint32_t nibbles = 0;
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      const uint32_t tops = bytes_below(words[w], threshold);
      if constexpr (kTransposed) {
        nibbles |= tops >> (7 - w);
      } else {
        gathered[w] =
            draw % 2 ? __dp4a(tops, 0x80402010u, gathered[w]) : __dp4a(tops, 0x08040201u, 0u);
      }
    }
#pragma unroll
    for (int p = 0; p < 2; ++p) {
      if constexpr (kTransposed) {
        by_parity[p] |= (nibbles >> 8 * p & 0x000f000f) << 4 * draw;
      } else if (draw % 2) {
        by_parity[p] |= (gathered[p] + (gathered[2 + p] << 16)) >> 7 << 4 * (draw - 1);
      }
    }
  });
  const uint32_t own = parity ? by_parity[1] : by_parity[0];
  const uint32_t received = __shfl_xor_sync(~0u, parity ? by_parity[0] : by_parity[1], 4);
  const uint32_t early = parity ? received : own, late = parity ? own : received;
  return {(early & 0xffff) | (late & 0xffff) << kOwnBits, early >> 16 | late >> 16 << kOwnBits};
}

}  // namespace jax_fused
