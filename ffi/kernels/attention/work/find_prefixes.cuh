// Finds the leading pages that sequences share, with a thread for each sequence. In each round:
//
// - meet: sequences that have agreed so far, and have the same page next, follow the first of them.
// - compare: each follower's table with its leader's, entry by entry.
// - advance: a group as far as all of it agrees, and make a prefix of that if it pays.
//
// A hash only proposes the groups. No result depends on the order in which threads run.
//
// One multiprocessor would take tens of microseconds to read long tables. So the blocks of a
// cluster share out the comparing, and each does all else for itself. Only the first writes.
#pragma once

#include "kernels/attention/work/block_sums.cuh"
#include "kernels/attention/work/step_items.cuh"
#include "kernels/common/loads.cuh"
#include "kernels/sm90/cluster.cuh"

namespace jax_fused::serving {

inline constexpr int kMostPlanThreads = 1024;

class PrefixFinder {
 public:
  // Depths count granules of keys. The first five are what a sequence tells the others.
  struct Shared {
    int parents[kMostPlanThreads];  // the leader of its last group
    int depths[kMostPlanThreads];
    int limits[kMostPlanThreads];   // the depth that it may share
    int reaches[kMostPlanThreads];  // and that which it does
    int leaders[kMostPlanThreads];  // -1 unless it follows one; later what `membership` gives
    union {
      struct {
        uint32_t hashes[2 * kMostPlanThreads];
        int firsts[2 * kMostPlanThreads];
      } table;
      // By leader.
      struct {
        int ends[kMostPlanThreads];
        int queries[kMostPlanThreads];
        int reads[kMostPlanThreads];  // the granules that its members would read by themselves
        int seen_begins[kMostPlanThreads];
        int inner_begins[kMostPlanThreads];
      } groups;
    };
  };

  // What has been handed out, of the prefixes, the shared queries and the queries' partial results.
  using Used = int[3];

  // For the sequences from `first` on, one for each thread.
  JF_DEVICE PrefixFinder(const Work& work, Shared& shared, int first)
      : work_(work), shared_(shared), first_(first), own_(threadIdx.x) {
    if (first + own_ >= work.sequences()) return;
    table_ = table_of(own_);
    next_page_ = table_ == nullptr ? 0 : __ldg(table_ + last_entry_of(0));
    sequence_ = sequence_at(work, first + own_);
    const Band& band = sequence_.band;
    // A sequence keeps at least its last key. More rows than these gain nothing from a shared tile.
    const int end = lesser(band.seen_by_all(0, band.rows).end, band.columns - 1);
    if (band.rows > 0 && 2 * band.rows * work.group.value<int>() <= work.tiling.rows &&
        table_ != nullptr)
      reach_ = clamped(end, 0, pages().capacity()) / kPrefixGranule;
  }

  // For the whole block.
  JF_DEVICE void run(Used& used) {
#pragma unroll 1
    for (int round = 0; round < kMostNestedPrefixes; ++round) {
      const int leader = meet(round);
      if (!__syncthreads_or(leader != own_)) break;
      if (round == 0) prefetch_table();
      meet_all_blocks();
      compare();
      meet_all_blocks();
      if (!advance(leader, used)) break;
    }
    if (blockIdx.x == 0 && first_ + own_ < work_.sequences()) {
      work_.sharers[first_ + own_].own_begin = own_begin_;
      work_.sharers[first_ + own_].count = prefixes_;
    }
  }

 private:
  static constexpr int kMostQueries = 256;  // more than half of any kernel's tile has

  JF_DEVICE const Pages& pages() const { return work_.params.inputs.pages; }
  JF_DEVICE int last_entry_of(int depth) const {
    return pages().size.quotient((depth + 1) * kPrefixGranule - 1);
  }

  // Null for the unused rows of ragged queries, and if it is shorter than a granule.
  JF_DEVICE const int* table_of(int own) const {
    const AttentionInputs& inputs = work_.params.inputs;
    Sequence sequence = {first_ + own};
    sequence.index = work_.sequences_in_entry.take_remainder(sequence.batch);
    if (sequence.index == inputs.sequences - 1 || pages().capacity() < kPrefixGranule)
      return nullptr;
    return KeySource::of<Cache::kPaged>(inputs, sequence, 0, {}).table;
  }

