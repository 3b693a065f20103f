// Checks the buffers that all attention handlers take, and turns them into the kernels' inputs.
#pragma once

#include <vector>

#include "handlers/buffers.h"
#include "kernels/attention/attention.h"

namespace jax_fused {

// The operands in order. jax_fused/_attention/handlers.py has the same lists.
enum Input {
  kQuery,
  kKey,
  kValue,
  kScale,
  kOffset,
  kQueryLengths,
  kQueryStarts,
  kQuerySegments,
  kQueryRanges,
  kKeyLengths,
  kKeyStarts,
  kKeySegments,
  kKeyRanges,
  kMaskClasses,
  kMaskBits,
  kBias,
  kSlopes,
  kSinks,
  kSeed,
  kExamples,
  kHeadIds,
  kBlockTables,
  kForwardInputs,
  kOutput = kForwardInputs,
  kLse,
  kSplitLse,
  kDOutput,
  kDLse,
  kBackwardInputs,
};

using Shape = std::initializer_list<int64_t>;

// A call whose batch is that of `like_query`, a result [*B, T, N, any size].
class AttentionCall : public Call {
 public:
  AttentionCall(const char* name, const Buffer& like_query, ffi::RemainingArgs operands,
                size_t count, int64_t page_size = 0)
      : Call(name), batch_(leading(like_query, 3)) {
    for (size_t i = 0; i < operands.size(); ++i) {
      if (const auto buffer = operands.get<Buffer>(i); buffer.has_value())
        operands_.push_back(*buffer);
    }
    if (!require(operands_.size() == count, "wrong number of operands")) return;
    dtype_ = Call::dtype(operands_[kQuery], {DType::kF16, DType::kBF16, DType::kF32});
    const Dims q = trailing(operands_[kQuery], 3), v = trailing(operands_[kValue], 3);
    const int64_t batch = product(batch_);
    int64_t keys = v[0];
    if (require(has(kBlockTables) == (page_size > 0), "tables and a page size go together") &&
        page_size > 0) {
      require(keys % page_size == 0, "the keys are not whole pages");
      keys = trailing(operands_[kBlockTables], 1)[0] * lesser(page_size, keys);
      page_size_ = page_size;
    }
    require(is_given(like_query) && product(q) > 0 && product(v) > 0, "a buffer is empty");
    require(v[1] > 0 && q[1] % v[1] == 0, "key heads don't divide the query heads");
    require(q[2] % 8 == 0 && v[2] % 8 == 0 && greater(q[2], v[2]) <= 256, "bad head size");
    const int64_t key_rows =
        page_size == 0 ? batch * keys * v[1] : product(leading(operands_[kValue], 1));
    const int64_t rows = greater(batch * q[0] * q[1], key_rows);
    require(greater(q[0], keys) <= AttentionShape::kMaxLength && rows <= AttentionShape::kMaxRows,
            "the problem is too large");
    const auto narrow = [](int64_t size) { return static_cast<int>(size); };
    shape_ = {narrow(batch), narrow(q[0]), narrow(keys), narrow(q[1]),
              narrow(v[1]),  narrow(q[2]), narrow(v[2])};
  }

  DType dtype() const { return dtype_; }

