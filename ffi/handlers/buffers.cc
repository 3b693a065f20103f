#include "handlers/buffers.h"

#include <algorithm>
#include <utility>

#include "handlers/rule_call.h"

namespace jax_fused {

ffi::Error load_kernels(std::initializer_list<Module> modules, ffi::Dictionary attributes) {
  for (const Module module : modules) {
    if (const cudaError_t status = load_module(module); status != cudaSuccess) {
      return ffi::Error::Internal(std::string("jax_fused could not load its kernels: ") +
                                  cudaGetErrorName(status) + ", " + cudaGetErrorString(status));
    }
  }
  return load_program(attributes);
}

DType Call::dtype(const Buffer& buffer, DTypes allowed) {
  static constexpr std::pair<ffi::DataType, DType> kKnown[] = {
      {ffi::PRED, DType::kBool},       {ffi::F16, DType::kF16}, {ffi::BF16, DType::kBF16},
      {ffi::F32, DType::kF32},         {ffi::F64, DType::kF64}, {ffi::S8, DType::kS8},
      {ffi::U8, DType::kU8},           {ffi::S16, DType::kS16}, {ffi::U16, DType::kU16},
      {ffi::S32, DType::kS32},         {ffi::U32, DType::kU32}, {ffi::S64, DType::kS64},
      {ffi::F8E4M3FN, DType::kF8E4M3},
  };
  for (const auto& [theirs, ours] : kKnown) {
    if (theirs == buffer.element_type() && std::count(allowed.begin(), allowed.end(), ours)) {
      return ours;
    }
  }
  require(false, "a buffer has the wrong element type");
  return *allowed.begin();
}

Dims Call::trailing(const Buffer& buffer, size_t count) {
  static constexpr int64_t kOnes[] = {1, 1, 1, 1, 1, 1};
  const Dims dims = buffer.dimensions();
  if (require(dims.size() >= count, "a buffer has too few axes")) return dims.last(count);
  return Dims(kOnes, std::min(count, std::size(kOnes)));
}

Dims Call::leading(const Buffer& buffer, size_t trailing_count) {
  const Dims dims = buffer.dimensions();
  const bool enough = require(dims.size() >= trailing_count, "a buffer has too few axes");
  return dims.first(enough ? dims.size() - trailing_count : 0);
}

BroadcastIndex Call::broadcast(Dims own, Dims full) {
  if (!require(own.size() == full.size(), "buffers differ in rank")) return {};
  if (!require(product(full) > 0, "a result is empty")) return {};
  int64_t run = 1, inner = 1;
  for (size_t axis = 0; axis < full.size(); ++axis) {
    if (own[axis] == 1) {
      if (run != 1) inner *= full[axis];
    } else if (require(own[axis] == full[axis] && inner == 1, "a buffer doesn't broadcast")) {
      run *= full[axis];
    }
  }
  return {Divisor(inner), Divisor(run)};
}

BatchOperand Call::operand(const Buffer& buffer, Dims batch, size_t trailing_count,
                           DTypes allowed) {
  if (!is_given(buffer)) return {};
  return {buffer.untyped_data(), broadcast(leading(buffer, trailing_count), batch),
          dtype(buffer, allowed)};
}

RowsOperand Call::table(const Buffer& buffer, Dims batch, const RowsShape& shape, DTypes allowed) {
  if (!is_given(buffer)) return {};
  const BatchOperand batched = operand(buffer, batch, 3, allowed);
  const Dims dims = trailing(buffer, 3);
  const auto stride = [&](int axis, int64_t full, int64_t rows_within) {
    require(dims[axis] == 1 || dims[axis] == full, "a buffer doesn't broadcast");
    return dims[axis] == 1 ? 0 : rows_within;
  };
  RowsOperand rows;
  rows.data = batched.data;
  rows.dtype = batched.dtype;
  rows.rows = buffer.element_count() / dims[2];
  rows.batch = batched.batch;
  rows.batch_stride = batched.batch.run.value() == 1 ? 0 : dims[0] * dims[1];
  rows.head_stride = stride(0, shape.heads, dims[1]);
  rows.query_stride = stride(1, shape.queries, 1);
  rows.key_stride = stride(2, shape.keys, 1);
  return rows;
}

ffi::Error Call::fault() const {
  return ffi::Error::InvalidArgument(std::string("jax_fused_") + name_ + ": " + fault_);
}

ffi::Error Call::outcome(cudaError_t status) const {
  if (status == cudaSuccess) return ffi::Error::Success();
  return ffi::Error::Internal(std::string("jax_fused_") + name_ + " failed to launch: " +
                              cudaGetErrorName(status) + ", " + cudaGetErrorString(status));
}

}  // namespace jax_fused
