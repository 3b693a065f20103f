// The attention handlers that only exported programs of earlier releases call. Each translates its
// call into one of today's.
#include "handlers/attention.h"

#include "kernels/attention/core/split_keys.h"

namespace jax_fused::migrations {
namespace {

// Version 2 had smaller workspaces for split keys, and its portable forward kernel read pages.
ffi::Error from_version_2(AttentionCall& call, Launcher<AttentionParams> launcher,
                          cudaStream_t stream) {
  call.read_shape(Output::output);
  int64_t& splits = call.attributes().splits;
  splits = lesser(splits, kMaxSplits);
  while (splits > 1 &&
         !partial_rows(call.shape(), splits).fit(call[Output::workspace].size_bytes()))
    --splits;
  return run_pass(call, call.has(Operand::block_tables) ? &launch_decode : launcher, stream);
}

// Version 1 had its buffers in a fixed order, with empty ones for those that are absent.
#define JF_OPERANDS                                                                          \
  "query,key,value,scale,offset,query_lengths,query_starts,query_segments,query_ranges,"     \
  "key_lengths,key_starts,key_segments,key_ranges,mask_classes,mask_bits,bias,slopes,sinks," \
  "seed,examples,head_ids,block_tables"

void name_buffers(AttentionCall& call, const char* operands, const char* results) {
  call.attributes().operands = operands;
  call.attributes().results = results;
  call.sort_buffers();
  // Packed sequences came with an offset of the whole batch entry, which meant nothing.
  if (call[Operand::offset].dimensions().size() < call[Operand::query_starts].dimensions().size() &&
      call.has(Operand::query_starts))
    call.drop(Operand::offset);
}

ffi::Error from_version_1(AttentionCall& call, Launcher<AttentionParams> launcher,
                          cudaStream_t stream) {
  name_buffers(call, JF_OPERANDS, "output,lse,split_lse,workspace");
  return from_version_2(call, launcher, stream);
}

ffi::Error from_version_1(AttentionCall& call, Launcher<AttentionBackwardParams> launcher,
                          cudaStream_t stream) {
  name_buffers(call, JF_OPERANDS ",output,lse,split_lse,d_output,d_lse",
               "d_query,d_key,d_value,d_bias,d_slopes,delta,chunks,workspace");
  return run_pass(call, launcher, stream);
}

}  // namespace

constexpr bool kIsMigration = true;

JF_DEFINE_ATTENTION(decode, from_version_1, launch_decode, Module::kDecode, Module::kMerge)
JF_DEFINE_ATTENTION(decode_forward, from_version_2, launch_decode, Module::kDecode, Module::kMerge)
JF_DEFINE_ATTENTION(portable_attention, from_version_1, launch_portable_forward,
                    Module::kPortableForward, Module::kDecode, Module::kMerge)
JF_DEFINE_ATTENTION(portable_forward, from_version_2, launch_portable_forward,
                    Module::kPortableForward, Module::kDecode, Module::kMerge)
JF_DEFINE_ATTENTION(portable_attention_backward, from_version_1, launch_portable_backward,
                    Module::kPortableBackward, Module::kDkvChunks)

#ifdef JAX_FUSED_HOPPER
JF_DEFINE_ATTENTION(attention, from_version_1, launch_hopper_forward, Module::kHopperForward,
                    Module::kMerge)
JF_DEFINE_ATTENTION(hopper_forward, from_version_2, launch_hopper_forward, Module::kHopperForward,
                    Module::kMerge)
JF_DEFINE_ATTENTION(attention_backward, from_version_1, launch_hopper_backward,
                    Module::kHopperBackward, Module::kDkvChunks)
#endif

}  // namespace jax_fused::migrations
