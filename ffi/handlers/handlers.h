// Every XLA FFI handler. Exported programs hold their names and signatures.
#pragma once

#include "xla/ffi/api/c_api.h"

namespace jax_fused {

XLA_FFI_Handler* softmax_handler();
XLA_FFI_Handler* softmax_backward_handler();
XLA_FFI_Handler* reduce_split_k_handler();
XLA_FFI_Handler* reduce_dkv_chunks_handler();
XLA_FFI_Handler* resize_rows_handler();
XLA_FFI_Handler* tile_map_handler();
XLA_FFI_Handler* merge_attention_handler();
XLA_FFI_Handler* decode_handler();
XLA_FFI_Handler* portable_attention_handler();
XLA_FFI_Handler* portable_attention_backward_handler();
XLA_FFI_Handler* attention_handler();
XLA_FFI_Handler* attention_backward_handler();

}  // namespace jax_fused
