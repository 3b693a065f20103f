// Checks the buffers that all attention handlers take, and turns them into the kernels' inputs.
#pragma once

#include "handlers/named_call.h"
#include "handlers/stored_heads.h"

namespace jax_fused {

inline constexpr int64_t kMaxSplits = 1 << 16;

// The axes of a buffer that follow its batch axes.
using Shape = std::vector<int64_t>;

class AttentionCall : public NamedCall {
 public:
  using NamedCall::NamedCall;

  // Call this first. The call's batch is that of `like_query`, a result [*B, T, N, any size] or
  // `d_qkv`. A call with no values has a latent cache, and that result gives the values' size,
  // unless the call has `like_output`.
  void read_shape(Output like_query, Operand like_output = Operand::value) {
    const Buffer result = (*this)[like_query];
    const StoredHeads q = stored(Role::kQuery), k = stored(Role::kKey);
    batch_ = leading(result, like_query == Output::d_qkv ? 4 : 3);
    dtype_ = Call::dtype(q.buffer, {DType::kF16, DType::kBF16, DType::kF32});
    key_dtype_ = dtype_ == DType::kF32 ? dtype_ : Call::dtype(k.buffer, {dtype_, DType::kF8E4M3});
    const int64_t batch = product(batch_), page_size = attributes().page_size;
    const int64_t value_size =
        has_values() ? stored(Role::kValue).size
                     : trailing(has(like_output) ? (*this)[like_output] : result, 1)[0];
    require(has(like_query), "a buffer is empty");
    require(has(Operand::block_tables) == (page_size > 0), "tables and pages go together");
    require(page_size == 0 || !has(Operand::qkv), "a projection has no pages");
    if (has_fault()) return;
    int64_t keys = k.tokens, key_rows = batch * k.tokens * k.heads;
    if (page_size > 0) {
      require(keys % page_size == 0, "the keys are not whole pages");
      keys = trailing((*this)[Operand::block_tables], 1)[0] * lesser(page_size, keys);
      key_rows = 0;  // The batch shares its pools.
    }
    const int unit = key_dtype_ == dtype_ ? 8 : 16;
    require(q.heads % k.heads == 0, "key heads don't divide the query heads");
    require(q.size % unit == 0 && q.size <= AttentionShape::kMaxWideHeadSize &&
                value_size % unit == 0 && value_size <= AttentionShape::kMaxWideValueSize &&
                (has_values() || value_size <= q.size),
            "bad head size");
    require(greater(q.tokens, keys) <= AttentionShape::kMaxLength &&
                greater(batch * q.tokens * q.heads, key_rows) <= AttentionShape::kMaxRows,
            "the problem is too large");
    const auto narrow = [](int64_t size) { return static_cast<int>(size); };
    shape_ = {narrow(batch),   narrow(q.tokens), narrow(keys),      narrow(q.heads),
              narrow(k.heads), narrow(q.size),   narrow(value_size)};
  }

  // After `read_shape`, for a grid: all but the queries, keys and values has so many rows.
  void count_in_slots(int tokens, int64_t queries, int64_t keys) {
    require(shape_.queries == tokens && shape_.keys == tokens && !has(Operand::block_tables),
            "the arrays don't match their grid");
    require(has_default_layout() && !attributes().keys_heads_first && !has(Operand::qkv),
            "boxes take only the default layout");
    require(greater(queries, keys) * shape_.batch * shape_.heads <= AttentionShape::kMaxRows,
            "the problem is too large");
    shape_.queries = queries, shape_.keys = keys;
  }

  // Whether the queries and the results have the tokens' axis before that of the heads.
  bool has_default_layout() { return attributes().queries_heads_first == 0; }

  DType dtype() const { return dtype_; }
  const AttentionShape& shape() const { return shape_; }

