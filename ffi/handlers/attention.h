// The passes of attention, each of which turns a call into the parameters of a launcher.
#pragma once

#include "handlers/attention_call.h"
#include "kernels/attention/launchers.h"

namespace jax_fused {

ffi::Error run_pass(AttentionCall& call, Launcher<AttentionParams>, cudaStream_t stream);
ffi::Error run_pass(AttentionCall& call, Launcher<AttentionBackwardParams>, cudaStream_t stream);

// Defines the handler `name`, which loads the modules and calls run(call, launcher, stream).
#define JF_DEFINE_ATTENTION(name, run, launcher, ...)                              \
  static ffi::Error name(cudaStream_t stream, ffi::RemainingArgs operands,         \
                         ffi::RemainingRets results, ffi::Dictionary attributes) { \
    AttentionCall call(#name, operands, results, attributes);                      \
    return run(call, launcher, stream);                                            \
  }                                                                                \
  JF_DEFINE_HANDLER(name, (module_loader<__VA_ARGS__>()), bind_by_name())

}  // namespace jax_fused
