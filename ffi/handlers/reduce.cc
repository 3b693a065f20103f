#include "handlers/buffers.h"
#include "kernels/reduce/dkv_chunks.h"
#include "kernels/reduce/split_k.h"

namespace jax_fused {
namespace {

// The batch axes are those of alpha, which is a scalar until vmap adds some.
ffi::Error reduce_split_k(cudaStream_t stream, Buffer partials, Buffer source, Buffer alpha,
                          Buffer beta, Result output, int64_t activation) {
  const DTypes inputs = {DType::kF16, DType::kBF16, DType::kF32, DType::kF64, DType::kS32};
  Call call("reduce_split_k");
  const Dims dims = output->dimensions();
  const size_t batch_rank = alpha.dimensions().size();
  if (!call.require(batch_rank <= dims.size() && partials.dimensions().size() == dims.size() + 1,
                    "buffers differ in rank")) {
    return call.fault();
  }
  const Dims batch = dims.first(batch_rank), own = dims.last(dims.size() - batch_rank);
  call.require(partials.dimensions().last(own.size()) == own, "partials don't match the result");
  call.require(is_given(partials) && is_given(alpha), "a required buffer is empty");
  call.require(is_given(source) == is_given(beta), "source and beta come together");
  call.require(activation >= 0 && activation <= static_cast<int>(Activation::kSilu),
               "unknown activation");

  SplitKParams params = {};
  params.batch = product(batch);
  params.parts = partials.dimensions()[batch_rank];
  params.size = product(own);
  params.partials = call.operand(partials, batch, own.size() + 1, inputs);
  params.source = call.operand(source, batch, own.size(), inputs);
  if (is_given(source))
    params.source_index = call.broadcast(call.trailing(source, own.size()), own);
  params.alpha = call.operand(alpha, batch, 0, {compute_dtype(params.partials.dtype)});
  params.beta = call.operand(beta, batch, 0, {compute_dtype(params.partials.dtype)});
  params.activation = static_cast<Activation>(activation);
  params.output = output->untyped_data();
  params.output_dtype = call.dtype(
      *output, {DType::kF16, DType::kBF16, DType::kF32, DType::kF64, DType::kS8, DType::kU8,
                DType::kS16, DType::kU16, DType::kS32, DType::kU32, DType::kS64});
  return call.launch(launch_split_k, params, stream);
}

ffi::Error reduce_dkv_chunks(cudaStream_t stream, Buffer dqkv, Buffer chunks, Buffer live,
                             Result output) {
  const DTypes floats = {DType::kF16, DType::kBF16, DType::kF32, DType::kF64};
  Call call("reduce_dkv_chunks");
  const Dims rows = call.leading(*output, 3), row = call.trailing(*output, 3);
  const Dims parts = call.trailing(chunks, 4);
  call.require(dqkv.untyped_data() == output->untyped_data(), "dqkv must alias the result");
  call.require(row[0] == 3 && parts[1] == 2 && parts.last(2) == row.last(2),
               "chunks don't match dqkv");
  call.require(is_given(chunks) && is_given(live), "a required buffer is empty");

  DkvChunksParams params = {};
  params.rows = product(rows);
  params.parts = parts[0];
  params.hidden = row[1] * row[2];
  params.chunks = call.operand(chunks, rows, 4, floats);
  params.live = call.operand(live, rows, 0, {DType::kBool});
  char* const dq = static_cast<char*>(output->untyped_data());
  const int64_t third = params.hidden * ffi::ByteWidth(output->element_type());
  params.dq = dq;
  params.dk = dq + third;
  params.dv = dq + 2 * third;
  params.layout = RowLayout::tokens_first(1, 3);
  params.size = Divisor(greater<int64_t>(params.hidden, 1));
  params.dtype = call.dtype(*output, floats);
  return call.launch(launch_dkv_chunks, params, stream);
}

}  // namespace

JF_DEFINE_HANDLER(reduce_split_k, module_loader<Module::kSplitK>(),
                  bind_buffers<4, 1>().Attr<int64_t>("activation"))
JF_DEFINE_HANDLER(reduce_dkv_chunks, module_loader<Module::kDkvChunks>(), bind_buffers<3, 1>())

}  // namespace jax_fused