  // Only a step over pages may have float8 or ragged queries, and only it or lists a latent cache.
  AttentionInputs inputs(bool is_step = false) {
    const int64_t dropout_threshold = attributes().dropout_threshold;
    const auto [batch, queries, keys, heads, key_heads, head_size, value_size] = shape_;
    AttentionInputs in = {};
    in.shape = shape_;
    in.window = {attributes().window_left, attributes().window_right};
    in.options = attributes();
    require(in.window.is_valid() && in.options.soft_cap >= 0, "bad window or cap");
    const int64_t rows = stored(Role::kQuery).tokens, held = stored(Role::kKey).tokens;
    in.query = heads_operand(stored(Role::kQuery), {rows, heads, head_size}, dtype_);
    const DType of_keys = is_step ? key_dtype_ : dtype_;
    const bool is_latent = (is_step || has(Operand::key_indices)) && !has_values();
    in.key = heads_operand(stored(Role::kKey), {held, key_heads, head_size}, of_keys);
    in.value = is_latent
                   ? in.key
                   : heads_operand(stored(Role::kValue), {held, key_heads, value_size}, of_keys);
    in.results = has_default_layout() ? RowLayout::tokens_first(queries, heads)
                                      : RowLayout::heads_first(queries, heads);
    in.value_stride = is_latent ? head_size : value_size;
    in.scale = input(Operand::scale, {}, DType::kF32);
    in.sequences =
        has(Operand::query_starts) ? trailing((*this)[Operand::query_starts], 1)[0] - 1 : 0;
    if (has(Operand::block_tables)) read_pages(in, held);
    if (is_step && in.sequences > 0) {
      require(in.sequences > 1 && int64_t{batch} * in.sequences <= AttentionShape::kMaxLength,
              "bad number of sequences");
      in.queries.starts = input(Operand::query_starts, {in.sequences + 1}, DType::kS32);
      in.offset = input(Operand::offset, {in.sequences}, DType::kS32);
      in.keys.lengths = input(Operand::key_lengths, {in.sequences}, DType::kS32);
    } else {
      require(int64_t{batch} * heads * in.sequences <= AttentionShape::kMaxRows / kMapTile,
              "too many sequences");
      require(!in.pages.tables.data || has(Operand::key_lengths), "pages need lengths");
      in.offset = in.sequences == 0 ? input_if(has(Operand::offset) || !in.pages.tables.data,
                                               Operand::offset, {}, DType::kS32)
                                    : optional(Operand::offset, {in.sequences}, DType::kS32);
      in.only_long = in.sequences > 1 && batch == 1 && has(Operand::long_queries);
      in.queries = side({Operand::query_lengths, Operand::query_starts, Operand::query_segments,
                         Operand::query_ranges, Operand::long_queries},
                        queries, in);
      in.keys = side({Operand::key_lengths, Operand::key_starts, Operand::key_segments,
                      Operand::key_ranges, Operand::long_keys},
                     keys, in);
    }
    if (has(Operand::mask_classes)) {
      const int planes =
          trailing((*this)[Operand::mask_classes], 3)[0] == heads ? heads : key_heads;
      in.mask_heads = Divisor(heads / planes);
      const RowsShape tiles = {batch, planes, ceil_div(queries, kMapTile),
                               ceil_div(keys, kMapTile)};
      in.mask_classes = table((*this)[Operand::mask_classes], batch_, tiles, {DType::kU8});
      in.mask_bits = static_cast<const TileBits*>((*this)[Operand::mask_bits].untyped_data());
      require((*this)[Operand::mask_bits].size_bytes() ==
                  (*this)[Operand::mask_classes].size_bytes() * sizeof(TileBits),
              "the mask's bits don't match its classes");
    }
    in.bias = bias_table((*this)[Operand::bias], {DType::kF16, DType::kBF16, DType::kF32});
    in.slopes = per_head((*this)[Operand::slopes], DType::kF32);
    in.sinks = per_head((*this)[Operand::sinks], DType::kF32);
    require(
        !in.options.bias_in_fragments ||
            (in.bias.height == round_up(keys, BiasTable::kGroup) &&
             in.bias.width == round_up(queries, BiasTable::kGroup) && shape_.larger_size() <= 128 &&
             in.has_only_a_bias() && is_aligned(in.bias.rows.data, 16)),
        "this call can't take its bias in fragments");
    const int64_t tie_limit = attributes().dropout_tie_limit;
    require(dropout_threshold >= 1 && dropout_threshold <= 256 && tie_limit == uint32_t(tie_limit),
            "bad dropout threshold");
    const double kept_bytes = dropout_threshold - 1 + (tie_limit + 1) * 0x1p-32;
    in.dropout = {optional(Operand::seed, {2}, DType::kU32),
                  input_if(has(Operand::head_ids), Operand::examples, {}, DType::kS32),
                  per_head((*this)[Operand::head_ids], DType::kS32),
                  optional(Operand::first_query, {}, DType::kS32),
                  {},
                  static_cast<uint32_t>(tie_limit),
                  static_cast<float>(256 / kept_bytes)};
    for (int bit = 0; bit < 8; ++bit) {
      in.dropout.limit_planes[bit] = (dropout_threshold - 1) >> bit & 1 ? ~0u : 0;
    }
    return in;
  }

