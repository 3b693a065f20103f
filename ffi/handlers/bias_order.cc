#include "kernels/attention/policy/bias_order.h"

#include "handlers/buffers.h"
#include "kernels/attention/core/params.h"

namespace jax_fused {
namespace {

// Rows are [..., queries, keys], and fragments [..., keys, queries].
ffi::Error reorder_bias(cudaStream_t stream, Buffer from, Result to, int64_t is_gradient,
                        int64_t window_left, int64_t window_right) {
  Call call("reorder_bias");
  const Buffer &rows = is_gradient ? *to : from, &fragments = is_gradient ? from : *to;
  const Dims plane = call.trailing(rows, 2);
  const DType dtype = call.dtype(rows, {DType::kF16, DType::kBF16, DType::kF32});
  const Window window = {window_left, window_right};
  call.dtype(fragments, {is_gradient ? DType::kF32 : dtype});
  call.require(rows.element_count() == fragments.element_count(), "buffers differ in their size");
  call.require(plane[0] % BiasTable::kGroup == 0 && plane[1] % BiasTable::kGroup == 0 &&
                   greater(plane[0], plane[1]) <= AttentionShape::kMaxLength && window.is_valid(),
               "bad shape or window");
  const BiasOrderParams params = {from.untyped_data(),
                                  to->untyped_data(),
                                  dtype,
                                  is_gradient != 0,
                                  product(call.leading(rows, 2)),
                                  static_cast<int>(plane[0]),
                                  static_cast<int>(plane[1]),
                                  window};
  return call.launch(launch_bias_order, params, stream);
}

}  // namespace

JF_DEFINE_HANDLER(reorder_bias, module_loader<Module::kTileMap>(),
                  bind_buffers<1, 1>()
                      .Attr<int64_t>("is_gradient")
                      .Attr<int64_t>("window_left")
                      .Attr<int64_t>("window_right"))

}  // namespace jax_fused
