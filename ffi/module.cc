// Hands the handlers, and what they were built for, to Python.
#include <cuda_runtime_api.h>
#include <nanobind/nanobind.h>

#include "bindings.h"
#include "handlers/registry.h"
#include "kernels/common/modules.h"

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

  nb::dict handlers;
  nb::set migrations;
  for (const jax_fused::Handler& handler : jax_fused::handlers()) {
    nb::dict stages;
    stages["initialize"] = nb::capsule(reinterpret_cast<void*>(handler.initialize));
    stages["execute"] = nb::capsule(reinterpret_cast<void*>(handler.execute));
    handlers[handler.name] = stages;
    if (handler.is_migration) migrations.add(handler.name);
  }
  module.attr("handlers") = handlers;
  module.attr("migrations") = migrations;
}
