// Writes the rows of the output that the main kernel leaves, one for each warp at a time. The parts
// of a sequence's own keys and of its prefixes are merged in their order:
//
//   lse = log sum exp(lse_part);  O = sum exp(lse_part - lse) * O_part
//
// The queries of a sequence with no keys have no parts, which gives zeros. Padding goes in runs.
#include "kernels/attention/work/step_launch.cuh"
#include "kernels/reduce/merged.cuh"

namespace jax_fused::serving {
namespace {

constexpr int kWarps = 4;
constexpr int kBlocksOnMultiprocessor = 5;  // as many as the registers allow
constexpr int kWidth = 4;
constexpr int kPartsInFlight = 8;  // A long sequence has a hundred.

// So many rows from `first` on.
template <typename T>
JF_DEVICE void fill_blank(const Work& work, int first, int rows) {
  const int size = work.params.inputs.shape.value_size;
  uint4* const pieces =
      reinterpret_cast<uint4*>(static_cast<T*>(work.params.output) + int64_t{first} * size);
  for (int piece = lane_index(); piece < rows * size * int{sizeof(T)} / kVectorBytes;
       piece += kWarpSize)
    pieces[piece] = {};
  static_assert(kBlankRows <= kWarpSize);
  if (lane_index() < rows)
    write_lse(work.params, first + lane_index(), {-kInfinity<float>, -kInfinity<float>});
}

// Where the parts of one row lie. Each of a warp's first lanes has those of one prefix, and the
// next has the sequence's own.
struct Sources {
  int prefixes;
  int first;
  int stride;
  int parts;
};

// The result is row `own` from `first_row` on, and the sources are those of row 0.
template <typename T>
JF_DEVICE void merge_row(const Work& work, Sources sources, float sink, int first_row, int own) {
  const int size = work.params.inputs.shape.value_size;
#pragma unroll 1
  for (int done = 0; done < size; done += kWarpSize * kWidth) {
    const int column = done + lane_index() * kWidth;
    const bool exists = column < size;
    Merged<float, kWidth> merged(1);
    merged.add(sink, 1, {});
#pragma unroll 1
    for (int source = 0; source <= sources.prefixes; ++source) {
      const auto of = [&](int value) -> int64_t { return __shfl_sync(~0u, value, source); };
      const int64_t row = of(sources.first) + own, apart = of(sources.stride);
      const int64_t count = of(sources.parts);
      const Results& from = work.partials;
      merged.add_parts<kPartsInFlight>(Parts<T>{from.output, from.output_remainder, from.split_lse,
                                                true, row, row * size + column, apart, size},
                                       exists ? count : 0);
    }
    if (exists)
      merged.store<T>(work.params.output, nullptr, int64_t{first_row + own} * size + column);
    if (column == 0) write_lse(work.params, first_row + own, merged.split_lse());
  }
}

// Takes a run of padding, or up to `most` rows of one sequence, and returns how many leftovers that
// was. Finding the sequence takes about as many instructions as merging a row.
template <typename T>
JF_DEVICE int finish_leftovers(const Work& work, int leftover, int most) {
  const AttentionInputs& inputs = work.params.inputs;
  const AttentionShape& shape = inputs.shape;
  const int number = sequence_holding<&SequencePlan::first_leftover>(work, leftover);
  const SequencePlan plan = work.plans[number];
  const int prefixes = work.sharers == nullptr ? 0 : work.sharers[number].count;
  const Sequence sequence = sequence_at(work, number);
  const int first_row = inputs.result_row(sequence.batch, sequence.queries.start, 0);
  const int live_rows = sequence.band.rows * shape.heads, own = leftover - plan.first_leftover;
  if (const int run = own - (plan.parts == 1 && prefixes == 0 ? 0 : live_rows); run >= 0) {
    const int first = live_rows + run * kBlankRows;
    fill_blank<T>(work, first_row + first,
                  lesser(sequence.queries.size * shape.heads - first, kBlankRows));
    return 1;
  }
  Sources sources = {prefixes, plan.first_partial, live_rows, plan.parts};
  if (lane_index() < prefixes) {
    const auto membership = work.sharers[number].memberships[lane_index()];
    const Prefix& prefix = work.prefixes[membership.prefix];
    sources = {prefixes, prefix.plan.first_partial + membership.first_query * shape.heads,
               prefix.queries * shape.heads, prefix.plan.parts};
  }
  const int count = lesser(most, live_rows - own);
#pragma unroll 1
  for (int row = own; row < own + count; ++row) {
    int query = row;
    const int head = work.heads.take_remainder(query);
    // Where there are parts, the first of the own ones has taken in the sink.
    const float sink = plan.parts == 0 ? sink_of(inputs, sequence.batch, head) : -kInfinity<float>;
    merge_row<T>(work, sources, sink, first_row, row);
  }
  return count;
}

template <typename T>
__global__ void __launch_bounds__(kWarps* kWarpSize, kBlocksOnMultiprocessor)
    finish(const __grid_constant__ Work work) {
  const int leftovers = work.plans[work.sequences()].first_leftover;
  // A warp's rows are neighbours, which mostly belong to one sequence. Neighbouring warps are
  // in different blocks, as a few long rows may be all that there is.
  const int each = ceil_div<int>(leftovers, kWarps * gridDim.x);
  const int first = (threadIdx.x / kWarpSize * gridDim.x + blockIdx.x) * each;
  for (int leftover = first, end = lesser(first + each, leftovers); leftover < end;)
    leftover += finish_leftovers<T>(work, leftover, end - leftover);
}

}  // namespace

cudaError_t launch_finish(const Work& work, cudaStream_t stream) {
  const AttentionShape& shape = work.params.inputs.shape;
  int multiprocessors;
  JF_RETURN_IF_ERROR(count_multiprocessors(&multiprocessors));
  const int blocks =
      lesser(kBlocksOnMultiprocessor * multiprocessors, shape.batch * shape.queries * shape.heads);
  cudaError_t status = cudaErrorInvalidValue;
  dispatch<f16, bf16, float>(work.params.inputs.query.dtype, [&](auto type) {
    status = launch(registered<Module::kServingPlan, finish<decltype(type)>>(),
                    {blocks, kWarps * kWarpSize}, stream, work);
  });
  return status;
}

}  // namespace jax_fused::serving
