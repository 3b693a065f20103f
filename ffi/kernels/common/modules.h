// Loads kernels onto a GPU before their first launch.
//
// CUDA would otherwise load each kernel when it is first launched. Loading may wait for all work on
// the device, and so never ends if a collective there is waiting for this very thread.
#pragma once

#include <cuda_runtime_api.h>

namespace jax_fused {

// Kernels that are loaded together.
enum class Module {
  kSoftmax,
  kSoftmaxBackward,
  kSplitK,
  kDkvChunks,
  kResizeRows,
  kMerge,
  kNormRope,
  kAppend,
  kTileMap,
  kHopperForward,
  kLightForward,
  kHopperBackward,
  kPortableForward,
  kPortableBackward,
  kShortForward,
  kShortBackward,
  kDecode,
  kServingPlan,
  kHopperServing,
  kPortableServing,
  kHopperTangent,
  kPortableTangent,
  kLists,
  kTopKeys,
  kEncoding,
  kCount,
};

// Called for each kernel while the library is loaded, and never later.
bool register_kernel(Module module, const void* kernel, int shared_bytes);

// Loads a module onto the current device, unless it is there already, and allows its kernels the
// shared memory that they were registered with.
cudaError_t load_module(Module module);

// How many kernels `load_module` has loaded, on all devices together.
int count_loaded_kernels();

}  // namespace jax_fused