  // Gives the sequence's leader, which is itself if it follows none.
  JF_DEVICE int meet(int round) {
    constexpr uint32_t kOdd = 0x9e3779b1;
    auto& table = shared_.table;
    const uint32_t slots = 2 * blockDim.x;
    const bool is_active = depth_ < reach_;
    if (is_active && round > 0) next_page_ = __ldg(table_ + last_entry_of(depth_));
    __syncthreads();
    for (int slot = 2 * own_; slot < 2 * own_ + 2; ++slot)
      table.hashes[slot] = 0, table.firsts[slot] = INT32_MAX;
    shared_.parents[own_] = parent_, shared_.depths[own_] = depth_;
    shared_.limits[own_] = shared_.reaches[own_] = reach_;
    __syncthreads();
    const uint32_t mixed = ((parent_ * kOdd + depth_) * kOdd + next_page_) * kOdd;
    const uint32_t hash = mixed == 0 ? 1 : mixed;
    uint32_t slot = __umulhi(hash, slots);
    if (is_active) {
      for (uint32_t found; (found = atomicCAS(&table.hashes[slot], 0, hash)) != 0 && found != hash;)
        slot = slot + 1 == slots ? 0 : slot + 1;
      atomicMin(&table.firsts[slot], own_);
    }
    __syncthreads();
    int leader = is_active ? table.firsts[slot] : own_;
    if (shared_.parents[leader] != parent_ || shared_.depths[leader] != depth_) leader = own_;
    shared_.leaders[own_] = leader == own_ ? -1 : leader;
    return leader;
  }

  // A step's keys push the tables out of the L2 cache. The blocks take the lines in turn.
  JF_DEVICE void prefetch_table() const {
    constexpr int kLineEntries = 32, kMostLines = 16;
    const int stride = gridDim.x * kLineEntries;
    const int end = reach_ == 0 ? 0 : lesser(last_entry_of(reach_ - 1) + 1, kMostLines * stride);
#pragma unroll 1
    for (int entry = blockIdx.x * kLineEntries; entry < end; entry += stride)
      prefetch_to_l2(table_ + entry);
  }

  static JF_DEVICE void meet_all_blocks() {
#if __CUDA_ARCH__ >= 900
    if (gridDim.x > 1) return sm90::arrive_in_cluster(), sm90::wait_for_cluster();
#endif
    __syncthreads();
  }

  // For a whole warp.
  static JF_DEVICE void lower_in_all_blocks(int& own, int value) {
    int* place = &own;
#if __CUDA_ARCH__ >= 900
    if (lane_index() < gridDim.x) place = &sm90::of_block(own, lane_index());
#endif
    if (lane_index() < gridDim.x) atomicMin(place, value);
  }

  // Lowers each follower's reach to where its table parts from its leader's. A warp takes one
  // follower at a time, or where there are few a slice of one.
  JF_DEVICE void compare() const {
    constexpr int kInFlight = 9, kRun = kInFlight * kWarpSize;
    const int count = lesser<int>(work_.sequences() - first_, blockDim.x);
    const int warps = gridDim.x * blockDim.x / kWarpSize, slices = greater(warps / count, 1);
#pragma unroll 1
    for (int task = own_ / kWarpSize * gridDim.x + blockIdx.x; task < count * slices;
         task += warps) {
      const int own = task / slices, leader = shared_.leaders[own];
      if (leader < 0) continue;
      const int* const ours = table_of(own);
      const int* const theirs = table_of(leader);
      const int reach = lesser(shared_.limits[own], shared_.limits[leader]);
      const int entries = last_entry_of(reach - 1) + 1;
      int at = pages().size.quotient(shared_.depths[own] * kPrefixGranule) + task % slices * kRun;
      int parting = entries;
#pragma unroll 1
      for (; at < parting; at += slices * kRun) {
        const int first = at + lane_index();
        int pages[2][kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          const bool exists = i * kWarpSize < entries - first;
          pages[0][i] = load_if(exists, ours + first + i * kWarpSize);
          pages[1][i] = load_if(exists, theirs + first + i * kWarpSize);
        }
#pragma unroll
        for (int i = kInFlight - 1; i >= 0; --i)
          parting = pages[0][i] != pages[1][i] ? first + i * kWarpSize : parting;
        parting = __reduce_min_sync(~0u, parting);
      }
      lower_in_all_blocks(shared_.reaches[own],
                          lesser(reach, parting * pages().size.value<int>() / kPrefixGranule));
    }
  }

