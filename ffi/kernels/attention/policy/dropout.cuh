// Which weights dropout keeps. jax_fused/_attention/dropout.py defines the pattern.
#pragma once

#include "kernels/attention/core/sequence.cuh"
#include "kernels/common/fragment.cuh"

namespace jax_fused {

struct Draw {
  uint4 words;
  uint32_t spare;  // from the round before the last
};

// Philox4x32-7 (Salmon et al., 2011).
JF_DEVICE Draw philox(uint4 words, uint2 key) {
  uint32_t spare;
#pragma unroll
  for (int round = 0; round < 7; ++round) {
    spare = words.z;
    const uint64_t first = uint64_t{0xD2511F53} * words.x, second = uint64_t{0xCD9E8D57} * words.z;
    words = {static_cast<uint32_t>(second >> 32) ^ words.y ^ key.x, static_cast<uint32_t>(second),
             static_cast<uint32_t>(first >> 32) ^ words.w ^ key.y, static_cast<uint32_t>(first)};
    key = {key.x + 0x9E3779B9, key.y + 0xBB67AE85};
  }
  return {words, spare};
}

// A draw is eight planes of 16 bits. Compares the bytes of two draws with the limit all at once.
JF_DEVICE uint32_t kept_bits(const Draw& low, const Draw& high, const Dropout& dropout) {
  const uint32_t lows[4] = {low.words.x, low.words.y, low.words.z, low.words.w},
                 highs[4] = {high.words.x, high.words.y, high.words.z, high.words.w};
  uint32_t fits = low.spare <= dropout.tie_limit ? ~0u : 0xffff0000;
  if (high.spare > dropout.tie_limit) fits &= 0xffff;
#pragma unroll
  for (int bit = 0; bit < 8; ++bit) {
    const uint32_t plane = __byte_perm(lows[bit / 2], highs[bit / 2], bit % 2 ? 0x7632 : 0x5410);
    const uint32_t limit = dropout.limit_planes[bit];
    fits = (~plane & limit) | (~(plane ^ limit) & fits);
  }
  return fits;
}

// What one head of one sequence adds to the draws.
struct DrawSource {
  uint2 key;
  uint32_t head;
  uint32_t example;
  uint32_t first_query;  // a multiple of 64, where the queries are split between devices

  static JF_DEVICE DrawSource of(const Dropout& dropout, const Sequence& sequence, int head) {
    const uint32_t* seed = entries_of<uint32_t>(dropout.seed, sequence.batch, 2);
    DrawSource source = {{__ldg(seed), __ldg(seed + 1)}, 0, 0, 0};
    if (dropout.first_query.data != nullptr)
      source.first_query = entry_of<int>(dropout.first_query, sequence.batch);
    if (dropout.heads.data != nullptr) {
      source.head = entry_of<int>(dropout.heads, sequence.batch, head);
      source.example = entry_of<int>(dropout.examples, sequence.batch) + sequence.index;
    }
    return source;
  }
};

// Of one entry. It takes a whole draw, of which it uses a sixteenth.
JF_DEVICE bool is_kept(const Dropout& dropout, const DrawSource& source,
                       const TileOrigin<false>& at) {
  const uint32_t query = source.first_query + at.query(), key = at.key();
  const auto block = [](uint32_t index) { return index / 16 * 4 + index % 8 / 2; };
  const Draw draw = philox({source.head, block(key), source.example, block(query)}, source.key);
  const int place = (key & 8) + (query & 8) / 2 + query % 2 * 2 + key % 2;
  return kept_bits(draw, draw, dropout) >> place & 1;
}

// The entries of a thread's two rows that are kept: a word for each 64 columns.
template <int kColumns, bool kTransposed>
struct KeptEntries {
  static constexpr int kWords = ceil_div(kColumns, 64);

  uint32_t words[kWords];

  // For a warp's 16 rows from (row, column) on. Two lanes with neighbouring rows need the same
  // draws, a different half of each. So each makes half of the draws, and they swap bits.
  static JF_DEVICE KeptEntries draw(const Dropout& dropout, const DrawSource& source, uint32_t row,
                                    uint32_t column) {
    (kTransposed ? column : row) += source.first_query;
    const uint32_t lane = lane_index(), parity = lane / 4 % 2;
    const auto block = [&](int tile) {
      const uint32_t down = row / 4 + lane / 8;
      const uint32_t across = column / 64 * 16 + 4 * (tile + parity) + lane % 4;
      return philox(
          {source.head, kTransposed ? down : across, source.example, kTransposed ? across : down},
          source.key);
    };
    constexpr uint32_t kEvenRows = kTransposed ? 0x55555555 : 0x33333333;
    const uint32_t of_own_row = parity ? ~kEvenRows : kEvenRows;
    KeptEntries kept;
    // The backward pass has registers for only two draws at a time.
    in_runs<kWords, kTransposed ? 1 : kWords>([&](int word) {
      const uint32_t own = kept_bits(block(4 * word), block(4 * word + 2), dropout);
      const uint32_t other = __shfl_xor_sync(~0u, own, 4);
      const uint32_t moved = __funnelshift_r(other, other, parity ? kRowStep : -kRowStep);
      kept.words[word] = (own & of_own_row) | (moved & ~of_own_row);
    });
    if (kColumns < 64) kept.words[0] >>= place(0, column % 64 / 4);
    return kept;
  }

  // Keeps the compiler from moving the draws to where they are first used.
  JF_DEVICE void pin() {
#pragma unroll
    for (int word = 0; word < kWords; ++word) asm volatile("" : "+r"(words[word]));
  }

  JF_DEVICE bool has(int r, int c) const { return words[c / 16] >> place(r, c % 16) & 1; }

  JF_DEVICE void add_if(bool is_kept, int r, int c) {
    words[c / 16] |= uint32_t{is_kept} << place(r, c % 16);
  }

  template <typename Fragment>
  JF_DEVICE void zero_others(Fragment& fragment) const {
    fragment.for_each([&](float& entry, int r, int c) { entry = has(r, c) ? entry : 0; });
  }

 private:
  static constexpr int kRowStep = kTransposed ? 1 : 2;

  // A draw's bits go by key half, query half, query parity and key parity. The row's parity is the
  // same for all of a lane's entries, so that place tells two tiles of columns apart.
  static JF_DEVICE int place(int r, int c) {
    const int half = c / 2 % 2;
    return c / 8 * 16 + c / 4 % 2 * kRowStep +
           (kTransposed ? 8 * r + 4 * half + 2 * (c % 2) : 8 * half + 4 * r + c % 2);
  }
};

// What dropout keeps of a fragment. It can be drawn before the scores arrive.
template <typename Fragment, bool kTransposed>
JF_DEVICE auto draw_kept(const Dropout& dropout, const DrawSource& source,
                         const TileOrigin<kTransposed>& at) {
  return KeptEntries<4 * Fragment::kPerRow, kTransposed>::draw(
      dropout, source, at.row + Fragment::first_row_of_warp(), at.column);
}

}  // namespace jax_fused
