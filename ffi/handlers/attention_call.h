// Checks the buffers that all attention handlers take, and turns them into the kernels' inputs.
#pragma once

#include "handlers/named_call.h"
#include "kernels/attention/core/params.h"

namespace jax_fused {

inline constexpr int64_t kMaxSplits = 1 << 16;

using Shape = std::initializer_list<int64_t>;

class AttentionCall : public NamedCall {
 public:
  using NamedCall::NamedCall;

  // Call this first. The call's batch is that of `like_query`, a result [*B, T, N, any size].
  // A call with no `value` has a latent cache, and that result gives the values' size,
  // unless the call has `like_output`.
  void read_shape(Output like_query, Operand like_output = Operand::value) {
    const Buffer result = (*this)[like_query], key = (*this)[Operand::key];
    batch_ = leading(result, 3);
    dtype_ = Call::dtype((*this)[Operand::query], {DType::kF16, DType::kBF16, DType::kF32});
    key_dtype_ = dtype_ == DType::kF32 ? dtype_ : Call::dtype(key, {dtype_, DType::kF8E4M3});
    const Dims q = trailing((*this)[Operand::query], 3), k = trailing(key, 3);
    const int64_t batch = product(batch_), page_size = attributes().page_size;
    const Operand of_values = has(Operand::value) ? Operand::value : like_output;
    const int64_t value_size = trailing(has(of_values) ? (*this)[of_values] : result, 1)[0];
    if (!require(has(like_query) && product(q) > 0 && product(k) > 0, "a buffer is empty") ||
        !require(has(Operand::block_tables) == (page_size > 0), "tables and pages go together"))
      return;
    int64_t keys = k[0], key_rows = batch * k[0] * k[1];
    if (page_size > 0) {
      require(keys % page_size == 0, "the keys are not whole pages");
      keys = trailing((*this)[Operand::block_tables], 1)[0] * lesser(page_size, keys);
      key_rows = greater(product(leading(key, 1)), product(leading((*this)[Operand::value], 1)));
    }
    const int unit = key_dtype_ == dtype_ ? 8 : 16;
    require(q[1] % k[1] == 0, "key heads don't divide the query heads");
    require(q[2] % unit == 0 && q[2] <= AttentionShape::kMaxWideHeadSize &&
                value_size % unit == 0 && value_size <= AttentionShape::kMaxWideValueSize &&
                (has(Operand::value) || value_size <= q[2]),
            "bad head size");
    require(greater(q[0], keys) <= AttentionShape::kMaxLength &&
                greater(batch * q[0] * q[1], key_rows) <= AttentionShape::kMaxRows,
            "the problem is too large");
    const auto narrow = [](int64_t size) { return static_cast<int>(size); };
    shape_ = {narrow(batch), narrow(q[0]), narrow(keys),      narrow(q[1]),
              narrow(k[1]),  narrow(q[2]), narrow(value_size)};
  }

  // After `read_shape`, for a grid: all but the queries, keys and values has so many rows.
  void count_in_slots(int tokens, int64_t queries, int64_t keys) {
    require(shape_.queries == tokens && shape_.keys == tokens && !has(Operand::block_tables),
            "the arrays don't match their grid");
    require(greater(queries, keys) * shape_.batch * shape_.heads <= AttentionShape::kMaxRows,
            "the problem is too large");
    shape_.queries = queries, shape_.keys = keys;
  }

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
    const int64_t rows = trailing((*this)[Operand::query], 3)[0];
    in.query = input(Operand::query, {rows, heads, head_size}, dtype_);
    const int64_t stored = trailing((*this)[Operand::key], 3)[0];
    const DType of_keys = is_step ? key_dtype_ : dtype_;
    const bool is_latent = (is_step || has(Operand::key_indices)) && !has(Operand::value);
    in.key = input(Operand::key, {stored, key_heads, head_size}, of_keys);
    in.value = is_latent ? in.key : input(Operand::value, {stored, key_heads, value_size}, of_keys);
    in.value_stride = is_latent ? head_size : value_size;
    in.scale = input(Operand::scale, {}, DType::kF32);
    in.sequences =
        has(Operand::query_starts) ? trailing((*this)[Operand::query_starts], 1)[0] - 1 : 0;
    if (has(Operand::block_tables)) read_pages(in, stored);
    if (is_step && in.sequences > 0) {
      require(in.sequences > 1 && int64_t{batch} * in.sequences <= AttentionShape::kMaxLength,
              "bad number of sequences");
      in.queries.starts = input(Operand::query_starts, {in.sequences + 1}, DType::kS32);
      in.offset = input(Operand::offset, {in.sequences}, DType::kS32);
      in.keys.lengths = input(Operand::key_lengths, {in.sequences}, DType::kS32);
    } else {
      require(int64_t{batch} * heads * in.sequences <= AttentionShape::kMaxRows / kMapTile,
              "too many sequences");
      in.offset = in.sequences == 0 ? input(Operand::offset, {}, DType::kS32)
                                    : optional(Operand::offset, {in.sequences}, DType::kS32);
      in.queries = side({Operand::query_lengths, Operand::query_starts, Operand::query_segments,
                         Operand::query_ranges},
                        queries, in.sequences);
      in.keys = side(
          {Operand::key_lengths, Operand::key_starts, Operand::key_segments, Operand::key_ranges},
          keys, in.sequences);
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

  BatchOperand input(Operand operand, Shape own, DType dtype) {
    return checked((*this)[operand], own, dtype);
  }

  BatchOperand input_if(bool is_there, Operand operand, Shape own, DType dtype) {
    return is_there ? input(operand, own, dtype) : BatchOperand{};
  }

  BatchOperand optional(Operand operand, Shape own, DType dtype) {
    return input_if(has(operand), operand, own, dtype);
  }

  template <typename Element = void>
  Element* result(Output name, Shape own, DType dtype) {
    const Buffer buffer = (*this)[name];
    require(leading(buffer, own.size()) == batch_, "results differ in their batch");
    checked(buffer, own, dtype);
    return static_cast<Element*>(buffer.untyped_data());
  }

  template <typename Element>
  Element* result_if_given(Output name, Shape own) {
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
  }

  BatchOperand checked(const Buffer& buffer, Shape own, DType dtype) {
    require(is_given(buffer) && trailing(buffer, own.size()) == Dims(own.begin(), own.size()),
            "a buffer has the wrong shape");
    // Only the arrays of heads are read in vectors.
    require(own.size() < 3 || is_aligned(buffer.untyped_data(), 16),
            "a buffer is not aligned to 16 bytes");
    return operand(buffer, batch_, own.size(), {dtype});
  }

  struct SideNames {
    Operand lengths, starts, segments, ranges;
  };

  AttentionSide side(SideNames names, int rows, int sequences) {
    const int tiles = ceil_div(rows, kMapTile);
    const bool has_segments = has(Operand::query_segments);
    return {optional(names.lengths, {}, DType::kS32),
            input_if(sequences > 0, names.starts, {sequences + 1}, DType::kS32),
            input_if(has_segments, names.segments, {tiles, kMapTile}, DType::kS32),
            input_if(has_segments, names.ranges, {tiles, 2}, DType::kS32)};
  }

  Dims batch_{nullptr, 0};
  DType dtype_ = DType::kF16;
  DType key_dtype_ = DType::kF16;
  AttentionShape shape_ = {};
};

}  // namespace jax_fused
