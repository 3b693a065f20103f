// Tells Python what it needs to know of the attention kernels, so that it keeps no copy.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/string_view.h>

#include "bindings.h"
#include "handlers/attention_names.h"
#include "kernels/append/append.h"
#include "kernels/attention/backward/layout.h"
#include "kernels/attention/backward/list_traits.h"
#include "kernels/attention/core/list_params.h"
#include "kernels/attention/core/split_keys.h"
#include "kernels/attention/hopper/traits.h"
#include "kernels/attention/portable/traits.h"
#include "kernels/attention/short/plan.h"
#include "kernels/attention/work/step.h"
#include "kernels/norm_rope/norm_rope.h"
#include "kernels/top_keys/top_keys.h"

namespace nb = nanobind;

namespace jax_fused {
namespace {

// A step's queries and keys, and the sizes that the kernel pads the heads to.
using Tile = std::array<int, 4>;

template <typename Traits>
Tile tile_of() {
  return {Traits::kQueries, Traits::kKeys, Traits::kHeadSize, Traits::kValueSize};
}

template <typename Sizes, int kEntryBytes>
Tile tile_of(std::string_view kernel) {
#define JF_KERNEL(name, ...) \
  if (kernel == #name) return tile_of<__VA_ARGS__>();
  JF_KERNEL(light_forward, hopper::LightTraits<Sizes>)
  JF_KERNEL(hopper_forward, hopper::ForwardTraits<Sizes>)
  JF_KERNEL(hopper_quantized, hopper::QuantizedTraits<Sizes>)
  JF_KERNEL(hopper_backward, hopper::BackwardTraits<Sizes>)
  JF_KERNEL(hopper_tangent, hopper::TangentTraits<Sizes>)
  JF_KERNEL(hopper_serving, hopper::ServingTraits<Sizes>)
  JF_KERNEL(decode_forward, portable::DecodeTraits<Sizes, kEntryBytes>)
  JF_KERNEL(portable_forward, portable::ForwardTraits<Sizes, kEntryBytes>)
  JF_KERNEL(portable_backward, portable::BackwardTraits<Sizes, kEntryBytes>)
  JF_KERNEL(portable_tangent, portable::TangentTraits<Sizes, kEntryBytes>)
  JF_KERNEL(portable_serving, portable::ServingTraits<Sizes, kEntryBytes>)
  JF_KERNEL(hopper_lists, hopper::ServingTraits<Sizes>)
  JF_KERNEL(decode_lists, portable::ListDecodeTraits<Sizes, kEntryBytes>)
  JF_KERNEL(portable_lists, portable::ServingTraits<Sizes, kEntryBytes>)
  JF_KERNEL(hopper_lists_backward, ListBackwardTraits<Sizes, kEntryBytes, true, false>)
  JF_KERNEL(portable_lists_backward, ListBackwardTraits<Sizes, kEntryBytes, false, false>)
#undef JF_KERNEL
  throw nb::value_error("there is no such kernel");
}

template <typename Visit>
auto with_sizes_of(std::string_view kernel, int head_size, int value_size, Visit visit) {
  return kernel == "hopper_forward" || kernel == "hopper_backward"
             ? with_sizes<MoreSizes::kLatent>(head_size, value_size, visit)
             : with_sizes<MoreSizes::kWide>(head_size, value_size, visit);
}

Tile tile(std::string_view kernel, int entry_bytes, int head_size, int value_size) {
  return with_sizes_of(kernel, head_size, value_size, [&](auto sizes) {
    using Sizes = decltype(sizes);
    return entry_bytes == 2 ? tile_of<Sizes, 2>(kernel) : tile_of<Sizes, 4>(kernel);
  });
}

// `sizes` are the fields of the Python class Sizes.
int64_t workspace_bytes(std::string_view kernel, const std::array<int, 9>& sizes, int splits,
                        bool reproducible, bool shares_prefixes) {
  const AttentionShape shape = {sizes[0], sizes[1], sizes[2], sizes[3],
                                sizes[4], sizes[5], sizes[6]};
  const int sequences = sizes[7], entry_bytes = sizes[8];
  if (kernel == "hopper_serving" || kernel == "portable_serving")
    return serving::Workspace(shape, shape.batch * greater(sequences, 1), reproducible,
                              shares_prefixes)
        .end;
  if (kernel == "hopper_lists_backward" || kernel == "portable_lists_backward")
    return int64_t{shape.batch} * shape.queries * shape.heads * ListBackwardParams::kStatsBytes;
  if (splits > 1) return partial_rows(shape, splits).end();
  if (kernel == "hopper_forward" || kernel == "hopper_quantized" || kernel == "hopper_tangent")
    return sizeof(int);  // a counter
  const auto visit = [&](auto own) {
    using Sizes = decltype(own);
    const auto lay_out =
        kernel == "hopper_backward" ? BackwardLayout::of<hopper::BackwardTraits<Sizes>>
        : entry_bytes == 2          ? BackwardLayout::of<portable::BackwardTraits<Sizes, 2>>
                                    : BackwardLayout::of<portable::BackwardTraits<Sizes, 4>>;
    return lay_out(shape, sequences).bytes();
  };
  if (kernel != "hopper_backward" && kernel != "portable_backward") return 0;
  return with_sizes_of(kernel, shape.head_size, shape.value_size, visit);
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
  JF_HANDLER_OPTIONS(JF_OPTION)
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
  module.attr("max_short_length") = short_sequences::kMaxLength;
  module.attr("max_clustered_splits") = kMostClusteredSplits;
  module.attr("light_decode_limits") = nb::make_tuple(kLightDecodeRows, kLightDecodeSize);
  module.attr("prefix_granule") = serving::kPrefixGranule;
  module.attr("max_appended_pools") = append::kMaxPools;
  module.attr("max_listed_keys") = KeyLists::kMaxListed;
  module.attr("max_indexer_row_bytes") = top_keys::Params::kMaxRowBytes;
  module.attr("max_norm_rope_heads") = norm_rope::kMaxHeads;
  module.def("norm_rope_lanes", norm_rope::count_lanes);
  module.def("rank_width", top_keys::row_width);
  module.def("short_columns", short_columns);
  module.def("kept_logits_bytes", kept_logits_bytes);
  module.def("tile", tile);
  module.def("workspace_bytes", workspace_bytes);
}

}  // namespace jax_fused
