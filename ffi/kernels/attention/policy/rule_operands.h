// The arrays that a generated policy reads. jax_fused/_attention/rules/launch.py lays them out.
#pragma once

#include "kernels/common/host_device.h"

namespace jax_fused {

// How an array [batch or 1, heads or 1, length] numbers its rows. A broadcast axis has stride 0.
struct RuleRows {
  int batch_stride;
  int head_stride;

  JF_HOST_DEVICE int of(int batch, int head) const {
    return batch * batch_stride + head * head_stride;
  }
};

struct RuleOperand {
  const void* data;
  const void* ranges;  // [rows, length / kMapTile, 2]: the least and greatest entry of each tile
  float* gradient;     // [its own rows, length]; it is added to, in no fixed order
  RuleRows rows;
  RuleRows gradient_rows;
  int length;
};

struct RuleOperands {
  static constexpr int kCapacity = 32;

  RuleOperand each[kCapacity];
};

}  // namespace jax_fused
