// Hands the handlers, and what they were built for, to Python.
#include <cuda_runtime_api.h>
#include <nanobind/nanobind.h>

#include "attention_facts.h"
#include "handlers/handlers.h"
#include "kernels/common/modules.h"
#include "rule_support.h"

namespace nb = nanobind;

NB_MODULE(_ffi, module) {
  module.attr("architectures") = JAX_FUSED_ARCHITECTURES;
  module.attr("jaxlib_version") = JAX_FUSED_JAXLIB_VERSION;
  module.attr("runtime_version") = CUDART_VERSION;

  // 0 where there is no driver. Creates no context.
  module.def("driver_version", [] {
    int version = 0;
    cudaDriverGetVersion(&version);
    return version;
  });

  module.def("count_loaded_kernels", jax_fused::count_loaded_kernels);

  jax_fused::bind_attention_facts(module);
  jax_fused::bind_rule_support(module);

  module.def("handlers", [] {
    nb::dict handlers;
    const auto add = [&](const char* name, jax_fused::Handler handler) {
      nb::dict stages;
      stages["initialize"] = nb::capsule(reinterpret_cast<void*>(handler.initialize));
      stages["execute"] = nb::capsule(reinterpret_cast<void*>(handler.execute));
      handlers[name] = stages;
    };
    add("jax_fused_softmax", jax_fused::softmax_handler());
    add("jax_fused_softmax_backward", jax_fused::softmax_backward_handler());
    add("jax_fused_reduce_split_k", jax_fused::reduce_split_k_handler());
    add("jax_fused_reduce_dkv_chunks", jax_fused::reduce_dkv_chunks_handler());
    add("jax_fused_resize_rows", jax_fused::resize_rows_handler());
    add("jax_fused_tile_map", jax_fused::tile_map_handler());
    add("jax_fused_merge_attention", jax_fused::merge_attention_handler());
    add("jax_fused_decode_forward", jax_fused::decode_forward_handler());
    add("jax_fused_portable_forward", jax_fused::portable_forward_handler());
    add("jax_fused_portable_backward", jax_fused::portable_backward_handler());
    add("jax_fused_portable_tangent", jax_fused::portable_tangent_handler());
    add("jax_fused_short_forward", jax_fused::short_forward_handler());
    add("jax_fused_short_backward", jax_fused::short_backward_handler());
    add("jax_fused_portable_serving", jax_fused::portable_serving_handler());
    add("jax_fused_decode", jax_fused::decode_handler());
    add("jax_fused_portable_attention", jax_fused::portable_attention_handler());
    add("jax_fused_portable_attention_backward", jax_fused::portable_attention_backward_handler());
#ifdef JAX_FUSED_HOPPER
    add("jax_fused_hopper_forward", jax_fused::hopper_forward_handler());
    add("jax_fused_hopper_backward", jax_fused::hopper_backward_handler());
    add("jax_fused_hopper_tangent", jax_fused::hopper_tangent_handler());
    add("jax_fused_hopper_serving", jax_fused::hopper_serving_handler());
    add("jax_fused_attention", jax_fused::attention_handler());
    add("jax_fused_attention_backward", jax_fused::attention_backward_handler());
#endif
    return handlers;
  });
}
