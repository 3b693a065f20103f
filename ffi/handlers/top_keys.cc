#include "kernels/top_keys/top_keys.h"

#include "handlers/buffers.h"

namespace jax_fused {
namespace {

// `query` is [*batch, T, K, group, H]. `tables` has one more axis if `is_ragged`.
ffi::Error choose_keys(cudaStream_t stream, Buffer query, Buffer key, Buffer weights,
                       Buffer sequences, Buffer reach, Buffer query_segments, Buffer key_segments,
                       Buffer key_starts, Buffer tables, Result positions, Result scores,
                       Result workspace, int64_t keys, int64_t block_keys, int64_t page_size,
                       int64_t is_ragged) {
  Call call("choose_keys");
  const Dims batch = call.leading(*positions, 3), out = call.trailing(*positions, 3);
  const Dims q = call.trailing(query, 4), k = call.trailing(key, 3);
  const DType dtype = call.dtype(query, {DType::kF16, DType::kBF16, DType::kF32});
  const DType of_keys = call.dtype(key, {dtype, dtype == DType::kF32 ? dtype : DType::kF8E4M3});
  call.dtype(*positions, {DType::kS32});
  call.dtype(*scores, {DType::kF32});
  call.require(is_given(query) && is_given(key) && is_given(*positions), "a buffer is empty");
  call.require(out.first(2) == q.first(2) && k[1] == q[1] && k[2] == q[3] &&
                   scores->dimensions() == positions->dimensions() &&
                   is_given(query_segments) == is_given(key_segments),
               "the shapes don't match");
  call.require(q[3] % (of_keys == dtype ? 8 : 16) == 0, "bad head size");
  call.require(is_aligned(query.untyped_data(), 16) && is_aligned(key.untyped_data(), 16) &&
                   is_aligned(workspace->untyped_data(), 16),
               "a buffer is not aligned to 16 bytes");
  call.require(is_given(tables) ? page_size > 0 && k[0] % page_size == 0 && !is_given(key_starts)
                                : keys == k[0],
               "the keys don't match their layout");
  call.require(0 < block_keys && block_keys <= keys &&
                   greater(keys, q[0]) <= AttentionShape::kMaxLength && out[2] <= INT32_MAX / 2 &&
                   greater(product(batch) * product(q.first(3)), product(call.leading(key, 1))) <=
                       AttentionShape::kMaxRows,
               "the problem is too large");
  if (call.has_fault()) return call.fault();

  const auto own = [&](const Buffer& buffer, Dims shape, DType type) {
    call.require(call.trailing(buffer, shape.size()) == shape, "a buffer has the wrong shape");
    return call.operand(buffer, batch, shape.size(), {type});
  };
  const auto optional = [&](const Buffer& buffer, Dims shape, DType type) {
    return is_given(buffer) ? own(buffer, shape, type) : BatchOperand{};
  };
  const auto narrow = [](int64_t size) { return static_cast<int>(size); };
  top_keys::Params params = {};
  AttentionInputs& in = params.inputs;
  in.shape = {narrow(product(batch)), narrow(q[0]), narrow(keys), narrow(q[1] * q[2]),
              narrow(q[1]),           narrow(q[3]), narrow(q[3])};
  in.query = {own(query, q, dtype), RowLayout::tokens_first(q[0], q[1] * q[2])};
  in.key = {own(key, k, of_keys),
            RowLayout::tokens_first(is_given(tables) ? page_size : k[0], k[1])};
  if (is_given(key_starts)) {
    in.keys.starts = call.operand(key_starts, batch, 1, {DType::kS32});
    in.sequences = call.trailing(key_starts, 1)[0] - 1;
  }
  if (is_given(tables)) {
    const int64_t width = call.trailing(tables, 1)[0];
    call.require(width <= AttentionShape::kMaxLength, "the tables are too wide");
    in.pages = {call.operand(tables, batch, is_ragged ? 2 : 1, {DType::kS32}), Divisor(page_size),
                narrow(k[0] / page_size), narrow(width)};
    if (is_ragged) in.sequences = call.trailing(tables, 2)[0] + 1;
  }
  params.weights = optional(weights, q.first(3), DType::kF32);
  params.sequences = own(sequences, q.first(1), DType::kS32);
  params.reach = own(reach, q.first(1), DType::kS32);
  params.query_segments = optional(query_segments, q.first(1), DType::kS32);
  params.key_segments = optional(key_segments, Dims(&keys, 1), DType::kS32);
  params.count = out[2];
  params.block_keys = block_keys;
  params.positions = static_cast<int*>(positions->untyped_data());
  params.scores = static_cast<float*>(scores->untyped_data());
  params.workspace = workspace->untyped_data();
  params.workspace_bytes = workspace->size_bytes();
  return call.launch(top_keys::launch, params, stream);
}

}  // namespace

JF_DEFINE_HANDLER(choose_keys, module_loader<Module::kTopKeys>(),
                  bind_buffers<9, 3>()
                      .Attr<int64_t>("keys")
                      .Attr<int64_t>("block_keys")
                      .Attr<int64_t>("page_size")
                      .Attr<int64_t>("is_ragged"))

}  // namespace jax_fused
