#include "kernels/attention/attention.h"

#include "handlers/buffers.h"

namespace jax_fused {
namespace {

// A call whose batch is that of `like_query`, a result [*B, T, N, any size].
class AttentionCall : public Call {
 public:
  AttentionCall(const char* name, const Buffer& like_query, const Buffer& query, const Buffer& key,
                const Buffer& value)
      : Call(name),
        batch_(leading(like_query, 3)),
        dtype_(Call::dtype(query, {DType::kF16, DType::kBF16})) {
    const Dims q = trailing(query, 3), k = trailing(key, 3), v = trailing(value, 3);
    const int64_t batch = product(batch_), longest = greater(q[0], k[0]);
    require(is_given(like_query) && is_given(query) && is_given(key) && is_given(value),
            "a buffer is empty");
    require(k[1] > 0 && q[1] % k[1] == 0, "key heads don't divide the query heads");
    require(q[2] % 8 == 0 && v[2] % 8 == 0 && greater(q[2], v[2]) <= 256, "bad head size");
    require(
        longest <= AttentionShape::kMaxLength && batch * q[1] * longest <= AttentionShape::kMaxRows,
        "the problem is too large");
    const auto narrow = [](int64_t size) { return static_cast<int>(size); };
    inputs_.shape = {narrow(batch), narrow(q[0]), narrow(k[0]), narrow(q[1]),
                     narrow(k[1]),  narrow(q[2]), narrow(v[2])};
    inputs_.query = input(query, {q[0], q[1], q[2]}, dtype_);
    inputs_.key = input(key, {k[0], k[1], q[2]}, dtype_);
    inputs_.value = input(value, {k[0], k[1], v[2]}, dtype_);
  }

  DType dtype() const { return dtype_; }

  const AttentionInputs& inputs(const Buffer& scale, const Buffer& offset,
                                const Buffer& query_lengths, const Buffer& key_lengths,
                                const Window& window) {
    require(window.is_valid(), "bad window");
    inputs_.window = window;
    inputs_.scale = input(scale, {}, DType::kF32);
    inputs_.offset = input(offset, {}, DType::kS32);
    inputs_.query_lengths = operand(query_lengths, batch_, 0, {DType::kS32});
    inputs_.key_lengths = operand(key_lengths, batch_, 0, {DType::kS32});
    return inputs_;
  }

  BatchOperand input(const Buffer& buffer, std::initializer_list<int64_t> own, DType dtype) {
    require(is_given(buffer) && trailing(buffer, own.size()) == Dims(own.begin(), own.size()),
            "a buffer has the wrong shape");
    // Only the arrays of heads are read in vectors.
    require(own.size() < 3 || is_aligned(buffer.untyped_data(), 16),
            "a buffer is not aligned to 16 bytes");
    return operand(buffer, batch_, own.size(), {dtype});
  }

  void* result(const Buffer& buffer, std::initializer_list<int64_t> own, DType dtype) {
    require(leading(buffer, own.size()) == batch_, "results differ in their batch");
    input(buffer, own, dtype);
    return buffer.untyped_data();
  }

 private:
  Dims batch_;
  DType dtype_;
  AttentionInputs inputs_ = {};
};

ffi::Error attention(cudaStream_t stream, Buffer query, Buffer key, Buffer value, Buffer scale,
                     Buffer offset, Buffer query_lengths, Buffer key_lengths, Result output,
                     Result lse, Result workspace, int64_t window_left, int64_t window_right) {
  AttentionCall call("attention", *output, query, key, value);
  AttentionParams params = {};
  params.inputs =
      call.inputs(scale, offset, query_lengths, key_lengths, {window_left, window_right});
  const AttentionShape& shape = params.inputs.shape;
  params.output =
      call.result(*output, {shape.queries, shape.heads, shape.value_size}, call.dtype());
  if (is_given(*lse)) {
    params.lse = static_cast<float*>(call.result(*lse, {shape.queries, shape.heads}, DType::kF32));
  }
  call.require(workspace->size_bytes() >= sizeof(int), "the workspace is too small");
  params.counter = static_cast<int*>(workspace->untyped_data());
  return call.launch(launch_hopper_attention, params, stream);
}

// A float32 d_query is one that isn't multiplied by the scale.
ffi::Error attention_backward(cudaStream_t stream, Buffer query, Buffer key, Buffer value,
                              Buffer scale, Buffer offset, Buffer query_lengths, Buffer key_lengths,
                              Buffer output, Buffer lse, Buffer d_output, Buffer d_lse,
                              Result d_query, Result d_key, Result d_value, Result chunks,
                              Result workspace, int64_t window_left, int64_t window_right,
                              int64_t reproducible, int64_t head_chunks, int64_t query_chunks) {
  AttentionCall call("attention_backward", *d_query, query, key, value);
  AttentionBackwardParams params = {};
  params.inputs =
      call.inputs(scale, offset, query_lengths, key_lengths, {window_left, window_right});
  const auto [batch, queries, keys, heads, key_heads, head_size, value_size] = params.inputs.shape;
  if (!call.require(key_heads > 0 && head_chunks > 0 && heads / key_heads % head_chunks == 0 &&
                        query_chunks > 0 && query_chunks <= queries,
                    "bad chunks")) {
    return call.fault();
  }
  params.output = call.input(output, {queries, heads, value_size}, call.dtype());
  params.lse = call.input(lse, {queries, heads}, DType::kF32);
  params.d_output = call.input(d_output, {queries, heads, value_size}, call.dtype());
  if (is_given(d_lse)) params.d_lse = call.input(d_lse, {queries, heads}, DType::kF32);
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
  if (parts > 1) {
    params.chunks =
        static_cast<float*>(call.result(*chunks, {keys, parts, 2, key_heads, larger}, DType::kF32));
  }
  params.workspace = workspace->untyped_data();
  params.workspace_bytes = workspace->size_bytes();
  return call.launch(launch_hopper_attention_backward, params, stream);
}

}  // namespace

JF_DEFINE_HANDLER(attention,
                  bind_buffers<7, 3>().Attr<int64_t>("window_left").Attr<int64_t>("window_right"))
JF_DEFINE_HANDLER(attention_backward, bind_buffers<11, 5>()
                                          .Attr<int64_t>("window_left")
                                          .Attr<int64_t>("window_right")
                                          .Attr<int64_t>("reproducible")
                                          .Attr<int64_t>("head_chunks")
                                          .Attr<int64_t>("query_chunks"))

}  // namespace jax_fused
