// Writes the rows of the output that the main kernel leaves, one for each warp at a time. A split
// sequence's parts are merged in their order:
//
//   lse = log sum exp(lse_part);  O = sum exp(lse_part - lse) * O_part
//
// Padding and the queries of a sequence with no keys have no parts, which gives zeros.
#include "kernels/attention/work/step_launch.cuh"
#include "kernels/reduce/merged.cuh"

namespace jax_fused::serving {
namespace {

constexpr int kWarps = 4;
constexpr int kBlocksOnMultiprocessor = 5;  // as many as the registers allow
constexpr int kWidth = 4;
constexpr int kPartsInFlight = 8;  // A long sequence has a hundred.

template <typename T>
JF_DEVICE void finish_row(const Work& work, int leftover) {
  const AttentionInputs& inputs = work.params.inputs;
  const AttentionShape& shape = inputs.shape;
  const int number = sequence_holding<&SequencePlan::first_leftover>(work, leftover);
  const SequencePlan plan = work.plans[number];
  const Sequence sequence = sequence_at(work, number);
  const int live_rows = sequence.band.rows * shape.heads;
  const int own = leftover - plan.first_leftover + (plan.parts == 1 ? live_rows : 0);
  const int parts = own < live_rows ? plan.parts : 0;
  int query = own;
  const int head = work.heads.take_remainder(query);
  const int row =
      (sequence.batch * shape.queries + sequence.queries.start + query) * shape.heads + head;
#pragma unroll 1
  for (int column = lane_index() * kWidth; column < shape.value_size;
       column += kWarpSize * kWidth) {
    Merged<float, kWidth> merged(1);
    // Where there are parts, the first has taken in the sink.
    if (parts == 0 && own < live_rows) merged.add(sink_of(inputs, sequence.batch, head), 1, {});
    const int64_t first = plan.first_partial + own, entry = first * shape.value_size + column;
    const Results& from = work.partials;
    merged.add_parts<kPartsInFlight>(Parts<T>{from.output, from.output_remainder, from.split_lse,
                                              true, first, entry, live_rows, shape.value_size},
                                     parts);
    merged.store<T>(work.params.output, nullptr, int64_t{row} * shape.value_size + column);
    if (column == 0) write_lse(work.params, row, merged.split_lse());
  }
}

template <typename T>
__global__ void __launch_bounds__(kWarps* kWarpSize, kBlocksOnMultiprocessor)
    finish(const __grid_constant__ Work work) {
  const int leftovers = work.plans[work.sequences()].first_leftover;
  // Neighbouring rows go to different blocks, as a few long rows may be all that there is.
  for (int leftover = threadIdx.x / kWarpSize * gridDim.x + blockIdx.x; leftover < leftovers;
       leftover += kWarps * gridDim.x)
    finish_row<T>(work, leftover);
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
