#include "handlers/attention.h"

namespace jax_fused {
namespace {

// It takes the queries and the keys only for their lengths.
ffi::Error run_map(AttentionCall& call, Launcher<RuleMapParams> launcher, cudaStream_t stream) {
  const int64_t queries = call.trailing(call[Operand::query], 3)[0];
  const int64_t keys = call.trailing(call[Operand::key], 3)[0];
  const Buffer offset = call[Operand::offset];
  const Buffer classes = call[Output::mask_classes], bits = call[Output::mask_bits];
  const size_t tiles = ceil_div(queries, kMapTile) * ceil_div(keys, kMapTile);
  call.Call::dtype(offset, {DType::kS32});
  call.require(greater(queries, keys) <= AttentionShape::kMaxLength && offset.element_count() == 1,
               "bad sizes");
  call.require(
      tiles > 0 && classes.size_bytes() == tiles && bits.size_bytes() == tiles * sizeof(TileBits),
      "a result has the wrong size");
  RuleMapParams params = {};
  params.inputs.shape = {1, static_cast<int>(queries), static_cast<int>(keys), 1, 1, 0, 0};
  params.inputs.window = {Window::kOpen, Window::kOpen};
  params.inputs.offset.data = offset.untyped_data();
  params.classes = static_cast<MapClass*>(classes.untyped_data());
  params.bits = static_cast<TileBits*>(bits.untyped_data());
  return finish(call, launcher, params, stream);
}

}  // namespace

JF_DEFINE_ATTENTION(rule_map, run_map, launch_rule_map, Module::kTileMap)

}  // namespace jax_fused
