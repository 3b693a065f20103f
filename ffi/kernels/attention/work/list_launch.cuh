// Launches a main kernel over lists, with what comes before and after it.
#pragma once

#include <functional>

#include "kernels/attention/instances.cuh"
#include "kernels/attention/work/list_items.cuh"

namespace jax_fused {

// A whole forward pass, in tiles of so many rows. The pass that sums the keys' weights may have
// room for only some queries' logits, and then calls launch_main(work) several times.
cudaError_t launch_lists(const ListParams& params, const RuleKernel* rule, int tile_rows,
                         cudaStream_t stream,
                         const std::function<cudaError_t(const ListLaunch&)>& launch_main);

}  // namespace jax_fused
