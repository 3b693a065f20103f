// Every XLA FFI handler. Exported programs hold their names and signatures.
#pragma once

#include "xla/ffi/api/c_api.h"

namespace jax_fused {

// The stages of one custom call.
struct Handler {
  XLA_FFI_Handler* initialize;  // loads the kernels
  XLA_FFI_Handler* execute;
};

Handler softmax_handler();
Handler softmax_backward_handler();
Handler reduce_split_k_handler();
Handler reduce_dkv_chunks_handler();
Handler resize_rows_handler();
Handler tile_map_handler();
Handler merge_attention_handler();
Handler decode_forward_handler();
Handler portable_forward_handler();
Handler portable_backward_handler();
Handler short_forward_handler();
Handler short_backward_handler();
Handler hopper_forward_handler();
Handler hopper_backward_handler();
Handler portable_tangent_handler();
Handler hopper_tangent_handler();
Handler portable_serving_handler();
Handler hopper_serving_handler();

// Only programs that were exported with the first release call these.
Handler decode_handler();
Handler portable_attention_handler();
Handler portable_attention_backward_handler();
Handler attention_handler();
Handler attention_backward_handler();

}  // namespace jax_fused