  AttentionInputs inputs(const Window& window, float soft_cap, int64_t dropout_threshold) {
    const auto [batch, queries, keys, heads, key_heads, head_size, value_size] = shape_;
    AttentionInputs in = {};
    in.shape = shape_;
    in.window = window;
    require(window.is_valid() && soft_cap >= 0, "bad window or cap");
    in.query = input(kQuery, {queries, heads, head_size}, dtype_);
    const int64_t stored = trailing(operands_[kValue], 3)[0];
    if (page_size_ > 0) {
      in.pages = {input(kBlockTables, {keys / page_size_}, DType::kS32), Divisor(page_size_),
                  static_cast<int>(stored / page_size_)};
    }
    in.key = input(kKey, {stored, key_heads, head_size}, dtype_);
    in.value = input(kValue, {stored, key_heads, value_size}, dtype_);
    in.scale = input(kScale, {}, DType::kF32);
    in.offset = input(kOffset, {}, DType::kS32);
    in.sequences = has(kQueryStarts) ? trailing(operands_[kQueryStarts], 1)[0] - 1 : 0;
    require(int64_t{batch} * heads * in.sequences <= AttentionShape::kMaxRows / kMapTile,
            "too many sequences");
    in.queries = side(kQueryLengths, queries, in.sequences);
    in.keys = side(kKeyLengths, keys, in.sequences);
    if (has(kMaskClasses)) {
      const RowsShape tiles = {batch, heads, ceil_div(queries, kMapTile), ceil_div(keys, kMapTile)};
      in.mask_classes = table(operands_[kMaskClasses], batch_, tiles, {DType::kU8});
      in.mask_bits = static_cast<const TileBits*>(operands_[kMaskBits].untyped_data());
      require(operands_[kMaskBits].size_bytes() ==
                  operands_[kMaskClasses].size_bytes() * sizeof(TileBits),
              "the mask's bits don't match its classes");
    }
    in.bias = bias_table(operands_[kBias], {DType::kF16, DType::kBF16, DType::kF32});
    in.slopes = per_head(operands_[kSlopes], DType::kF32);
    in.sinks = per_head(operands_[kSinks], DType::kF32);
    in.soft_cap = soft_cap;
    require(dropout_threshold >= 1 && dropout_threshold <= 256, "bad dropout threshold");
    in.dropout = {input_if(has(kSeed), kSeed, {2}, DType::kU32),
                  input_if(has(kHeadIds), kExamples, {}, DType::kS32),
                  per_head(operands_[kHeadIds], DType::kS32),
                  {},
                  256.f / dropout_threshold};
    for (int bit = 0; bit < 8; ++bit) {
      in.dropout.limit_planes[bit] = (dropout_threshold - 1) >> bit & 1 ? ~0u : 0;
    }
    return in;
  }

  bool has(int operand) const { return is_given(operands_[operand]); }

  BatchOperand input(int operand, Shape own, DType dtype) {
    return checked(operands_[operand], own, dtype);
  }

  BatchOperand input_if(bool is_there, int operand, Shape own, DType dtype) {
    return is_there ? input(operand, own, dtype) : BatchOperand{};
  }

  template <typename Element = void>
  Element* result(const Buffer& buffer, Shape own, DType dtype) {
    require(leading(buffer, own.size()) == batch_, "results differ in their batch");
    checked(buffer, own, dtype);
    return static_cast<Element*>(buffer.untyped_data());
  }

  template <typename Element>
  Element* result_if_given(const Buffer& buffer, Shape own) {
    return is_given(buffer) ? result<Element>(buffer, own, DType::kF32) : nullptr;
  }

  RowsOperand per_head(const Buffer& buffer, DType dtype) {
    return table(buffer, batch_, {shape_.batch, shape_.heads, 1, 1}, {dtype});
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
  BatchOperand checked(const Buffer& buffer, Shape own, DType dtype) {
    require(is_given(buffer) && trailing(buffer, own.size()) == Dims(own.begin(), own.size()),
            "a buffer has the wrong shape");
    // Only the arrays of heads are read in vectors.
    require(own.size() < 3 || is_aligned(buffer.untyped_data(), 16),
            "a buffer is not aligned to 16 bytes");
    return operand(buffer, batch_, own.size(), {dtype});
  }

  AttentionSide side(int first, int rows, int sequences) {
    const int tiles = ceil_div(rows, kMapTile);
    return {input_if(has(first), first, {}, DType::kS32),
            input_if(sequences > 0, first + 1, {sequences + 1}, DType::kS32),
            input_if(has(kQuerySegments), first + 2, {tiles, kMapTile}, DType::kS32),
            input_if(has(kQuerySegments), first + 3, {tiles, 2}, DType::kS32)};
  }

  Dims batch_;
  std::vector<Buffer> operands_;
  DType dtype_ = DType::kF16;
  AttentionShape shape_ = {};
  int64_t page_size_ = 0;
};

}  // namespace jax_fused
