// Chooses a kernel's instance for a problem.
#pragma once

#include "kernels/attention/attention.h"
#include "kernels/common/dtype.cuh"

namespace jax_fused {

// Returns launch(T{}, size), where `size` is the std::integral_constant of the least head size that
// there are kernels for, and that holds both of the problem's.
template <typename... Types, typename Launch>
cudaError_t launch_variant(const AttentionInputs& inputs, Launch launch) {
  cudaError_t status = cudaErrorInvalidValue;
  dispatch<Types...>(inputs.query.dtype, [&](auto type) {
    const int size = inputs.shape.larger_size();
    status = size <= 64    ? launch(type, std::integral_constant<int, 64>())
             : size <= 128 ? launch(type, std::integral_constant<int, 128>())
                           : launch(type, std::integral_constant<int, 256>());
  });
  return status;
}

}  // namespace jax_fused
