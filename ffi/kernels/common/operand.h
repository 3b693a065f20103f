// How kernels find their inputs.
#pragma once

#include "kernels/common/dtype.h"
#include "kernels/common/index.h"

namespace jax_fused {

// An input whose batch may be broadcast.
struct BatchOperand {
  const void* data = nullptr;
  BroadcastIndex batch;
  DType dtype = DType::kF32;
};

struct RowsShape {
  int64_t batch;
  int64_t heads;
  int64_t queries;
  int64_t keys;

  int64_t rows() const { return batch * heads * queries; }
};

// An input that broadcasts to a RowsShape. Strides are 0 on a broadcast axis. That of the keys
// counts elements, and the others count the operand's own rows.
struct RowsOperand {
  const void* data = nullptr;  // null for one that wasn't given
  int64_t rows = 0;
  BroadcastIndex batch;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t query_stride = 0;
  int key_stride = 0;
  DType dtype = DType::kF32;

  template <typename Index>
  JF_HOST_DEVICE Index row(Index of_batch, Index head, Index query) const {
    return batch(of_batch) * static_cast<Index>(batch_stride) +
           head * static_cast<Index>(head_stride) + query * static_cast<Index>(query_stride);
  }
};

}  // namespace jax_fused
