#include "kernels/append/append.h"

#include "handlers/buffers.h"

namespace jax_fused {
namespace {

constexpr size_t kPlaces = 5;  // the buffers that say where the tokens go
constexpr int64_t kMaxCount = 1 << 30;

// `pages` is [*batch, layers, pages, page_size, K, H], or has its heads before its slots.
append::Pool read_pool(Call& call, const append::Params& params, const Buffer& pages,
                       const Buffer& rows, const Buffer& scale, Dims batch, bool is_heads_first) {
  const DTypes types = {DType::kF16, DType::kBF16, DType::kF32, DType::kF8E4M3};
  const Dims own = call.trailing(pages, 5), of_rows = call.trailing(rows, 3);
  const int64_t heads = own[3 - is_heads_first], size = own[4];
  call.require(is_given(pages) && call.leading(pages, 5) == batch && own[0] == params.layers &&
                   own[1] == params.pages && own[2 + is_heads_first] == params.page_size &&
                   product(own.last(3)) <= kMaxCount,
               "the pools differ");
  call.require(of_rows[0] == params.tokens && of_rows[1] == heads && of_rows[2] == size,
               "the rows don't match their pool");
  call.require(is_aligned(pages.untyped_data(), 16) && is_aligned(rows.untyped_data(), 16),
               "a buffer is not aligned to 16 bytes");
  if (call.has_fault()) return {};
  append::Pool pool = {
      pages.untyped_data(),
      call.dtype(pages, types),
      (is_heads_first ? RowLayout::heads_first : RowLayout::tokens_first)(params.page_size, heads),
      static_cast<int>(heads),
      static_cast<int>(size),
      call.operand(rows, batch, 3, types)};
  if (!is_given(scale)) return pool;
  const Dims each = call.trailing(scale, 2);
  call.require((each[0] == 1 || each[0] == params.tokens) && (each[1] == 1 || each[1] == heads) &&
                   product(each) <= INT32_MAX,
               "a scale doesn't broadcast");
  pool.scale = call.operand(scale, batch, 2, {DType::kF32});
  pool.scale_entries = product(each);
  pool.scale_token_stride = each[0] == 1 ? 0 : each[1];
  pool.scale_head_stride = each[1] != 1;
  return pool;
}

// The operands are the pools, then the rows and the scale of each, then the buffers of
// append::Params in its order.
ffi::Error append_pages(cudaStream_t stream, ffi::RemainingArgs operands,
                        ffi::RemainingRets results, int64_t heads_first) {
  Call call("append_pages");
  const size_t count = results.size();
  std::vector<Buffer> given;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (const auto buffer = operands.get<Buffer>(i); buffer.has_value()) given.push_back(*buffer);
  }
  if (!call.require(0 < count && count <= append::kMaxPools && given.size() == 3 * count + kPlaces,
                    "the number of buffers is wrong"))
    return call.fault();
  const Buffer* const places = &given[3 * count];
  const Dims batch = call.leading(given[0], 5), pool = call.trailing(given[0], 5),
             tables = call.trailing(places[0], 2);
  const int64_t tokens = call.trailing(given[count], 3)[0], page_size = pool[heads_first ? 3 : 2];
  if (!call.require(is_given(places[0]) && is_given(places[1]) && is_given(given[0]) &&
                        tokens > 0 &&
                        greater(greater(product(batch) * tokens, product(pool.first(2))),
                                greater(greater(tables[0], tables[1]), page_size)) <= kMaxCount &&
                        (is_given(places[3]) || tokens % tables[0] == 0),
                    "bad sizes"))
    return call.fault();
  const auto narrow = [](int64_t size) { return static_cast<int>(size); };
  const auto vector = [&](const Buffer& buffer, int64_t length) {
    call.require(!is_given(buffer) || call.trailing(buffer, 1)[0] == length,
                 "a buffer has the wrong shape");
    return call.operand(buffer, batch, 1, {DType::kS32});
  };
  append::Params params = {narrow(product(batch)),
                           narrow(tables[0]),
                           narrow(tokens),
                           narrow(pool[0]),
                           narrow(pool[1]),
                           narrow(page_size),
                           narrow(tables[1]),
                           call.operand(places[0], batch, 2, {DType::kS32}),
                           vector(places[1], tables[0]),
                           vector(places[2], tables[0]),
                           vector(places[3], tables[0] + 2),
                           call.operand(places[4], batch, 0, {DType::kS32}),
                           narrow(count),
                           {}};
  for (size_t i = 0; i < count; ++i) {
    auto result = results.get<Buffer>(i);
    call.require(result.has_value() && (*result)->untyped_data() == given[i].untyped_data(),
                 "a pool must alias its result");
    params.pools[i] = read_pool(call, params, given[i], given[count + 2 * i],
                                given[count + 2 * i + 1], batch, heads_first != 0);
  }
  return call.launch(append::launch_append, params, stream);
}

}  // namespace

JF_DEFINE_HANDLER(append_pages, module_loader<Module::kAppend>(),
                  ffi::Ffi::Bind()
                      .Ctx<ffi::PlatformStream<cudaStream_t>>()
                      .RemainingArgs()
                      .RemainingRets()
                      .Attr<int64_t>("heads_first"))

}  // namespace jax_fused
