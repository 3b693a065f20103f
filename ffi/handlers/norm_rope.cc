#include "kernels/norm_rope/norm_rope.h"

#include "handlers/buffers.h"

namespace jax_fused {
namespace {

struct Operands {
  Buffer x, cos, sin, query_weights, key_weights;
};

// `like_x` gives the batch. norm_rope::Params has the shapes.
norm_rope::Params read(Call& call, const Operands& given, const Buffer& like_x, int64_t keys,
                       int64_t skipped, int64_t runs, int64_t interleaved, double epsilon) {
  const Dims batch = call.leading(like_x, 4), own = call.trailing(given.x, 4);
  const DType dtype = call.dtype(like_x, {DType::kF16, DType::kBF16, DType::kF32, DType::kF64});
  const int64_t tokens = own[0], groups = own[1], members = own[2], size = own[3];
  const int64_t pairs = is_given(given.cos) ? call.trailing(given.cos, 1)[0] : 0;
  call.require(is_given(given.x) &&
                   product(batch) * product(own.first(3)) <= norm_rope::kMaxHeads &&
                   size <= INT32_MAX && 0 <= keys && keys < members && 0 <= skipped &&
                   skipped < members - keys && 0 < runs && runs <= tokens && 2 * pairs <= size,
               "bad sizes");
  call.require(is_given(given.sin) == is_given(given.cos) &&
                   is_given(given.key_weights) == (keys > 0 && is_given(given.query_weights)),
               "a buffer is missing");
  if (call.has_fault()) return {};
  const auto narrow = [](int64_t count) { return static_cast<int>(count); };
  norm_rope::Params params = {narrow(product(batch)),
                              narrow(tokens),
                              narrow(groups),
                              narrow(members),
                              narrow(members - keys - skipped),
                              narrow(keys),
                              narrow(size),
                              narrow(pairs),
                              narrow(runs),
                              interleaved != 0,
                              epsilon};
  const auto table = [&](const Buffer& buffer, int64_t rows, int64_t columns) {
    if (!is_given(buffer)) return BatchOperand{};
    const Dims shape = call.trailing(buffer, 2);
    call.require(shape[0] == rows && shape[1] == columns, "a buffer has the wrong shape");
    return call.operand(buffer, batch, 2, {compute_dtype(dtype)});
  };
  params.x = call.operand(given.x, batch, 4, {dtype});
  params.cos = table(given.cos, tokens, pairs);
  params.sin = table(given.sin, tokens, pairs);
  for (const bool is_key : {false, true}) {
    const Buffer& weights = is_key ? given.key_weights : given.query_weights;
    params.is_by_head[is_key] = is_given(weights) && call.trailing(weights, 2)[0] != 1;
    const int64_t heads = groups * (is_key ? params.keys : params.queries);
    params.weights[is_key] = table(weights, params.is_by_head[is_key] ? heads : 1, size);
  }
  for (const Buffer& buffer :
       {given.x, given.cos, given.sin, given.query_weights, given.key_weights, like_x})
    call.require(!is_given(buffer) || is_aligned(buffer.untyped_data(), 16),
                 "a buffer is not aligned to 16 bytes");
  return params;
}

// Whether a result is [*batch, rows, groups, members, size].
bool has_shape(Call& call, const Buffer& buffer, const norm_rope::Params& params, int64_t rows,
               int64_t members) {
  const int64_t wanted[] = {rows, params.groups, members, params.size};
  return call.trailing(buffer, 4) == Dims(wanted, 4) &&
         product(call.leading(buffer, 4)) == params.batch;
}

ffi::Error norm_rope_forward(cudaStream_t stream, Buffer x, Buffer cos, Buffer sin,
                             Buffer query_weights, Buffer key_weights, Result out, int64_t keys,
                             int64_t skipped, int64_t runs, int64_t interleaved, double epsilon) {
  Call call("norm_rope_forward");
  norm_rope::Params params = read(call, {x, cos, sin, query_weights, key_weights}, *out, keys,
                                  skipped, runs, interleaved, epsilon);
  call.require(has_shape(call, *out, params, params.tokens, params.queries + params.keys),
               "the result has the wrong shape");
  params.out = out->untyped_data();
  return call.launch(norm_rope::launch_forward, params, stream);
}

ffi::Error norm_rope_backward(cudaStream_t stream, Buffer d_out, Buffer x, Buffer cos, Buffer sin,
                              Buffer query_weights, Buffer key_weights, Result d_x,
                              Result d_weights, int64_t keys, int64_t skipped, int64_t runs,
                              int64_t interleaved, double epsilon) {
  Call call("norm_rope_backward");
  norm_rope::Params params = read(call, {x, cos, sin, query_weights, key_weights}, *d_x, keys,
                                  skipped, runs, interleaved, epsilon);
  call.require(d_out.untyped_data() == d_x->untyped_data(), "the gradient must alias the result");
  call.require(has_shape(call, *d_x, params, params.tokens, params.members),
               "the result has the wrong shape");
  params.out = d_x->untyped_data();
  if (is_given(*d_weights)) {
    call.dtype(*d_weights, {compute_dtype(params.x.dtype)});
    const int64_t sums = greater<int64_t>(call.trailing(*d_weights, 2)[0], 1);
    const int sharers = params.sharers = greater<int64_t>((params.queries + keys) / sums, 1);
    call.require(params.queries % sharers == 0 && keys % sharers == 0 &&
                     has_shape(call, *d_weights, params, runs, (params.queries + keys) / sharers) &&
                     is_aligned(d_weights->untyped_data(), 16),
                 "the weights' gradient has the wrong shape");
    params.d_weights = d_weights->untyped_data();
  }
  return call.launch(norm_rope::launch_backward, params, stream);
}

template <typename Binding>
auto with_attributes(Binding&& binding) {
  return std::move(binding)
      .template Attr<int64_t>("keys")
      .template Attr<int64_t>("skipped")
      .template Attr<int64_t>("runs")
      .template Attr<int64_t>("interleaved")
      .template Attr<double>("epsilon");
}

}  // namespace

JF_DEFINE_HANDLER(norm_rope_forward, module_loader<Module::kNormRope>(),
                  with_attributes(bind_buffers<5, 1>()))
JF_DEFINE_HANDLER(norm_rope_backward, module_loader<Module::kNormRope>(),
                  with_attributes(bind_buffers<6, 2>()))

}  // namespace jax_fused
