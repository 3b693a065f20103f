#include "kernels/common/index.h"
#include "kernels/common/launch.cuh"
#include "kernels/common/pack.cuh"
#include "kernels/pad/resize_rows.h"

namespace jax_fused {
namespace {

constexpr int kThreads = 256;
constexpr int kChunksPerThread = 2;

// Lengths count units: the widest pieces to which both kinds of row are aligned.
template <typename Unit>
struct Resize {
  const Unit* input;
  Unit* output;
  int64_t input_width;
  Divisor output_width;
  int64_t output_size;
};

// The output is one stream of 16-byte chunks, each gathered from units of the input. Neighbouring
// threads read neighbouring units, so the L1 cache turns the narrow loads into whole sectors.
template <typename Unit, typename Column>
__global__ void __launch_bounds__(kThreads) resize_rows(const Resize<Unit> job) {
  constexpr int kUnits = kVectorBytes / sizeof(Unit);
  const int64_t first = (int64_t{blockIdx.x} * kThreads * kChunksPerThread + threadIdx.x) * kUnits;
  const Column width = job.output_width.value();
  const Column kept = lesser(job.input_width, job.output_width.value());
  const Column skipped = job.input_width - job.output_width.value();

  Unit units[kChunksPerThread][kUnits] = {};
  int counts[kChunksPerThread];
#pragma unroll
  for (int c = 0; c < kChunksPerThread; ++c) {
    int64_t row = first + c * kThreads * kUnits;
    counts[c] = clamped<int64_t>(job.output_size - row, 0, kUnits);
    Column column = job.output_width.take_remainder(row);
    const Unit* source = job.input + row * job.input_width + column;
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
      if (column < kept && u < counts[c]) units[c][u] = __ldg(source + u);
      if (++column == width) {
        column = 0;
        source += skipped;
      }
    }
  }

#pragma unroll
  for (int c = 0; c < kChunksPerThread; ++c) {
    Unit* target = job.output + first + c * kThreads * kUnits;
    if (counts[c] == kUnits && Pack<Unit, kUnits>::can_access(target)) {
      Pack<Unit, kUnits>::of(units[c]).store(target);
    } else {
#pragma unroll
      for (int u = 0; u < kUnits; ++u) {
        if (u < counts[c]) target[u] = units[c][u];
      }
    }
  }
}

template <int kUnitBytes>
cudaError_t launch_widest(const ResizeRowsParams& params, cudaStream_t stream) {
  if constexpr (kUnitBytes > 1) {
    if (params.input_row_bytes % kUnitBytes || params.output_row_bytes % kUnitBytes ||
        !is_aligned(params.input, kUnitBytes) || !is_aligned(params.output, kUnitBytes)) {
      return launch_widest<kUnitBytes / 2>(params, stream);
    }
  }
  using Unit = Bits<kUnitBytes>;
  const int64_t output_bytes = params.rows * params.output_row_bytes;
  const Resize<Unit> job = {static_cast<const Unit*>(params.input),
                            static_cast<Unit*>(params.output), params.input_row_bytes / kUnitBytes,
                            Divisor(params.output_row_bytes / kUnitBytes),
                            output_bytes / kUnitBytes};
  const bool is_long = greater(job.input_width, job.output_width.value()) > INT32_MAX;
  const int64_t blocks = ceil_div(output_bytes, kThreads * kChunksPerThread * kVectorBytes);
  const auto kernel = is_long ? registered<Module::kResizeRows, resize_rows<Unit, int64_t>>()
                              : registered<Module::kResizeRows, resize_rows<Unit, int32_t>>();
  return launch(kernel, {blocks, kThreads}, stream, job);
}

}  // namespace

cudaError_t launch_resize_rows(const ResizeRowsParams& params, cudaStream_t stream) {
  return launch_widest<kVectorBytes>(params, stream);
}

}  // namespace jax_fused
