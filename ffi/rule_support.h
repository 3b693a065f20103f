// What Python needs of the extension in order to compile the kernels with a generated policy.
#pragma once

#include <nanobind/nanobind.h>

namespace jax_fused {

void bind_rule_support(nanobind::module_& module);

}  // namespace jax_fused
