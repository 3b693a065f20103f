// Tells Python what it needs to know of the attention kernels, so that it keeps no copy.
#pragma once

#include <nanobind/nanobind.h>

namespace jax_fused {

void bind_attention_facts(nanobind::module_& module);

}  // namespace jax_fused
