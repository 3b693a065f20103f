// Checks the buffers that all attention handlers take, and turns them into the kernels' inputs.
#pragma once

#include "handlers/named_call.h"
#include "kernels/attention/core/params.h"

namespace jax_fused {

using Shape = std::initializer_list<int64_t>;

class AttentionCall : public NamedCall {
 public:
  using NamedCall::NamedCall;

  // Call this first. The call's batch is that of `like_query`, a result [*B, T, N, any size].
  void read_shape(Output like_query) {
    batch_ = leading((*this)[like_query], 3);
    const int64_t page_size = attributes().page_size;
    dtype_ = Call::dtype((*this)[Operand::query], {DType::kF16, DType::kBF16, DType::kF32});
    const Dims q = trailing((*this)[Operand::query], 3), v = trailing((*this)[Operand::value], 3);
    const int64_t batch = product(batch_);
    int64_t keys = v[0];
    if (require(has(Operand::block_tables) == (page_size > 0),
                "tables and a page size go together") &&
        page_size > 0) {
      require(keys % page_size == 0, "the keys are not whole pages");
      keys = trailing((*this)[Operand::block_tables], 1)[0] * lesser(page_size, keys);
      page_size_ = page_size;
    }
    require(has(like_query) && product(q) > 0 && product(v) > 0, "a buffer is empty");
    require(v[1] > 0 && q[1] % v[1] == 0, "key heads don't divide the query heads");
    require_valid_heads(q[2], v[2]);
    const int64_t key_rows =
        page_size == 0 ? batch * keys * v[1] : product(leading((*this)[Operand::value], 1));
    const int64_t rows = greater(batch * q[0] * q[1], key_rows);
    require(greater(q[0], keys) <= AttentionShape::kMaxLength && rows <= AttentionShape::kMaxRows,
            "the problem is too large");
    const auto narrow = [](int64_t size) { return static_cast<int>(size); };
    shape_ = {narrow(batch), narrow(q[0]), narrow(keys), narrow(q[1]),
              narrow(v[1]),  narrow(q[2]), narrow(v[2])};
  }

  DType dtype() const { return dtype_; }

  AttentionInputs inputs() {
    const int64_t dropout_threshold = attributes().dropout_threshold;
    const auto [batch, queries, keys, heads, key_heads, head_size, value_size] = shape_;
    AttentionInputs in = {};
    in.shape = shape_;
    in.window = {attributes().window_left, attributes().window_right};
    in.options = attributes();
    require(in.window.is_valid() && in.options.soft_cap >= 0, "bad window or cap");
    in.query = input(Operand::query, {queries, heads, head_size}, dtype_);
    const int64_t stored = trailing((*this)[Operand::value], 3)[0];
    if (page_size_ > 0) {
      set_pages(in, stored);
      in.pages.tables = input(Operand::block_tables, {in.pages.width}, DType::kS32);
    }
    in.key = input(Operand::key, {stored, key_heads, head_size}, dtype_);
    in.value = input(Operand::value, {stored, key_heads, value_size}, dtype_);
    in.scale = input(Operand::scale, {}, DType::kF32);
    in.sequences =
        has(Operand::query_starts) ? trailing((*this)[Operand::query_starts], 1)[0] - 1 : 0;
    require(int64_t{batch} * heads * in.sequences <= AttentionShape::kMaxRows / kMapTile,
            "too many sequences");
    if (in.sequences == 0) {
      in.offset = input(Operand::offset, {}, DType::kS32);
    } else if ((*this)[Operand::offset].dimensions().size() > batch_.size()) {
      // Packed sequences ignore an offset of the whole batch entry.
      in.offset = input_if(has(Operand::offset), Operand::offset, {in.sequences}, DType::kS32);
    }
    in.queries = side({Operand::query_lengths, Operand::query_starts, Operand::query_segments,
                       Operand::query_ranges},
                      queries, in.sequences);
    in.keys = side(
        {Operand::key_lengths, Operand::key_starts, Operand::key_segments, Operand::key_ranges},
        keys, in.sequences);
    if (has(Operand::mask_classes)) {
      const RowsShape tiles = {batch, heads, ceil_div(queries, kMapTile), ceil_div(keys, kMapTile)};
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
    in.dropout = {input_if(has(Operand::seed), Operand::seed, {2}, DType::kU32),
                  input_if(has(Operand::head_ids), Operand::examples, {}, DType::kS32),
                  per_head((*this)[Operand::head_ids], DType::kS32),
                  input_if(has(Operand::first_query), Operand::first_query, {}, DType::kS32),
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

 protected:
  void require_valid_heads(int64_t head_size, int64_t value_size, int unit = 8) {
    require(head_size % unit == 0 && head_size <= AttentionShape::kMaxWideHeadSize &&
                value_size % unit == 0 && value_size <= AttentionShape::kMaxWideValueSize,
            "bad head size");
  }

  // All but the tables. A sequence that is too long for its table keeps its queries' positions, so
  // the keys go on for as long as any query can be inside it.
  void set_pages(AttentionInputs& in, int64_t stored_rows) const {
    in.pages = {{},
                Divisor(page_size_),
                static_cast<int>(stored_rows / page_size_),
                static_cast<int>(shape_.keys / page_size_)};
    in.shape.keys += shape_.queries;
  }

  Dims batch_{nullptr, 0};
  DType dtype_ = DType::kF16;
  AttentionShape shape_ = {};
  int64_t page_size_ = 0;

 private:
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
    return {input_if(has(names.lengths), names.lengths, {}, DType::kS32),
            input_if(sequences > 0, names.starts, {sequences + 1}, DType::kS32),
            input_if(has_segments, names.segments, {tiles, kMapTile}, DType::kS32),
            input_if(has_segments, names.ranges, {tiles, 2}, DType::kS32)};
  }
};

}  // namespace jax_fused
