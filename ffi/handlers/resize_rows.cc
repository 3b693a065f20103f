#include "kernels/pad/resize_rows.h"

#include "handlers/buffers.h"

namespace jax_fused {
namespace {

// The element's size is an attribute, as these headers don't know the types of newer jaxlibs.
ffi::Error resize_rows(cudaStream_t stream, Buffer input, Result output, int64_t item_bytes) {
  Call call("resize_rows");
  const Dims rows = call.leading(*output, 1);
  call.require(call.leading(input, 1) == rows, "buffers differ in their rows");
  call.require(is_given(*output) && item_bytes > 0, "the result is empty");
  const ResizeRowsParams params = {input.untyped_data(), output->untyped_data(), product(rows),
                                   call.trailing(input, 1)[0] * item_bytes,
                                   call.trailing(*output, 1)[0] * item_bytes};
  return call.launch(launch_resize_rows, params, stream);
}

}  // namespace

JF_DEFINE_HANDLER(resize_rows, module_loader<Module::kResizeRows>(),
                  bind_buffers<1, 1>().Attr<int64_t>("item_bytes"))

}  // namespace jax_fused
