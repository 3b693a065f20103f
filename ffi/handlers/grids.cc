// The handler of a forward pass that reads the boxes of a grid in place.
#include "handlers/attention.h"

#ifdef JAX_FUSED_HOPPER
namespace jax_fused {
namespace {

// The queries' boxes are never shifted. Returns the number of slots, or 0 for a bad grid.
int64_t read_boxes(const Attributes& given, bool is_shifted, Boxes& boxes) {
  const int64_t axes[Boxes::kAxes][3] = {
      {given.grid_frames, given.box_frames, given.shift_frames},
      {given.grid_rows, given.box_rows, given.shift_rows},
      {given.grid_columns, given.box_columns, given.shift_columns}};
  int64_t slots = 1, tile = 1;
  for (int axis = 0; axis < Boxes::kAxes; ++axis) {
    const auto [length, box, own_shift] = axes[axis];
    if (length < 1 || length > AttentionShape::kMaxLength || box < 1 || box > kMapTile ||
        own_shift < 0 || own_shift >= box)
      return 0;
    const int shift = is_shifted * own_shift;
    boxes.axes[axis] = {static_cast<int>(length), static_cast<int>(box), shift,
                        Divisor(ceil_div(shift + length, box))};
    tile *= box;
    if ((slots *= round_up(shift + length, box)) > AttentionShape::kMaxLength) return 0;
  }
  return tile == kMapTile ? slots : 0;
}

ffi::Error run_on_grid(AttentionCall& call, Launcher<GridParams> launcher, cudaStream_t stream) {
  GridParams params = {};
  const int64_t queries = read_boxes(call.attributes(), false, params.of_queries);
  const int64_t keys = read_boxes(call.attributes(), true, params.of_keys);
  call.read_shape(Output::output);
  if (call.require(queries > 0 && keys > 0, "bad boxes"))
    call.count_in_slots(params.of_keys.tokens(), queries, keys);
  if (call.has_fault()) return call.fault();
  static_cast<AttentionParams&>(params) = forward_params(call);
  call.require(!params.inputs.has_lengths() && params.inputs.sequences == 0,
               "boxes take neither lengths nor packed sequences");
  return finish(call, launcher, params, stream);
}

}  // namespace

JF_DEFINE_ATTENTION(hopper_grid_forward, run_on_grid, launch_hopper_grid_forward, Module::kMerge)

}  // namespace jax_fused
#endif
