// The passes of attention, each of which turns a call into the parameters of a launcher.
#pragma once

#include "handlers/attention_call.h"
#include "handlers/rule_call.h"
#include "kernels/attention/launchers.h"
#include "kernels/common/per_device.h"

namespace jax_fused {

// These three need the call's shape to have been read.
AttentionParams forward_params(AttentionCall& call, bool is_step = false);
serving::Scales read_step(AttentionCall& call, const AttentionInputs& inputs);
// It leaves out the gradients of the queries, keys and values. With `has_delta` it takes no output.
AttentionBackwardParams backward_params(AttentionCall& call, bool has_delta = false);

template <typename Params>
ffi::Error finish(AttentionCall& call, Launcher<Params> launcher, const Params& params,
                  cudaStream_t stream) {
  const std::optional<RuleKernel> rule = read_rule(call, params.inputs.shape);
  call.list(Operand::earlier_results);
  call.require_all_read();
  return call.launch(
      [&](const Params&, cudaStream_t) {
        JF_RETURN_IF_ERROR(zero_rule_gradients(call, stream));
        return launcher(params, rule ? &*rule : nullptr, stream);
      },
      params, stream);
}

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
