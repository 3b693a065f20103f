#include "handlers/attention_call.h"

namespace jax_fused {
namespace {

constexpr int kMaxSplits = 1 << 16;

template <auto kLaunch>
ffi::Error forward(cudaStream_t stream, ffi::RemainingArgs operands, Result output, Result lse,
                   Result split_lse, Result workspace, int64_t window_left, int64_t window_right,
                   float soft_cap, int64_t dropout_threshold, int64_t page_size, int64_t splits) {
  AttentionCall call("attention", *output, operands, kForwardInputs, page_size);
  if (call.has_fault()) return call.fault();
  AttentionParams params = {};
  params.inputs = call.inputs({window_left, window_right}, soft_cap, dropout_threshold);
  const AttentionShape& shape = params.inputs.shape;
  params.output =
      call.result(*output, {shape.queries, shape.heads, shape.value_size}, call.dtype());
  params.lse = call.result_if_given<float>(*lse, {shape.queries, shape.heads});
  params.split_lse = call.result_if_given<SplitLse>(*split_lse, {shape.queries, shape.heads, 2});
  call.require(splits > 0 && splits <= kMaxSplits, "bad splits");
  params.splits = splits;
  params.workspace = workspace->untyped_data();
  params.workspace_bytes = workspace->size_bytes();
  return call.launch(kLaunch, params, stream);
}

template <auto kLaunch>
ffi::Error backward(cudaStream_t stream, ffi::RemainingArgs operands, Result d_query, Result d_key,
                    Result d_value, Result d_bias, Result d_slopes, Result delta, Result chunks,
                    Result workspace, int64_t window_left, int64_t window_right, float soft_cap,
                    int64_t dropout_threshold, int64_t reproducible, int64_t unscaled_d_query,
                    int64_t head_chunks, int64_t query_chunks) {
  AttentionCall call("attention_backward", *d_query, operands, kBackwardInputs);
  if (call.has_fault()) return call.fault();
  AttentionBackwardParams params = {};
  params.inputs = call.inputs({window_left, window_right}, soft_cap, dropout_threshold);
  const auto [batch, queries, keys, heads, key_heads, head_size, value_size] = params.inputs.shape;
  call.require(head_chunks > 0 && heads / key_heads % head_chunks == 0 && query_chunks > 0 &&
                   query_chunks <= queries,
               "bad chunks");
  params.output = call.input(kOutput, {queries, heads, value_size}, call.dtype());
  params.lse = call.input(kLse, {queries, heads}, DType::kF32);
  params.split_lse =
      call.input_if(params.inputs.has_terms(), kSplitLse, {queries, heads, 2}, DType::kF32);
  params.d_output = call.input(kDOutput, {queries, heads, value_size}, call.dtype());
  params.d_lse = call.input_if(call.has(kDLse), kDLse, {queries, heads}, DType::kF32);
  params.unscaled_d_query = unscaled_d_query != 0;
  params.reproducible = reproducible != 0;
  params.head_chunks = head_chunks;
  params.query_chunks = query_chunks;

  const int64_t parts = head_chunks * query_chunks, larger = greater(head_size, value_size);
  params.d_query = call.result(*d_query, {queries, heads, head_size},
                               params.unscaled_d_query ? DType::kF32 : call.dtype());
  params.d_key =
      call.result(*d_key, {keys, key_heads, parts > 1 ? larger : head_size}, call.dtype());
  params.d_value =
      call.result(*d_value, {keys, key_heads, parts > 1 ? larger : value_size}, call.dtype());
  params.d_bias = call.bias_table(*d_bias, {DType::kF32});
  params.d_slopes = call.per_head(*d_slopes, DType::kF32);
  call.require(!params.wants_terms() || params.inputs.has_terms(), "a gradient has no operand");
  params.delta = call.result_if_given<float>(*delta, {queries, heads});
  if (parts > 1)
    params.chunks = call.result<float>(*chunks, {keys, parts, 2, key_heads, larger}, DType::kF32);
  params.workspace = workspace->untyped_data();
  params.workspace_bytes = workspace->size_bytes();
  return call.launch(kLaunch, params, stream);
}

template <int kResults>
auto bind_attention() {
  return with_buffers<0, kResults>(
             ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>().RemainingArgs())
      .template Attr<int64_t>("window_left")
      .template Attr<int64_t>("window_right")
      .template Attr<float>("soft_cap")
      .template Attr<int64_t>("dropout_threshold");
}

auto bind_forward() {
  return bind_attention<4>().Attr<int64_t>("page_size").Attr<int64_t>("splits");
}

auto bind_backward() {
  return bind_attention<8>()
      .Attr<int64_t>("reproducible")
      .Attr<int64_t>("unscaled_d_query")
      .Attr<int64_t>("head_chunks")
      .Attr<int64_t>("query_chunks");
}

constexpr auto portable_attention = forward<launch_portable_attention>;
constexpr auto portable_attention_backward = backward<launch_portable_attention_backward>;
constexpr auto decode = forward<launch_decode>;
#ifdef JAX_FUSED_HOPPER
constexpr auto attention = forward<launch_hopper_attention>;
constexpr auto attention_backward = backward<launch_hopper_attention_backward>;
#endif

}  // namespace

JF_DEFINE_HANDLER(portable_attention, module_loader<Module::kPortableForward>(), bind_forward())
JF_DEFINE_HANDLER(portable_attention_backward,
                  (module_loader<Module::kPortableBackward, Module::kDkvChunks>()), bind_backward())
JF_DEFINE_HANDLER(decode, (module_loader<Module::kDecode, Module::kMerge>()), bind_forward())
#ifdef JAX_FUSED_HOPPER
JF_DEFINE_HANDLER(attention, module_loader<Module::kHopperForward>(), bind_forward())
JF_DEFINE_HANDLER(attention_backward,
                  (module_loader<Module::kHopperBackward, Module::kDkvChunks>()), bind_backward())
#endif

}  // namespace jax_fused