  // It is null if the call has none. A projection's serves all three roles.
  HeadsOperand tangent(Role role, const Shape& own) {
    constexpr Operand kNames[] = {Operand::tangent_query, Operand::tangent_key,
                                  Operand::tangent_value};
    const Operand name =
        has(Operand::tangent_qkv) ? Operand::tangent_qkv : kNames[static_cast<int>(role)];
    return has(name) ? heads_operand(stored(role, name), own, dtype_) : HeadsOperand{};
  }

  // Where a gradient goes: to its own result, or to `d_qkv`.
  void* gradient(Role role, const Shape& own, DType dtype, RowLayout& layout) {
    constexpr Output kNames[] = {Output::d_query, Output::d_key, Output::d_value};
    const StoredHeads heads =
        has(Output::d_qkv) ? StoredHeads::in_projection(*this, (*this)[Output::d_qkv], role,
                                                        attributes().group_key_heads, true)
                           : StoredHeads::alone(*this, (*this)[kNames[static_cast<int>(role)]],
                                                is_heads_first(role));
    require(leading(heads.buffer, heads.axes) == batch_, "results differ in their batch");
    layout = heads_operand(heads, own, dtype).layout;
    return heads.data();
  }

  // The shape of what has a row for each query and head, with `size` entries in each unless 0.
  Shape each_row(int64_t size = 0) {
    Shape own = {shape_.queries, shape_.heads, size};
    if (!has_default_layout()) std::swap(own[0], own[1]);
    if (size == 0) own.pop_back();
    return own;
  }

  BatchOperand input(Operand operand, const Shape& own, DType dtype) {
    return checked((*this)[operand], own, dtype);
  }

  BatchOperand input_if(bool is_there, Operand operand, const Shape& own, DType dtype) {
    return is_there ? input(operand, own, dtype) : BatchOperand{};
  }

  BatchOperand optional(Operand operand, const Shape& own, DType dtype) {
    return input_if(has(operand), operand, own, dtype);
  }

  template <typename Element = void>
  Element* result(Output name, const Shape& own, DType dtype) {
    const Buffer buffer = (*this)[name];
    require(leading(buffer, own.size()) == batch_, "results differ in their batch");
    checked(buffer, own, dtype);
    return static_cast<Element*>(buffer.untyped_data());
  }

  template <typename Element>
  Element* result_if_given(Output name, const Shape& own) {
    return has(name) ? result<Element>(name, own, DType::kF32) : nullptr;
  }

  RowsOperand per_head(const Buffer& buffer, DType dtype) {
    return table(buffer, batch_, {shape_.batch, shape_.heads, 1, 1}, {dtype});
  }

  // It may have a place for each key. Its strides count entries either way.
  RowsOperand slopes_gradient() {
    RowsOperand sums = table((*this)[Output::d_slopes], batch_,
                             {shape_.batch, shape_.heads, 1, shape_.keys}, {DType::kF32});
    const int64_t places = sums.key_stride ? shape_.keys : 1;
    sums.rows *= places;
    sums.batch_stride *= places;
    sums.head_stride *= places;
    require(sums.rows <= INT32_MAX, "the slopes' gradient is too large");
    return sums;
  }

  BiasTable bias_table(const Buffer& buffer, DTypes allowed) {
    if (!is_given(buffer)) return {};
    const int64_t height = trailing(buffer, 2)[0], width = trailing(buffer, 1)[0];
    require(width % BiasTable::kGroup == 0, "a bias isn't in whole groups of keys");
    require(greater(height, width) <= AttentionShape::kMaxLength &&
                int64_t(buffer.element_count()) / width <= INT32_MAX,
            "a bias is too large");
    require(is_aligned(buffer.untyped_data(), 8), "a bias is not aligned to 8 bytes");
    return {table(buffer, batch_, {shape_.batch, shape_.heads, height, width}, allowed),
            static_cast<int>(height), static_cast<int>(width)};
  }

 private:
  bool has_values() { return has(Operand::value) || has(Operand::qkv); }

