#include "kernels/reduce/merge.h"

#include "handlers/buffers.h"

namespace jax_fused {
namespace {

// `outputs` is [*batch, parts, *rows, size], with `row_axes` axes of rows.
ffi::Error merge_attention(cudaStream_t stream, Buffer outputs, Buffer residuals, Result output,
                           Result residual, int64_t row_axes) {
  Call call("merge_attention");
  const int64_t rank = output->dimensions().size();
  if (!call.require(0 <= row_axes && row_axes < rank && is_given(outputs) &&
                        outputs.dimensions().size() == size_t(rank + 1) &&
                        residuals.dimensions().size() == size_t(rank),
                    "a buffer is empty, or has the wrong rank"))
    return call.fault();
  const Dims batch = call.leading(*output, row_axes + 1);
  const Dims own = call.trailing(outputs, row_axes + 2);
  call.require(own.last(row_axes + 1) == call.trailing(*output, row_axes + 1) &&
                   own.first(row_axes + 1) == call.trailing(residuals, row_axes + 1) &&
                   residual->dimensions() == call.leading(*output, 1) && is_given(residuals),
               "the shapes don't match");
  MergeParams params = {};
  const DType dtype = call.dtype(*output, {DType::kF16, DType::kBF16, DType::kF32, DType::kF64});
  call.dtype(*residual, {compute_dtype(dtype)});
  params.batch = product(batch);
  params.parts = own[0];
  params.rows = product(own.first(row_axes + 1).last(row_axes));
  params.size = own[row_axes + 1];
  params.outputs = call.operand(outputs, batch, row_axes + 2, {dtype});
  params.residuals = call.operand(residuals, batch, row_axes + 1, {compute_dtype(dtype)});
  params.output = output->untyped_data();
  params.residual = residual->untyped_data();
  return call.launch(launch_merge, params, stream);
}

}  // namespace

JF_DEFINE_HANDLER(merge_attention, module_loader<Module::kMerge>(),
                  bind_buffers<2, 2>().Attr<int64_t>("row_axes"))

}  // namespace jax_fused
