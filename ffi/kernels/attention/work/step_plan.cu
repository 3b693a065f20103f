// One block plans a step. It finds the shared prefixes, and estimates the time for several lengths
// of a part. The best of those is laid out by prefix sums, over the prefixes and then the
// sequences.
#include "kernels/attention/work/find_prefixes.cuh"
#include "kernels/attention/work/step_launch.cuh"
#include "kernels/common/cluster_limit.cuh"
#include "kernels/common/row_reduce.cuh"

namespace jax_fused::serving {
namespace {

constexpr int kLeastThreads = kCandidates * kWarpSize;
// Tables with more entries than these are compared by a cluster of so many blocks.
constexpr int kEntriesOfABlock = 4096;
constexpr int kMostBlocks = 8;
// Every candidate needs every demand, so this many are worked out once and shared.
constexpr int kKeptDemands = 1024;

JF_DEVICE float warp_sum(float value) { return Sum<float>{value}.across(kWarpSize).value; }

// A unit is one of the prefixes, or after those a sequence.
class Planner {
 public:
  JF_DEVICE Planner(const Work& work, int prefixes, Demand (&kept)[kKeptDemands])
      : work_(work), prefixes_(prefixes), units_(prefixes + work.sequences()), kept_(kept) {}

  // For the whole block, like the others. Returns the steps of all items.
  JF_DEVICE float keep_demands() const {
    __shared__ float totals[kWarpSize];
    float total = 0;
#pragma unroll 1
    for (int unit = threadIdx.x; unit < units_; unit += blockDim.x) {
      const Demand own = find_demand(unit);
      if (unit < kKeptDemands) kept_[unit] = own;
      total += static_cast<float>(own.tiles) * own.steps;
    }
    total = warp_sum(total);
    if (lane_index() == 0) totals[threadIdx.x / kWarpSize] = total;
    __syncthreads();
    return warp_sum(lane_index() < blockDim.x / kWarpSize ? totals[lane_index()] : 0);
  }

  // The warps take the candidates in turn, and those of one candidate share the units.
  JF_DEVICE int choose_part_steps(float total) const {
    __shared__ Estimate estimates[2][kWarpSize];
    const int warp = threadIdx.x / kWarpSize, shares = blockDim.x / kLeastThreads;
    const int part_steps = candidate_steps(warp % kCandidates, total, work_.tiling);
    // The prefixes' items come first, and differ most from the others.
    Estimate earlier = {}, later = {};
#pragma unroll 1
    for (int begin = 0, end = prefixes_ > 0 ? prefixes_ : units_; begin < units_;
         begin = end, end = units_) {
      Estimate own = {};
#pragma unroll 1
      for (int unit = begin + warp / kCandidates * kWarpSize + lane_index(); unit < end;
           unit += shares * kWarpSize) {
        const Demand wanted = demand(unit);
        own.add(wanted, wanted.parts(part_steps), work_.heads.value<int>(), work_.tiling);
      }
      own = combined(own, 1);
      Estimate* const of_warps = estimates[begin > 0];
      if (lane_index() == 0) of_warps[warp] = own;
      __syncthreads();
      earlier = later;
      later = combined(lane_index() < shares * kCandidates ? of_warps[lane_index()] : Estimate{},
                       kCandidates);
    }
    const float time = earlier.time_with(later, work_.tiling);
    const float least =
        across_lanes(time, kCandidates, [](float a, float b) { return fminf(a, b); });
    return candidate_steps(__ffs(__ballot_sync(~0u, time == least)) - 1, total, work_.tiling);
  }

  // Without `part_steps`, each sequence's parts are its fixed ones.
  JF_DEVICE void lay_out(int part_steps) const {
    const int heads = work_.heads.value<int>();
    int totals[3] = {};
#pragma unroll 1
    for (int first = 0; first <= units_; first += blockDim.x) {
      const int unit = first + threadIdx.x;
      int parts = 0, places[3] = {};
      if (unit < units_) {
        const Demand own = demand(unit);
        parts = part_steps == 0 ? own.fixed_parts(work_.tiling) : own.parts(part_steps);
        places[0] = own.tiles * parts;
        places[1] = own.is_merged(parts) ? parts * own.queries * heads : 0;
        if (unit >= prefixes_) {
          const int padding = sequence_at(work_, unit - prefixes_).queries.size - own.queries;
          places[2] = (parts == 0 || own.is_merged(parts) ? own.queries * heads : 0) +
                      ceil_div(padding * heads, kBlankRows);
        }
      }
      sum_before(places, totals);
      if (unit > units_) continue;
      (unit < prefixes_ ? work_.prefixes[unit].plan : work_.plans[unit - prefixes_]) = {
          places[0], places[1], places[2], parts};
    }
  }

