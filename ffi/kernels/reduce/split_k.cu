#include "kernels/common/loads.cuh"
#include "kernels/reduce/ordered_sum.cuh"
#include "kernels/reduce/split_k.h"

namespace jax_fused {
namespace {

template <typename Real>
JF_DEVICE Real activate(Activation activation, Real z) {
  if (activation == Activation::kRelu) return z < 0 ? 0 : z;
  // The tanh form of GELU, which is jax.nn's default, is z times a sigmoid too.
  const Real gelu_gate = Real(1.5957691216057308) * (z + Real(0.044715) * z * z * z);
  return z / (1 + exp(activation == Activation::kGelu ? -gelu_gate : -z));
}

template <typename Real>
JF_DEVICE Real scalar_of(const BatchOperand& operand, int64_t batch) {
  return operand.data ? static_cast<const Real*>(operand.data)[operand.batch(batch)] : 0;
}

template <typename Visit>
JF_DEVICE void with_source_type(const SplitKParams& params, Visit visit) {
  dispatch<float, bf16, f16, int32_t, double>(params.source.dtype, visit);
}

// Within a problem.
JF_DEVICE bool broadcasts_source(const SplitKParams& params) {
  return params.source_index.run.value() != params.size;
}

// Spares a second wait for memory after the sum. Vectors gain nothing from it.
template <typename Slice>
JF_DEVICE void prefetch_source(const SplitKParams& params, const Slice& slice) {
  if (params.source.data == nullptr || broadcasts_source(params)) return;
  int bytes = 0;
  with_source_type(params, [&](auto type) { bytes = sizeof(type); });
  const char* source = static_cast<const char*>(params.source.data) +
                       params.source.batch(slice.batch()) * params.size * bytes;
#pragma unroll
  for (int e = 0; e < slice.kWidth; ++e) {
    if (slice.has(e)) prefetch_to_l1(source + slice.index(e) * bytes);
  }
}

template <typename Slice, typename Real, int kWidth>
JF_DEVICE void add_source(const SplitKParams& params, const Slice& slice, Real beta,
                          Real (&z)[kWidth]) {
  constexpr bool kVector = Slice::kIsVector;
  const BroadcastIndex& index = params.source_index;
  const int64_t start = params.source.batch(slice.batch()) * index.run.value();
  const bool in_step = kVector && index.inner.value() == 1 && index.run.value() % kWidth == 0;
  int64_t at[kWidth];
  at[0] = start + index(slice.index(0));
  if (!kVector && !broadcasts_source(params)) {
#pragma unroll
    for (int e = 1; e < kWidth; ++e) at[e] = slice.has(e) ? start + slice.index(e) : start;
  } else if (!in_step) {
#pragma unroll
    for (int e = 1; e < kWidth; ++e) at[e] = slice.has(e) ? start + index(slice.index(e)) : start;
  }
  with_source_type(params, [&](auto type) {
    using Source = decltype(type);
    const Source* source = static_cast<const Source*>(params.source.data);
    Pack<Source, kWidth> pack;
    if (in_step) {
      pack.load(source + at[0]);
    } else {
#pragma unroll
      for (int e = 0; e < kWidth; ++e) pack.set(e, source[at[e]]);
    }
#pragma unroll
    for (int e = 0; e < kWidth; ++e) z[e] += beta * pack.template as<Real>(e);
  });
}

template <typename T, typename Slice>
__global__ void __launch_bounds__(kSumThreads)
    split_k(const __grid_constant__ SplitKParams params, const SumLayout layout) {
  using Real = Compute<T>;
  constexpr int kWidth = Slice::kWidth;
  const Slice slice(layout);
  if (slice.is_empty()) return;
  if constexpr (!Slice::kIsVector) prefetch_source(params, slice);
  const Real alpha = scalar_of<Real>(params.alpha, slice.batch());
  const Real beta = scalar_of<Real>(params.beta, slice.batch());
  const int64_t start = params.partials.batch(slice.batch()) * params.parts * params.size;
  Accumulator<T> totals[1][kWidth];
  const auto& sums = totals[0];
  slice.sum(static_cast<const T*>(params.partials.data) + start, params.parts, params.size, totals);

  const auto store = [&](const auto& values) {
    dispatch<bf16, f16, float, double, int8_t, uint8_t, int16_t, uint16_t, int32_t, uint32_t,
             int64_t>(params.output_dtype, [&](auto type) {
      slice.store(static_cast<decltype(type)*>(params.output) + slice.batch() * params.size,
                  values);
    });
  };
  if constexpr (std::is_integral_v<T>) {
    if (alpha == 1 && beta == 0 && params.activation == Activation::kNone) return store(sums);
  }
  Real z[kWidth];
#pragma unroll
  for (int e = 0; e < kWidth; ++e) z[e] = alpha * convert<Real>(sums[e]);
  if (beta != 0) add_source(params, slice, beta, z);
  if (params.activation != Activation::kNone) {
#pragma unroll
    for (Real& value : z) value = activate(params.activation, value);
  }
  store(z);
}

}  // namespace

cudaError_t launch_split_k(const SplitKParams& params, cudaStream_t stream) {
  cudaError_t status = cudaErrorInvalidValue;
  dispatch<f16, bf16, float, double, int32_t>(params.partials.dtype, [&](auto type) {
    using T = decltype(type);
    const bool vector = params.size * sizeof(T) % kVectorBytes == 0 &&
                        is_aligned(params.output, kVectorBytes) &&
                        is_aligned(params.partials.data, kVectorBytes) &&
                        is_aligned(params.source.data, kVectorBytes);
    status = launch_sum<T>(vector, params.batch * params.size, params.parts, [&](auto* slice) {
      using Slice = std::remove_pointer_t<decltype(slice)>;
      const SumLayout layout = Slice::layout(params.batch, params.size);
      return launch(registered<Module::kSplitK, split_k<T, Slice>>(), layout.grid(), stream, params,
                    layout);
    });
  });
  return status;
}

}  // namespace jax_fused
