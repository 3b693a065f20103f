// The handler of a forward pass whose products are in 8 bits.
#include "handlers/attention.h"

#ifdef JAX_FUSED_HOPPER
namespace jax_fused {
namespace {

ffi::Error run_quantized(AttentionCall& call, Launcher<QuantizedParams> launcher,
                         cudaStream_t stream) {
  call.read_shape(Output::output);
  call.require(!call.has(Operand::block_tables) && !call.shape().is_wide(),
               "codes take neither pages nor wide heads");
  if (call.has_fault()) return call.fault();
  QuantizedParams params = {};
  static_cast<AttentionParams&>(params) = forward_params(call);
  call.require(params.splits == 1 && !params.output_remainder, "codes take no remainder or splits");
  const AttentionShape& shape = params.inputs.shape;
  params.code_size = round_up(shape.head_size, 16);
  params.slots = count_slots(shape.keys, params.inputs.sequences, kCodeTile);
  const auto statistics = [&](Operand name, int size) {
    const Shape own = {greater(params.inputs.sequences, 1), shape.key_heads, size};
    const BatchOperand each = call.input(name, own, DType::kF32);
    call.require(each.batch.run.value() == shape.batch, "the statistics are broadcast");
    return static_cast<const float*>(each.data);
  };
  params.key_means = statistics(Operand::key_means, shape.head_size);
  params.balances = statistics(Operand::balances, shape.head_size);
  params.value_means = statistics(Operand::value_means, shape.value_size);
  params.value_units = statistics(Operand::value_units, shape.value_size);
  params.query_codes = call.result<int8_t>(
      Output::query_codes, {shape.heads, shape.queries, params.code_size}, DType::kS8);
  params.query_factors = call.result<float>(
      Output::query_factors, {shape.heads, params.kQueryPlanes, shape.queries}, DType::kF32);
  params.tiles = call.result<CodeTile>(
      Output::code_tiles, {shape.key_heads, params.slots, int{sizeof(CodeTile)}}, DType::kS8);
  return finish(call, launcher, params, stream);
}

}  // namespace

JF_DEFINE_ATTENTION(hopper_quantized, run_quantized, launch_hopper_quantized, Module::kEncoding)

}  // namespace jax_fused
#endif