 private:
  // Over the lanes that lie multiples of `step` apart.
  static JF_DEVICE Estimate combined(Estimate own, int step) {
#pragma unroll 1
    for (; step < kWarpSize; step *= 2) {
      const auto other = [&](float value) { return __shfl_xor_sync(~0u, value, step); };
      own = {own.items + other(own.items), own.work + other(own.work),
             fmaxf(own.longest, other(own.longest)), own.partial_rows + other(own.partial_rows)};
    }
    return own;
  }

  JF_DEVICE Demand demand(int unit) const {
    return unit < kKeptDemands ? kept_[unit] : find_demand(unit);
  }

  JF_DEVICE Demand find_demand(int unit) const {
    const bool is_prefix = unit < prefixes_;
    const int first_key = is_prefix       ? work_.prefixes[unit].seen.begin
                          : prefixes_ > 0 ? own_begin_of(work_, unit - prefixes_)
                                          : 0;
    const Band band =
        is_prefix ? work_.prefixes[unit].band() : sequence_at(work_, unit - prefixes_).band;
    return Demand::of(band, work_.group.value<int>(), work_.key_heads.value<int>(), work_.tiling,
                      first_key, is_prefix || first_key > 0);
  }

  const Work& work_;
  const int prefixes_;
  const int units_;
  Demand (&kept_)[kKeptDemands];
};

__global__ void __launch_bounds__(kMostPlanThreads) plan(const __grid_constant__ Work work) {
  __shared__ union {
    PrefixFinder::Shared of_finder;
    Demand kept[kKeptDemands];
  } shared;
  PrefixFinder::Used used = {};
  if (work.sharers != nullptr) {
#pragma unroll 1
    for (int first = 0; first < work.sequences(); first += blockDim.x)
      PrefixFinder(work, shared.of_finder, first).run(used);
    if (blockIdx.x > 0) return;
    __syncthreads();
  }
  if (threadIdx.x == 0) *work.counter = 0, *work.prefix_count = used[0];
  const Planner planner(work, used[0], shared.kept);
  const float total = planner.keep_demands();
  planner.lay_out(work.params.inputs.options.reproducible ? 0 : planner.choose_part_steps(total));
}

// Sequences can share a tile only if they read the same pools, with the same factors.
bool can_share(const Params& params) {
  const AttentionInputs& in = params.inputs;
  for (const BroadcastIndex& batch : {in.key.batch, in.value.batch, in.scale.batch,
                                      params.scales.keys.batch, params.scales.values.batch}) {
    if (batch.run.value() > 1) return false;
  }
  return !in.options.reproducible && !in.options.has_mask_rule;
}

}  // namespace

cudaError_t launch_plan(const Params& params, const RuleKernel* rule, Tiling tiling, Work& work,
                        cudaStream_t stream) {
  const AttentionInputs& inputs = params.inputs;
  AttentionShape shape = inputs.shape;
  shape.keys = inputs.pages.capacity();
  work.set(params, rule ? &rule->operands : nullptr);
  work.scales = params.scales;
  work.heads = Divisor(shape.heads);
  work.sequences_in_entry = Divisor(greater(inputs.sequences, 1));
  const Workspace lists(shape, work.sequences(), inputs.options.reproducible != 0,
                        params.shares_prefixes);
  if (!lists.partials.fit(params.workspace_bytes) || lists.end > params.workspace_bytes ||
      !is_aligned(params.workspace, kVectorBytes) || (params.shares_prefixes && !can_share(params)))
    return cudaErrorInvalidValue;
  char* const bytes = static_cast<char*>(params.workspace);
  work.partials = lists.partials.in(bytes, inputs.query.dtype);
  work.tiling = tiling;
  work.tiling.partial_rows = lists.partials.rows;
  work.counter = &reinterpret_cast<Counts*>(bytes)->turns;
  work.prefix_count = &reinterpret_cast<Counts*>(bytes)->prefixes;
  work.plans = reinterpret_cast<SequencePlan*>(bytes + Workspace::kPlansAt);
  if (params.shares_prefixes) {
    work.prefixes = reinterpret_cast<Prefix*>(bytes + lists.prefixes);
    work.sharers = reinterpret_cast<Sharer*>(bytes + lists.sharers);
    work.shared_queries = reinterpret_cast<SharedQuery*>(bytes + lists.shared_queries);
  }
  const auto kernel = registered<Module::kServingPlan, plan>();
  int blocks = 1;
  if (params.shares_prefixes && int64_t{work.sequences()} * inputs.pages.width > kEntriesOfABlock) {
    static PerDevice limits;
    JF_RETURN_IF_ERROR(limits.get(&blocks, [&](int, int* most) {
      return find_cluster_limit(reinterpret_cast<const void*>(kernel.function), kMostPlanThreads,
                                kMostBlocks, most);
    }));
  }
  // More warps compare faster, but slow all else.
  const int least = blocks > 1 ? 2 * kLeastThreads : kLeastThreads;
  const int threads = round_up(lesser(work.sequences(), kMostPlanThreads), least);
  return launch(kernel, {blocks, dim3(threads), blocks}, stream, work);
}

}  // namespace jax_fused::serving
