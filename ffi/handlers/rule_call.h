// The part of an attention call that a kernel compiled at run time needs.
#pragma once

#include <functional>
#include <optional>

#include "handlers/named_call.h"
#include "kernels/attention/launchers.h"

namespace jax_fused {

// Turns a call's `program` into an image for a GPU of this compute capability, or throws. Python
// provides it, as it may have to compile the program again.
using ProgramResolver = std::function<KernelImage(std::string_view program, int major, int minor)>;
void set_program_resolver(ProgramResolver resolver);

// Loads the call's program onto the current device, if it has one that isn't there yet.
ffi::Error load_program(ffi::Dictionary attributes);

// Nothing, for a call with no program.
std::optional<RuleKernel> read_rule(NamedCall& call, const AttentionShape& shape);

// Clears the gradients that `read_rule` has found, since the kernel adds to them.
cudaError_t zero_rule_gradients(NamedCall& call, cudaStream_t stream);

}  // namespace jax_fused
