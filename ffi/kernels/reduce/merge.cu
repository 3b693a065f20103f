#include "kernels/common/launch.cuh"
#include "kernels/reduce/merge.h"
#include "kernels/reduce/merged.cuh"

namespace jax_fused {
namespace {

constexpr int kThreads = 128;
constexpr int kInFlight = 4;

struct MergeJob {
  MergeParams params;
  Divisor pieces;  // of a row
  Divisor rows;
  int sharers;  // the lanes that share a piece's parts, a power of two
};

template <typename T, int kWidth>
__global__ void __launch_bounds__(kThreads) merge(const __grid_constant__ MergeJob job) {
  using Real = Compute<T>;
  const MergeParams& params = job.params;
  // Sharers lie far apart in the warp, so that neighbouring lanes read neighbouring pieces.
  const int warp_pieces = kWarpSize / job.sharers, lane = threadIdx.x % kWarpSize;
  const int sharer = lane / warp_pieces;
  int64_t index =
      (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kWarpSize * warp_pieces + lane % warp_pieces;
  const int64_t column = job.pieces.take_remainder(index) * kWidth;
  int64_t batch = index;
  const int64_t row = job.rows.take_remainder(batch);
  const auto first_in = [&](const BatchOperand& operand) {
    return (operand.batch(batch) * params.parts + sharer) * params.rows + row;
  };
  const int64_t own_parts = (params.parts + job.sharers - 1 - sharer) >> (__ffs(job.sharers) - 1);

  Merged<Real, kWidth> merged(params.are_split ? 1 : M_LOG2E);
  merged.template add_parts<kInFlight>(
      Parts<T>{params.outputs.data, params.remainders, params.residuals.data, params.are_split,
               first_in(params.residuals), first_in(params.outputs) * params.size + column,
               job.sharers * params.rows, params.size},
      batch < params.batch ? own_parts : 0);
  for (int distance = warp_pieces; distance < kWarpSize; distance *= 2) merged.add_lane(distance);
  if (sharer != 0 || batch >= params.batch) return;
  merged.template store<T>(params.output, params.remainder, index * params.size + column);
  if (column != 0) return;
  if (params.residual != nullptr) static_cast<Real*>(params.residual)[index] = merged.lse();
  if (params.split_lse != nullptr) params.split_lse[index] = merged.split_lse();
}

template <typename T, int kWidth>
cudaError_t launch_pieces(const MergeParams& params, cudaStream_t stream) {
  MergeJob job = {params, Divisor(params.size / kWidth), Divisor(params.rows), 1};
  const int64_t pieces = params.batch * params.rows * job.pieces.value();
  // Decoding has few rows and many parts: there the time is that of the longest chain of loads.
  constexpr int64_t kEnoughThreads = 1 << 16;
  while (job.sharers < 16 && job.sharers * kInFlight < params.parts &&
         pieces * job.sharers < kEnoughThreads) {
    job.sharers *= 2;
  }
  return launch(registered<Module::kMerge, merge<T, kWidth>>(),
                {ceil_div(pieces * job.sharers, kThreads), kThreads}, stream, job);
}

}  // namespace

cudaError_t launch_merge(const MergeParams& params, cudaStream_t stream) {
  cudaError_t status = cudaErrorInvalidValue;
  dispatch<f16, bf16, float, double>(params.outputs.dtype, [&](auto type) {
    using T = decltype(type);
    constexpr int kWidth = kVectorBytes / sizeof(T);
    const bool takes_vectors = params.size % kWidth == 0 &&
                               is_aligned(params.outputs.data, kVectorBytes) &&
                               is_aligned(params.output, kVectorBytes);
    status = takes_vectors ? launch_pieces<T, kWidth>(params, stream)
                           : launch_pieces<T, 1>(params, stream);
  });
  return status;
}

}  // namespace jax_fused
