#include "handlers/buffers.h"
#include "kernels/attention/launchers.h"

namespace jax_fused {
namespace {

ffi::Error tile_map(cudaStream_t stream, Buffer mask, Result classes, Result bits) {
  Call call("tile_map");
  const Dims plane = call.trailing(mask, 2);
  const int64_t planes = product(call.leading(mask, 2));
  const size_t tiles = planes * ceil_div(plane[0], kMapTile) * ceil_div(plane[1], kMapTile);
  call.require(greater(plane[0], plane[1]) <= INT32_MAX - kMapTile, "the mask is too large");
  call.require(classes->size_bytes() == tiles && bits->size_bytes() == tiles * sizeof(TileBits),
               "the results don't match the mask");
  const TileMapParams params = {
      mask.untyped_data(),
      call.dtype(mask, {DType::kBool, DType::kF16, DType::kBF16, DType::kF32}),
      planes,
      static_cast<int>(plane[0]),
      static_cast<int>(plane[1]),
      static_cast<MapClass*>(classes->untyped_data()),
      static_cast<TileBits*>(bits->untyped_data())};
  return call.launch(launch_tile_map, params, stream);
}

}  // namespace

JF_DEFINE_HANDLER(tile_map, module_loader<Module::kTileMap>(), bind_buffers<1, 2>())

}  // namespace jax_fused
