// Two blocks of a cluster that work on one tile of a backward pass. column_pair.cuh and
// key_pair.cuh are the two ways to share it.
#pragma once

#include "kernels/sm90/cluster.cuh"
#include "kernels/sm90/warpgroup.cuh"

namespace jax_fused::hopper {

struct BlockPair {
  static JF_DEVICE int own() { return blockIdx.x % 2; }
  static JF_DEVICE int other() { return own() ^ 1; }

  // Every warp arrives once, after the barriers' inits if it has a part in those. A warp waits
  // before it first writes to the other block.
  static JF_DEVICE void announce_start() {
    __syncwarp();
    sm90::arrive_in_cluster_as_warp();
  }
  static JF_DEVICE void wait_for_start() { sm90::wait_for_cluster_as_warp(); }
};

}  // namespace jax_fused::hopper
