// Chooses an instance of an attention kernel for a problem, and launches it.
#pragma once

#include "kernels/attention/core/head_sizes.h"
#include "kernels/attention/launchers.h"
#include "kernels/attention/policy/policy.cuh"
#include "kernels/common/dtype.cuh"
#include "kernels/common/launch.cuh"

namespace jax_fused {

// Returns launch(T{}, sizes), for the problem's type among `Types` and for its HeadSizes.
template <MoreSizes kMore, typename... Types, typename Launch>
cudaError_t with_type_and_sizes(const AttentionInputs& inputs, Launch launch) {
  const AttentionShape& shape = inputs.shape;
  cudaError_t status = cudaErrorInvalidValue;
  dispatch<Types...>(inputs.query.dtype, [&](auto type) {
    constexpr MoreSizes kOwn = kIsHalf<decltype(type)> ? kMore : MoreSizes::kNone;
    if (kOwn == MoreSizes::kNone && shape.is_wide()) return;
    status = with_sizes<kOwn>(shape.head_size, shape.value_size,
                              [&](auto sizes) { return launch(type, sizes); });
  });
  return status;
}

// Calls launch() for each part of so many columns, with `first_column` at its start.
template <typename Launch>
cudaError_t for_each_column_part(int columns, int& first_column, Launch launch) {
  for (first_column = 0; first_column < columns; first_column += kPartColumns)
    JF_RETURN_IF_ERROR(launch());
  return cudaSuccess;
}

// One instance of a pass's main kernel. All instances with the same traits take the same job.
struct MainKernel {
  const void* function;
  int shared_bytes;
  int cluster = 1;

  template <Module kModule, typename Kernel, auto kFunction>
  static MainKernel built_in() {
    constexpr int kBytes = sizeof(typename Kernel::Shared);
    return {reinterpret_cast<const void*>(registered<kModule, kFunction, kBytes>().function),
            kBytes};
  }

  // Launches `rule` instead, unless that is null. A kernel may need less than its shared memory.
  template <typename Job>
  cudaError_t launch(const RuleKernel* rule, int64_t blocks, int threads, cudaStream_t stream,
                     const Job& job, int used_bytes = INT32_MAX) const {
    const auto start = [&](const void* kernel, int bytes, const auto& argument) {
      const void* arguments[] = {&argument};
      return launch_untyped(kernel, {blocks, dim3(threads), cluster, lesser(bytes, used_bytes)},
                            stream, arguments);
    };
    if (rule == nullptr) return start(function, shared_bytes, WithOperands<Job, NoOperands>{job});
    const WithOperands<Job, RuleOperands> argument = {job, rule->operands};
    if (rule->compiled.parameter_bytes != sizeof(argument)) return cudaErrorInvalidKernelImage;
    return start(rule->compiled.function, rule->compiled.shared_bytes, argument);
  }
};

// Returns choose(features), as a constant, for the first of those listed that the problem has.
template <Features kFirst, Features... kRest, typename Choose>
MainKernel with_builtin_policy(const AttentionInputs& inputs, Choose choose) {
  if constexpr (sizeof...(kRest) > 0) {
    if (inputs.features() != kFirst) return with_builtin_policy<kRest...>(inputs, choose);
  } else {
    static_assert(kFirst == Features::kAny);
  }
  return choose(std::integral_constant<Features, kFirst>());
}

}  // namespace jax_fused
