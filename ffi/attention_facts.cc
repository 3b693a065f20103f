#include "attention_facts.h"

#include <nanobind/stl/string_view.h>

#include "handlers/attention_names.h"
#include "kernels/attention/backward/layout.h"
#include "kernels/attention/decode/traits.h"
#include "kernels/attention/hopper/tangent_traits.h"
#include "kernels/attention/hopper/traits.h"
#include "kernels/attention/portable/tangent_traits.h"
#include "kernels/attention/portable/traits.h"
#include "kernels/attention/serving/traits.h"
#include "kernels/attention/short/plan.h"
#include "kernels/attention/core/split_keys.h"
#include "kernels/attention/tangent/params.h"

namespace nb = nanobind;

namespace jax_fused {
namespace {

template <typename Traits>
nb::dict tile_of() {
  nb::dict tile;
  tile["queries"] = Traits::kQueries;
  tile["keys"] = Traits::kKeys;
  tile["head_size"] = Traits::kHeadSize;
  tile["value_size"] = Traits::kValueSize;
  return tile;
}

template <typename Sizes, int kEntryBytes>
nb::dict tile_of(std::string_view handler) {
  if (handler == "hopper_forward") return tile_of<hopper::ForwardTraits<Sizes>>();
  if (handler == "hopper_backward") return tile_of<hopper::BackwardTraits<Sizes>>();
  if (handler == "portable_forward") return tile_of<portable::ForwardTraits<Sizes, kEntryBytes>>();
  if (handler == "portable_backward")
    return tile_of<portable::BackwardTraits<Sizes, kEntryBytes>>();
  if (handler == "hopper_tangent") return tile_of<hopper::TangentTraits<Sizes>>();
  if (handler == "portable_tangent") return tile_of<portable::TangentTraits<Sizes, kEntryBytes>>();
  if (handler == "decode_forward") return tile_of<decoding::Traits<Sizes, kEntryBytes>>();
  throw nb::value_error("there is no such handler");
}

// Returns visit(sizes), for the HeadSizes that a handler pads a problem's heads to.
template <typename Visit>
auto with_sizes_of(std::string_view handler, int head_size, int value_size, Visit visit) {
  return handler == "hopper_forward" || handler == "hopper_backward"
             ? hopper::with_sizes(head_size, value_size, visit)
             : with_wide_sizes(head_size, value_size, visit);
}

nb::dict tile(std::string_view handler, int entry_bytes, int head_size, int value_size) {
  return with_sizes_of(handler, head_size, value_size, [&](auto sizes) {
    using Sizes = decltype(sizes);
    return entry_bytes == 2 ? tile_of<Sizes, 2>(handler) : tile_of<Sizes, 4>(handler);
  });
}

int64_t workspace_bytes(std::string_view handler, int entry_bytes, int batch, int queries,
                        int heads, int head_size, int value_size, int sequences, int splits) {
  const AttentionShape shape = {batch, queries, 0, heads, 0, head_size, value_size};
  if (handler == "decode_forward") return decoding::workspace_bytes(shape, splits);
  if (splits > 1) return SplitLayout(shape, splits).bytes;
  if (handler == "hopper_forward") return sizeof(int);  // the tile scheduler's counter
  if (handler == "hopper_tangent") return sizeof(int);
  if (handler == "portable_forward" || handler == "portable_tangent") return 0;
  if (handler == "short_forward" || handler == "short_backward") return 0;
  return with_sizes_of(handler, head_size, value_size, [&](auto sizes) {
    using Sizes = decltype(sizes);
    const auto lay_out =
        handler == "hopper_backward" ? BackwardLayout::of<hopper::BackwardTraits<Sizes>>
        : entry_bytes == 2           ? BackwardLayout::of<portable::BackwardTraits<Sizes, 2>>
                                     : BackwardLayout::of<portable::BackwardTraits<Sizes, 4>>;
    return lay_out(shape, sequences).bytes();
  });
}

// The sizes that the serving kernels pad a problem's heads to.
nb::tuple serving_sizes(int head_size, int value_size) {
  return with_wide_sizes(head_size, value_size, [](auto sizes) {
    return nb::make_tuple(sizes.kHeadSize, sizes.kValueSize);
  });
}

int64_t serving_workspace_bytes(int batch, int queries, int keys, int heads, int value_size,
                                int sequences, bool reproducible) {
  const AttentionShape shape = {batch, queries, keys, heads, 0, 0, value_size};
  return serving::WorkspaceLayout(shape, batch * greater(sequences, 1), reproducible).bytes;
}

// The width of the scores that a kernel for short sequences is compiled for, or 0 if none fits.
int short_columns(bool is_backward, int entry_bytes, int queries, int keys, int heads,
                  int key_heads, int head_size, int value_size) {
  const AttentionShape shape = {1, queries, keys, heads, key_heads, head_size, value_size};
  using short_sequences::Direction;
  const Direction direction = !is_backward       ? Direction::kForward
                              : entry_bytes == 2 ? Direction::kBackwardWithRemainder
                                                 : Direction::kBackward;
  if (!short_sequences::takes(shape, entry_bytes, direction)) return 0;
  return short_sequences::columns_for(is_backward ? queries : keys);
}

}  // namespace

void bind_attention_facts(nb::module_& module) {
  nb::list operands, results, attributes;
#define JF_OPERAND(name) operands.append(#name);
#define JF_RESULT(name) results.append(#name);
#define JF_TEXT(name) attributes.append(#name);
#define JF_OPTION(name, type, otherwise) JF_TEXT(name)
  JF_ATTENTION_OPERANDS(JF_OPERAND)
  JF_ATTENTION_RESULTS(JF_RESULT)
  JF_ATTENTION_OPTIONS(JF_OPTION)
  JF_ATTENTION_TEXTS(JF_TEXT)
  module.attr("attention_operands") = operands;
  module.attr("attention_results") = results;
  module.attr("attention_attributes") = attributes;

  module.attr("map_tile") = kMapTile;
  module.attr("bias_group") = BiasTable::kGroup;
  module.attr("max_small_cap") = kMaxSmallCap;
  module.attr("max_head_size") = AttentionShape::kMaxHeadSize;
  module.attr("max_tangent_head_size") = Tangents::kMaxHeadSize;
  module.attr("max_length") = AttentionShape::kMaxLength;
  module.attr("max_rows") = AttentionShape::kMaxRows;
  module.attr("max_wide_sizes") = nb::make_tuple(WideSizes::kHeadSize, WideSizes::kValueSize);
  module.attr("max_serving_heads") = serving::kMaxHeads;
  module.def("serving_sizes", serving_sizes);
  module.def("serving_workspace_bytes", serving_workspace_bytes);
  module.attr("max_short_length") = short_sequences::kMaxLength;
  module.def("short_columns", short_columns);
  module.def("tile", tile);
  module.def("workspace_bytes", workspace_bytes);
}

}  // namespace jax_fused