  // Returns whether there was room for the round's prefixes.
  JF_DEVICE bool advance(int leader, Used& used) {
    auto& groups = shared_.groups;
    const Band& band = sequence_.band;
    groups.ends[own_] = groups.seen_begins[own_] = INT32_MAX;
    groups.queries[own_] = groups.reads[own_] = groups.inner_begins[own_] = 0;
    __syncthreads();
    const bool agrees = leader != own_ && shared_.reaches[own_] > depth_;
    if (agrees) atomicMin(&groups.ends[leader], shared_.reaches[own_]);
    __syncthreads();
    // A follower that doesn't agree tries again in the next round, with another leader.
    const bool is_member = leader == own_ ? groups.ends[own_] != INT32_MAX : agrees;
    if (leader == own_ && !is_member) reach_ = 0;
    if (is_member) {
      parent_ = leader, depth_ = groups.ends[leader];
      const int begin = greater(band.seen_by_any(0, band.rows).begin, own_begin_);
      atomicAdd(&groups.queries[leader], band.rows);
      atomicAdd(&groups.reads[leader], greater(depth_ - begin / kPrefixGranule, 0));
      atomicMin(&groups.seen_begins[leader], begin);
      atomicMax(&groups.inner_begins[leader], band.seen_by_all(0, band.rows).begin);
    }
    __syncthreads();
    const Span seen = {groups.seen_begins[leader], depth_ * kPrefixGranule};
    const int queries = groups.queries[leader];
    const bool joins = is_member && pays(seen, queries, groups.reads[leader]);
    const bool leads = joins && leader == own_;
    shared_.leaders[own_] = joins ? membership(leader, band.rows) : -1;
    int places[] = {leads, leads ? queries : 0, joins ? band.rows * (1 + (prefixes_ == 0)) : 0};
    int after[] = {used[0], used[1], used[2]};
    sum_before(places, after);
    if (after[0] > work_.sequences() || after[2] > work_.heads.quotient(work_.tiling.partial_rows))
      return false;
    used[0] = after[0], used[1] = after[1], used[2] = after[2];
    if (leads && blockIdx.x == 0) {
      work_.prefixes[places[0]] = {{},        seen,   groups.inner_begins[own_], first_ + own_,
                                   places[1], queries};
      shared_.parents[own_] = places[0], shared_.depths[own_] = places[1];
    }
    __syncthreads();
    if (joins && blockIdx.x == 0) join(leader, shared_.parents[leader], shared_.depths[leader]);
    if (joins) ++prefixes_, own_begin_ = depth_ * kPrefixGranule;
    return true;
  }

  // A prefix's items take about two steps to start, and each query's partial results a quarter.
  JF_DEVICE bool pays(Span seen, int queries, int reads) const {
    const Span granules = seen.tiles(kPrefixGranule);
    const int tiles = ceil_div(queries * work_.group.value<int>(), work_.tiling.rows);
    return !seen.is_empty() &&
           reads >= int64_t{tiles} * (granules.end - granules.begin) + 2 + queries / 4;
  }

  // Both in one word, as each member reads those of all earlier sequences.
  static JF_DEVICE int membership(int leader, int queries) {
    return leader * kMostQueries + queries;
  }

  // `list` is where the prefix's queries start among the shared ones.
  JF_DEVICE void join(int leader, int prefix, int list) const {
    int first = 0;
#pragma unroll 8
    for (int earlier = leader; earlier < own_; ++earlier) {
      const uint32_t queries = shared_.leaders[earlier] - membership(leader, 0);
      first += queries < kMostQueries ? queries : 0;
    }
    for (int query = 0; query < sequence_.band.rows; ++query)
      work_.shared_queries[list + first + query] = {sequence_, query};
    work_.sharers[first_ + own_].memberships[prefixes_] = {prefix, first};
  }

  const Work& work_;
  Shared& shared_;
  const int first_;
  const int own_;
  const int* table_ = nullptr;
  Sequence sequence_ = {};
  int next_page_ = 0;
  int reach_ = 0;
  int depth_ = 0;
  int parent_ = -1;
  int own_begin_ = 0;
  int prefixes_ = 0;
};

}  // namespace jax_fused::serving
