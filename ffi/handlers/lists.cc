// The handlers of attention over lists of chosen keys.
#include "handlers/attention.h"

namespace jax_fused {
namespace {

// `shape` has the last three axes of `entries`.
KeyLists lists_in(const BatchOperand& entries, Dims shape, int64_t block_queries,
                  int64_t block_keys, int64_t keys) {
  return {entries,
          static_cast<int>(shape[0]),
          static_cast<int>(shape[1]),
          static_cast<int>(shape[2]),
          Divisor(block_queries),
          Divisor(block_keys),
          static_cast<int>(ceil_div(keys, block_keys))};
}

// `key_indices` has a row for so many blocks of queries.
KeyLists read_lists(AttentionCall& call, const AttentionShape& shape, int64_t blocks_in_row) {
  const int64_t queries = call.attributes().block_queries, keys = call.attributes().block_keys;
  const Dims own = call.trailing(call[Operand::key_indices], 3);
  call.require(call.has_default_layout(), "lists take their queries in the default layout");
  if (!call.require(0 < queries && queries <= shape.queries && 0 < keys &&
                        keys <= AttentionShape::kMaxLength &&
                        (queries == 1 || !call.has(Operand::query_starts)) && 0 < blocks_in_row &&
                        blocks_in_row <= shape.queries,
                    "bad block size"))
    return {};
  const int64_t rows = ceil_div(shape.queries, queries * blocks_in_row);
  call.require(own[2] <= KeyLists::kMaxListed, "the lists are too long");
  const int64_t lists = own[1] == 1 ? 1 : shape.key_heads;
  return lists_in(call.input(Operand::key_indices, {rows, lists, own[2]}, DType::kS32), own,
                  queries, keys, shape.keys);
}

ffi::Error run_lists(AttentionCall& call, Launcher<ListParams> launcher, cudaStream_t stream) {
  call.read_shape(Output::output);
  if (call.has_fault()) return call.fault();
  const bool is_paged = call.has(Operand::block_tables);
  ListParams params = {};
  static_cast<AttentionParams&>(params) = forward_params(call, is_paged);
  if (is_paged) params.scales = read_step(call, params.inputs);
  const AttentionShape& shape = params.inputs.shape;
  params.lists = read_lists(call, shape, 1);
  call.require(params.lists.count * params.lists.block_keys.value() <= KeyLists::kMaxListed,
               "the lists are too long");
  params.key_weights = call.result_if_given<float>(
      Output::key_weights, {shape.queries, shape.key_heads, params.lists.count});
  return finish(call, launcher, params, stream);
}

AttentionBackwardParams indexer_params(AttentionCall& call) {
  AttentionBackwardParams params = {};
  params.inputs = call.inputs();
  const AttentionShape& shape = params.inputs.shape;
  call.require(!call.has(Operand::block_tables) && !shape.is_wide(), "bad keys for an indexer");
  params.d_output = {call.input(Operand::d_output, call.each_row(shape.value_size), call.dtype()),
                     params.inputs.results};
  return params;
}

ffi::Error run_lists(AttentionCall& call, Launcher<ListBackwardParams> launcher,
                     cudaStream_t stream) {
  const bool is_indexer = call.has(Operand::d_key_scores);
  call.read_shape(Output::d_query, Operand::d_output);
  if (call.has_fault()) return call.fault();
  ListBackwardParams params = {};
  static_cast<AttentionBackwardParams&>(params) =
      is_indexer ? indexer_params(call) : backward_params(call);
  const auto [batch, queries, keys, heads, key_heads, head_size, value_size] = params.inputs.shape;
  params.d_query = call.result(Output::d_query, {queries, heads, head_size}, DType::kF32);
  params.d_key = call.result(Output::d_key, {keys, key_heads, head_size}, DType::kF32);
  params.d_value = call.result_if_given<float>(Output::d_value, {keys, key_heads, value_size});
  const int64_t chunk = call.attributes().list_chunk, run = call.attributes().list_run;
  call.require(0 < run && run <= KeyLists::kMaxListed, "bad run");
  params.is_by_key = chunk != 0;
  params.lists = read_lists(call, params.inputs.shape, chunk == 0 ? 1 : chunk);
  if (call.has_fault()) return call.fault();
  params.chunk = Divisor(greater<int64_t>(chunk, 1));
  params.run = run;
  if (is_indexer) {
    call.require(
        call[Operand::d_key_scores].dimensions() == call[Operand::key_indices].dimensions() &&
            chunk == 0 && params.lists.block_keys.value() == 1,
        "an indexer's pass goes by query, over single keys that each have a gradient");
    params.d_key_scores =
        call.input(Operand::d_key_scores,
                   {params.lists.rows, params.lists.lists, params.lists.count}, DType::kF32);
  }
  params.reproducible = call.attributes().reproducible != 0;
  return finish(call, launcher, params, stream);
}

// `lists` is [*batch, blocks of queries, planes, count].
ffi::Error list_map(cudaStream_t stream, Buffer lists, Result classes, Result bits, Result repeats,
                    Result is_listed, int64_t queries, int64_t keys, int64_t block_queries,
                    int64_t block_keys) {
  Call call("list_map");
  const Dims own = call.trailing(lists, 3), batch = call.leading(lists, 3);
  if (!call.require(is_given(lists) && 0 < block_queries && block_queries <= queries &&
                        0 < block_keys && block_keys <= keys &&
                        greater(queries, keys) <= AttentionShape::kMaxLength &&
                        product(batch) * own[1] * queries <= AttentionShape::kMaxRows &&
                        own[0] == ceil_div(queries, block_queries) &&
                        own[2] <= KeyLists::kMaxListed / block_keys,
                    "bad sizes"))
    return call.fault();
  const size_t planes = product(batch) * own[1];
  const size_t tiles = planes * ceil_div(queries, kMapTile) * ceil_div(keys, kMapTile);
  call.require(classes->size_bytes() == tiles && bits->size_bytes() == tiles * sizeof(TileBits) &&
                   is_aligned(bits->untyped_data(), 16) && repeats->size_bytes() == sizeof(int) &&
                   (!is_given(*is_listed) || is_listed->size_bytes() == planes * keys),
               "a result has the wrong size");
  const ListMapParams params = {
      lists_in(call.operand(lists, batch, 3, {DType::kS32}), own, block_queries, block_keys, keys),
      static_cast<int>(product(batch)),
      static_cast<int>(queries),
      static_cast<int>(keys),
      static_cast<MapClass*>(classes->untyped_data()),
      static_cast<TileBits*>(bits->untyped_data()),
      static_cast<int*>(repeats->untyped_data()),
      is_given(*is_listed) ? static_cast<bool*>(is_listed->untyped_data()) : nullptr};
  return call.launch(launch_list_map, params, stream);
}

}  // namespace

JF_DEFINE_HANDLER(list_map, module_loader<Module::kLists>(),
                  bind_buffers<1, 4>()
                      .Attr<int64_t>("queries")
                      .Attr<int64_t>("keys")
                      .Attr<int64_t>("block_queries")
                      .Attr<int64_t>("block_keys"))

JF_DEFINE_ATTENTION(decode_lists, run_lists, launch_decode_lists, Module::kLists, Module::kMerge)
JF_DEFINE_ATTENTION(portable_lists, run_lists, launch_portable_lists, Module::kLists,
                    Module::kMerge)
JF_DEFINE_ATTENTION(portable_lists_backward, run_lists, launch_portable_lists_backward,
                    Module::kLists)

#ifdef JAX_FUSED_HOPPER
JF_DEFINE_ATTENTION(hopper_lists, run_lists, launch_hopper_lists, Module::kLists, Module::kMerge)
JF_DEFINE_ATTENTION(hopper_lists_backward, run_lists, launch_hopper_lists_backward, Module::kLists)
#endif

}  // namespace jax_fused