  bool is_heads_first(Role role) {
    return role == Role::kQuery ? attributes().queries_heads_first : attributes().keys_heads_first;
  }

  // `qk` has a projection's queries and keys after their norm and rotation.
  StoredHeads stored(Role role) {
    constexpr Operand kNames[] = {Operand::query, Operand::key, Operand::value};
    if (role != Role::kValue && has(Operand::qk)) return stored(role, Operand::qk);
    return stored(role, has(Operand::qkv) ? Operand::qkv : kNames[static_cast<int>(role)]);
  }

  StoredHeads stored(Role role, Operand name) {
    if (name == Operand::qk || name == Operand::qkv || name == Operand::tangent_qkv) {
      return StoredHeads::in_projection(*this, (*this)[name], role, attributes().group_key_heads,
                                        name != Operand::qk);
    }
    return StoredHeads::alone(*this, (*this)[name], is_heads_first(role),
                              role == Role::kQuery ? 0 : attributes().page_size);
  }

  // `own` is the tokens, the heads and their size.
  HeadsOperand heads_operand(const StoredHeads& heads, const Shape& own, DType dtype) {
    require(own == Shape{heads.tokens, heads.heads, heads.size}, "a buffer has the wrong shape");
    require(is_aligned(heads.data(), 16), "a buffer is not aligned to 16 bytes");
    HeadsOperand found = {operand(heads.buffer, batch_, heads.axes, {dtype}), heads.layout};
    found.data = heads.data();
    return found;
  }

  // A sequence that is too long for its table keeps its queries' positions, so the keys go on for
  // as long as any query can be inside it.
  void read_pages(AttentionInputs& in, int64_t stored_rows) {
    const int64_t page_size = attributes().page_size;
    const int width = shape_.keys / page_size;
    in.pages = {in.sequences > 0
                    ? input(Operand::block_tables, {in.sequences - 1, width}, DType::kS32)
                    : input(Operand::block_tables, {width}, DType::kS32),
                Divisor(page_size), static_cast<int>(stored_rows / page_size), width};
    in.shape.keys += shape_.queries;
    if (!has(Operand::key_row_scales)) return;
    const auto scales_of = [&](Operand name, const HeadsOperand& pool) {
      const HeadsOperand scales =
          heads_operand(stored(Role::kKey, name), {stored_rows, shape_.key_heads, 1}, DType::kF32);
      require(pool.dtype == DType::kF8E4M3 && scales.batch.run.value() == pool.batch.run.value() &&
                  (pool.batch.run.value() == 1 ||
                   scales.batch.inner.value() == pool.batch.inner.value()),
              "the scales don't match their pool");
      return static_cast<const float*>(scales.data);
    };
    in.pages.key_scales = scales_of(Operand::key_row_scales, in.key);
    in.pages.value_scales =
        has_values() ? scales_of(Operand::value_row_scales, in.value) : in.pages.key_scales;
  }

  BatchOperand checked(const Buffer& buffer, const Shape& own, DType dtype) {
    require(is_given(buffer) && trailing(buffer, own.size()) == Dims(own.data(), own.size()),
            "a buffer has the wrong shape");
    // Only the arrays of heads are read in vectors.
    require(own.size() < 3 || is_aligned(buffer.untyped_data(), 16),
            "a buffer is not aligned to 16 bytes");
    return operand(buffer, batch_, own.size(), {dtype});
  }

  struct SideNames {
    Operand lengths, starts, segments, ranges, long_starts;
  };

  AttentionSide side(SideNames names, int rows, const AttentionInputs& in) {
    const int tiles = ceil_div(rows, kMapTile);
    const bool has_segments = has(Operand::query_segments);
    const auto starts = [&](Operand name) {
      return input_if(in.sequences > 0, name, {in.sequences + 1}, DType::kS32);
    };
    return {optional(names.lengths, {}, DType::kS32), starts(names.starts),
            input_if(has_segments, names.segments, {tiles, kMapTile}, DType::kS32),
            input_if(has_segments, names.ranges, {tiles, 2}, DType::kS32),
            starts(in.only_long ? names.long_starts : names.starts)};
  }

  Dims batch_{nullptr, 0};
  DType dtype_ = DType::kF16;
  DType key_dtype_ = DType::kF16;
  AttentionShape shape_ = {};
};

}  // namespace jax_fused
