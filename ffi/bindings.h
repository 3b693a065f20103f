// The parts of the extension module.
#pragma once

#include <nanobind/nanobind.h>

namespace jax_fused {

void bind_attention_facts(nanobind::module_& module);
void bind_rule_support(nanobind::module_& module);

}  // namespace jax_fused
