#include "handlers/attention.h"

namespace jax_fused {
namespace {

ffi::Error run_pass(AttentionCall& call, Launcher<serving::Params> launcher, cudaStream_t stream) {
  call.read_shape(Output::output);
  if (call.has_fault()) return call.fault();
  serving::Params params = {forward_params(call, true), {}, call.attributes().shares_prefixes != 0};
  params.scales = read_step(call, params.inputs);
  call.require(!params.output_remainder && params.splits == 1,
               "a step takes no remainder or splits");
  return finish(call, launcher, params, stream);
}

ffi::Error run_pass(AttentionCall& call, Launcher<AttentionTangentParams> launcher,
                    cudaStream_t stream) {
  call.read_shape(Output::output);
  call.require(!call.has(Operand::block_tables), "pages have no tangents");
  if (call.has_fault()) return call.fault();
  AttentionTangentParams params = {forward_params(call), {}};
  const auto [batch, queries, keys, heads, key_heads, head_size, value_size] = params.inputs.shape;
  call.require(greater(head_size, value_size) <= Tangents::kMaxHeadSize, "bad head size");
  call.require(params.splits == 1, "a tangent pass doesn't split its keys");
  params.tangents = {call.tangent(Role::kQuery, {queries, heads, head_size}),
                     call.tangent(Role::kKey, {keys, key_heads, head_size}),
                     call.tangent(Role::kValue, {keys, key_heads, value_size}),
                     call.result(Output::tangent_output, call.each_row(value_size), call.dtype()),
                     call.result_if_given<float>(Output::tangent_lse, call.each_row())};
  return finish(call, launcher, params, stream);
}

}  // namespace

AttentionParams forward_params(AttentionCall& call, bool is_step) {
  AttentionParams params = {};
  params.inputs = call.inputs(is_step);
  const AttentionShape& shape = params.inputs.shape;
  params.output = call.result(Output::output, call.each_row(shape.value_size), call.dtype());
  if (call.dtype() != DType::kF32 && call.has(Output::output_remainder)) {
    params.output_remainder =
        call.result(Output::output_remainder, call.each_row(shape.value_size), call.dtype());
  }
  params.lse = call.result_if_given<float>(Output::lse, call.each_row());
  params.split_lse = call.result_if_given<SplitLse>(Output::split_lse, call.each_row(2));
  const int64_t splits = call.attributes().splits;
  call.require(splits > 0 && splits <= kMaxSplits, "bad splits");
  call.require(splits == 1 || params.inputs.sequences == 0 || call.has(Operand::key_indices),
               "packed sequences take no splits");
  call.require(!params.inputs.options.bias_in_fragments, "a forward pass takes its bias in rows");
  params.splits = splits;
  params.workspace = call[Output::workspace].untyped_data();
  params.workspace_bytes = call[Output::workspace].size_bytes();
  return params;
}

serving::Scales read_step(AttentionCall& call, const AttentionInputs& in) {
  call.require(in.pages.tables.data && in.keys.lengths.data, "a step needs tables and lengths");
  call.require(call.has_default_layout(), "a step takes its queries in the default layout");
  call.require(!in.has_map() && !in.bias.rows.data && !in.has_dropout(),
               "a step takes no mask, segments, bias or dropout");
  return {call.per_head(call[Operand::key_scales], DType::kF32),
          call.per_head(call[Operand::value_scales], DType::kF32)};
}

AttentionBackwardParams backward_params(AttentionCall& call, bool has_delta) {
  call.require(!call.has(Operand::block_tables), "pages have no gradients");
  AttentionBackwardParams params = {};
  params.inputs = call.inputs();
  const int value_size = params.inputs.shape.value_size;
  params.output =
      call.input_if(!has_delta, Operand::output, call.each_row(value_size), call.dtype());
  params.output_remainder =
      call.optional(Operand::output_remainder, call.each_row(value_size), call.dtype());
  params.lse = call.input(Operand::lse, call.each_row(), DType::kF32);
  params.split_lse = call.optional(Operand::split_lse, call.each_row(2), DType::kF32);
  params.d_output = {call.input(Operand::d_output, call.each_row(value_size), call.dtype()),
                     params.inputs.results};
  params.d_lse = call.optional(Operand::d_lse, call.each_row(), DType::kF32);
  params.unscaled_d_query = call.attributes().unscaled_d_query != 0;
  params.d_bias = call.bias_table(call[Output::d_bias], {DType::kF32});
  params.d_slopes = call.slopes_gradient();
  call.require(!params.wants_bias_gradients() || params.inputs.has_biases(),
               "a gradient has no operand");
  params.delta = call.result_if_given<float>(Output::delta, call.each_row());
  params.workspace = call[Output::workspace].untyped_data();
  params.workspace_bytes = call[Output::workspace].size_bytes();
  return params;
}

ffi::Error run_pass(AttentionCall& call, Launcher<AttentionParams> launcher, cudaStream_t stream) {
  call.read_shape(Output::output);
  if (call.has_fault()) return call.fault();
  AttentionParams params = forward_params(call);
  params.is_clustered = call.attributes().clustered_splits != 0;
  params.is_light = call.attributes().light_decode != 0;
  call.require(
      !params.is_clustered || (launcher == launch_decode && params.splits <= kMostClusteredSplits),
      "bad cluster");
  return finish(call, launcher, params, stream);
}

ffi::Error run_pass(AttentionCall& call, Launcher<AttentionBackwardParams> launcher,
                    cudaStream_t stream) {
  call.read_shape(call.has(Output::d_qkv) ? Output::d_qkv : Output::d_query);
  const int64_t head_chunks = call.attributes().head_chunks,
                query_chunks = call.attributes().query_chunks;
  if (call.has_fault()) return call.fault();
  // A pass that stands in for float32 leaves dK and dV in their chunks, and gets all of delta as
  // -dLSE.
  const bool stands_in =
      call.has(Output::chunks) && !call.has(Output::d_key) && !call.has(Output::d_qkv);
  AttentionBackwardParams params = backward_params(call, stands_in);
  const auto [batch, queries, keys, heads, key_heads, head_size, value_size] = params.inputs.shape;
  call.require(head_chunks > 0 && heads / key_heads % head_chunks == 0 && query_chunks > 0 &&
                   query_chunks <= queries,
               "bad chunks");
  params.reproducible = call.attributes().reproducible != 0;
  params.head_chunks = head_chunks;
  params.query_chunks = query_chunks;

  const int64_t parts = head_chunks * query_chunks, larger = greater(head_size, value_size);
  params.d_query =
      call.gradient(Role::kQuery, {queries, heads, head_size},
                    params.unscaled_d_query ? DType::kF32 : call.dtype(), params.of_d_query);
  if (!stands_in) {
    params.d_key = call.gradient(Role::kKey, {keys, key_heads, parts > 1 ? larger : head_size},
                                 call.dtype(), params.of_d_key);
    params.d_value = call.gradient(Role::kValue, {keys, key_heads, parts > 1 ? larger : value_size},
                                   call.dtype(), params.of_d_key);
  }
  if (parts > 1 || stands_in)
    params.chunks =
        call.result<float>(Output::chunks, {keys, parts, 2, key_heads, larger}, DType::kF32);
  return finish(call, launcher, params, stream);
}

// A name that ends in a version replaces one in migrations/, whose calls today's can't take.
JF_DEFINE_ATTENTION(decode_forward_v3, run_pass, launch_decode, Module::kDecode, Module::kMerge)
JF_DEFINE_ATTENTION(portable_forward_v3, run_pass, launch_portable_forward,
                    Module::kPortableForward, Module::kMerge)
JF_DEFINE_ATTENTION(portable_backward, run_pass, launch_portable_backward,
                    Module::kPortableBackward, Module::kDkvChunks)
JF_DEFINE_ATTENTION(portable_tangent, run_pass, launch_portable_tangent, Module::kPortableTangent)
JF_DEFINE_ATTENTION(portable_serving, run_pass, launch_portable_serving, Module::kPortableServing,
                    Module::kServingPlan)
JF_DEFINE_ATTENTION(short_forward, run_pass, launch_short_forward, Module::kShortForward)
JF_DEFINE_ATTENTION(short_backward, run_pass, launch_short_backward, Module::kShortBackward)

#ifdef JAX_FUSED_HOPPER
JF_DEFINE_ATTENTION(light_forward, run_pass, launch_light_forward, Module::kLightForward)
JF_DEFINE_ATTENTION(hopper_forward_v3, run_pass, launch_hopper_forward, Module::kHopperForward,
                    Module::kMerge)
JF_DEFINE_ATTENTION(hopper_backward, run_pass, launch_hopper_backward, Module::kHopperBackward,
                    Module::kDkvChunks)
JF_DEFINE_ATTENTION(hopper_tangent, run_pass, launch_hopper_tangent, Module::kHopperTangent)
JF_DEFINE_ATTENTION(hopper_serving, run_pass, launch_hopper_serving, Module::kHopperServing,
                    Module::kServingPlan)
#endif

}  // namespace jax_fused
