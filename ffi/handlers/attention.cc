#include "kernels/attention/attention.h"

#include <vector>

#include "handlers/buffers.h"

namespace jax_fused {
namespace {

// The operands in order. jax_fused/_attention/fused.py has the same lists.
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
                size_t count)
      : Call(name), batch_(leading(like_query, 3)) {
    for (size_t i = 0; i < operands.size(); ++i) {
      if (const auto buffer = operands.get<Buffer>(i); buffer.has_value())
        operands_.push_back(*buffer);
    }
    if (!require(operands_.size() == count, "wrong number of operands")) return;
    dtype_ = Call::dtype(operands_[kQuery], {DType::kF16, DType::kBF16});
    const Dims q = trailing(operands_[kQuery], 3), v = trailing(operands_[kValue], 3);
    const int64_t batch = product(batch_), longest = greater(q[0], v[0]);
    require(is_given(like_query) && product(q) > 0 && product(v) > 0, "a buffer is empty");
    require(v[1] > 0 && q[1] % v[1] == 0, "key heads don't divide the query heads");
    require(q[2] % 8 == 0 && v[2] % 8 == 0 && greater(q[2], v[2]) <= 256, "bad head size");
    require(
        longest <= AttentionShape::kMaxLength && batch * q[1] * longest <= AttentionShape::kMaxRows,
        "the problem is too large");
    const auto narrow = [](int64_t size) { return static_cast<int>(size); };
    shape_ = {narrow(batch), narrow(q[0]), narrow(v[0]), narrow(q[1]),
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
    in.key = input(kKey, {keys, key_heads, head_size}, dtype_);
    in.value = input(kValue, {keys, key_heads, value_size}, dtype_);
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
    in.bias = tiled(operands_[kBias], {DType::kF16, DType::kBF16, DType::kF32});
    in.slopes = per_head(operands_[kSlopes], DType::kF32);
    in.sinks = per_head(operands_[kSinks], DType::kF32);
    in.soft_cap = soft_cap;
    require(dropout_threshold >= 1 && dropout_threshold <= 256, "bad dropout threshold");
    in.dropout = {input_if(has(kSeed), kSeed, {2}, DType::kU32),
                  input_if(has(kHeadIds), kExamples, {}, DType::kS32),
                  per_head(operands_[kHeadIds], DType::kS32), static_cast<int>(dropout_threshold),
                  256.f / dropout_threshold};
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

  TiledTable tiled(const Buffer& buffer, DTypes allowed) {
    if (!is_given(buffer)) return {};
    const int64_t width = trailing(buffer, 1)[0];
    require(width == kMapTile || width == round_up(shape_.keys, kMapTile),
            "a bias isn't in whole tiles");
    require(is_aligned(buffer.untyped_data(), 8), "a bias is not aligned to 8 bytes");
    const RowsShape rows = {shape_.batch, shape_.heads, round_up(shape_.queries, kMapTile), width};
    return {table(buffer, batch_, rows, allowed), static_cast<int>(width)};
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
};

ffi::Error attention(cudaStream_t stream, ffi::RemainingArgs operands, Result output, Result lse,
                     Result split_lse, Result workspace, int64_t window_left, int64_t window_right,
                     float soft_cap, int64_t dropout_threshold) {
  AttentionCall call("attention", *output, operands, kForwardInputs);
  if (call.has_fault()) return call.fault();
  AttentionParams params = {};
  params.inputs = call.inputs({window_left, window_right}, soft_cap, dropout_threshold);
  const AttentionShape& shape = params.inputs.shape;
  params.output =
      call.result(*output, {shape.queries, shape.heads, shape.value_size}, call.dtype());
  params.lse = call.result_if_given<float>(*lse, {shape.queries, shape.heads});
  params.split_lse = call.result_if_given<SplitLse>(*split_lse, {shape.queries, shape.heads, 2});
  call.require(workspace->size_bytes() >= sizeof(int), "the workspace is too small");
  params.counter = static_cast<int*>(workspace->untyped_data());
  return call.launch(launch_hopper_attention, params, stream);
}

// A float32 d_query is one that isn't multiplied by the scale.
ffi::Error attention_backward(cudaStream_t stream, ffi::RemainingArgs operands, Result d_query,
                              Result d_key, Result d_value, Result d_bias, Result d_slopes,
                              Result delta, Result chunks, Result workspace, int64_t window_left,
                              int64_t window_right, float soft_cap, int64_t dropout_threshold,
                              int64_t reproducible, int64_t head_chunks, int64_t query_chunks) {
  AttentionCall call("attention_backward", *d_query, operands, kBackwardInputs);
  if (call.has_fault()) return call.fault();
  AttentionBackwardParams params = {};
  params.inputs = call.inputs({window_left, window_right}, soft_cap, dropout_threshold);
  const auto [batch, queries, keys, heads, key_heads, head_size, value_size] = params.inputs.shape;
  call.require(head_chunks > 0 && heads / key_heads % head_chunks == 0 && query_chunks > 0 &&
                   query_chunks <= queries,
               "bad chunks");
  params.output = call.input(kOutput, {queries, heads, value_size}, call.dtype());
  params.lse = call.input(kLse, {queries, heads}, DType::kF32);
  params.split_lse =
      call.input_if(params.inputs.has_terms(), kSplitLse, {queries, heads, 2}, DType::kF32);
  params.d_output = call.input(kDOutput, {queries, heads, value_size}, call.dtype());
  params.d_lse = call.input_if(call.has(kDLse), kDLse, {queries, heads}, DType::kF32);
  params.unscaled_d_query = d_query->element_type() == ffi::F32;
  params.reproducible = reproducible != 0;
  params.head_chunks = head_chunks;
  params.query_chunks = query_chunks;

  const int64_t parts = head_chunks * query_chunks, larger = greater(head_size, value_size);
  params.d_query = call.result(*d_query, {queries, heads, head_size},
                               params.unscaled_d_query ? DType::kF32 : call.dtype());
  params.d_key =
      call.result(*d_key, {keys, key_heads, parts > 1 ? larger : head_size}, call.dtype());
  params.d_value =
      call.result(*d_value, {keys, key_heads, parts > 1 ? larger : value_size}, call.dtype());
  params.d_bias = call.tiled(*d_bias, {DType::kF32});
  params.d_slopes = call.per_head(*d_slopes, DType::kF32);
  call.require(!params.wants_terms() || params.inputs.has_terms(), "a gradient has no operand");
  params.delta = call.result_if_given<float>(*delta, {queries, heads});
  if (parts > 1)
    params.chunks = call.result<float>(*chunks, {keys, parts, 2, key_heads, larger}, DType::kF32);
  params.workspace = workspace->untyped_data();
  params.workspace_bytes = workspace->size_bytes();
  return call.launch(launch_hopper_attention_backward, params, stream);
}

template <int kResults>
auto bind_attention() {
  return with_buffers<0, kResults>(
             ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>().RemainingArgs())
      .template Attr<int64_t>("window_left")
      .template Attr<int64_t>("window_right")
      .template Attr<float>("soft_cap")
      .template Attr<int64_t>("dropout_threshold");
}

}  // namespace

JF_DEFINE_HANDLER(attention, bind_attention<4>())
JF_DEFINE_HANDLER(attention_backward, bind_attention<8>()
                                          .Attr<int64_t>("reproducible")
                                          .Attr<int64_t>("head_chunks")
                                          .Attr<int64_t>("query_chunks"))

}  // namespace jax_fused
