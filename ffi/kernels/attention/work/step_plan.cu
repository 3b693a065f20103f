// One block plans a step. Each of its warps estimates the time for one length of a part, and the
// best of those is laid out by prefix sums over the sequences.
#include "kernels/attention/work/step_launch.cuh"
#include "kernels/common/row_reduce.cuh"

namespace jax_fused::serving {
namespace {

constexpr int kThreads = kCandidates * kWarpSize;
// Every warp needs every sequence's demand, so this many are worked out once and shared.
constexpr int kKeptDemands = 1024;

JF_DEVICE float warp_sum(float value) { return Sum<float>{value}.across(kWarpSize).value; }

JF_DEVICE Demand demand_of(const Work& work, const Sequence& sequence) {
  return Demand::of(sequence.band, work.group.value<int>(), work.key_heads.value<int>(),
                    work.tiling);
}

// For the whole block.
JF_DEVICE int choose_part_steps(const Work& work) {
  __shared__ float totals[kCandidates], times[kCandidates];
  __shared__ Demand kept[kKeptDemands];
  const int warp = threadIdx.x / kWarpSize, count = work.sequences();
  float total = 0;
#pragma unroll 1
  for (int number = threadIdx.x; number < count; number += kThreads) {
    const Demand demand = demand_of(work, sequence_at(work, number));
    if (number < kKeptDemands) kept[number] = demand;
    total += static_cast<float>(demand.tiles) * demand.steps;
  }
  total = warp_sum(total);
  if (lane_index() == 0) totals[warp] = total;
  __syncthreads();
  total = warp_sum(lane_index() < kCandidates ? totals[lane_index()] : 0);

  const int part_steps = candidate_steps(warp, total, work.tiling);
  Estimate own;
#pragma unroll 1
  for (int number = lane_index(); number < count; number += kWarpSize) {
    const Demand demand =
        number < kKeptDemands ? kept[number] : demand_of(work, sequence_at(work, number));
    own.add(demand, demand.parts(part_steps), work.heads.value<int>(), work.tiling);
  }
  const Estimate all = {
      warp_sum(own.items), warp_sum(own.work),
      across_lanes(own.longest, kWarpSize, [](float a, float b) { return fmaxf(a, b); }),
      warp_sum(own.partial_rows)};
  if (lane_index() == 0) times[warp] = all.time(work.tiling);
  __syncthreads();
  int best = 0;
  for (int candidate = 1; candidate < kCandidates; ++candidate)
    best = times[candidate] < times[best] ? candidate : best;
  return candidate_steps(best, total, work.tiling);
}

// For the whole block: the sum of the earlier threads' counts and `carry`, which then takes in all.
JF_DEVICE int sum_before(int count, int& carry) {
  __shared__ int of_warps[kCandidates];
  const int warp = threadIdx.x / kWarpSize;
  int sum = count;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int earlier = __shfl_up_sync(~0u, sum, distance);
    if (lane_index() >= distance) sum += earlier;
  }
  __syncthreads();
  if (lane_index() == kWarpSize - 1) of_warps[warp] = sum;
  __syncthreads();
  int before = carry + sum - count;
#pragma unroll
  for (int other = 0; other < kCandidates; ++other) {
    before += other < warp ? of_warps[other] : 0;
    carry += of_warps[other];
  }
  return before;
}

__global__ void __launch_bounds__(kThreads) plan(const __grid_constant__ Work work) {
  const bool is_fixed = work.params.inputs.options.reproducible != 0;
  const int part_steps = is_fixed ? 0 : choose_part_steps(work);
  const int count = work.sequences(), heads = work.heads.value<int>();
  SequencePlan totals = {};
  for (int first = 0; first <= count; first += kThreads) {
    const int number = first + threadIdx.x;
    int parts = 0, items = 0, partials = 0, leftovers = 0;
    if (number < count) {
      const Sequence sequence = sequence_at(work, number);
      const Demand demand = demand_of(work, sequence);
      parts = is_fixed ? demand.fixed_parts(work.tiling) : demand.parts(part_steps);
      items = demand.tiles * parts;
      partials = parts > 1 ? parts * demand.queries * heads : 0;
      leftovers = (sequence.queries.size - (parts == 1 ? demand.queries : 0)) * heads;
    }
    const SequencePlan own = {sum_before(items, totals.first_item),
                              sum_before(partials, totals.first_partial),
                              sum_before(leftovers, totals.first_leftover), parts};
    if (number <= count) work.plans[number] = own;
  }
  if (threadIdx.x == 0) *work.counter = 0;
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
  const PartialRows partials =
      partial_rows(shape, work.sequences(), inputs.options.reproducible != 0);
  if (!partials.fit(params.workspace_bytes) || !is_aligned(params.workspace, kVectorBytes))
    return cudaErrorInvalidValue;
  work.partials = partials.in(params.workspace, inputs.query.dtype);
  work.tiling = tiling;
  work.tiling.partial_rows = partials.rows;
  work.counter = static_cast<int*>(params.workspace);
  work.plans = reinterpret_cast<SequencePlan*>(static_cast<char*>(params.workspace) + kPlansAt);
  return launch(registered<Module::kServingPlan, plan>(), {1, kThreads}, stream, work);
}

}  // namespace jax_fused::serving
