#include <cudaTypedefs.h>

#include "kernels/attention/hopper/describe_rows.cuh"

namespace jax_fused::hopper {
namespace {

// Found at run time, so that the module imports on a machine with no driver.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

// Boxes have rows of up to 128 bytes, which land swizzled.
template <int kRank>
cudaError_t encode(CUtensorMap& map, CUtensorMapDataType type, const void* origin,
                   const cuuint64_t (&sizes)[kRank], const cuuint64_t (&strides)[kRank - 1],
                   const cuuint32_t (&box)[kRank]) {
  static const auto encoder = find_encoder();
  if (encoder == nullptr) return cudaErrorSymbolNotFound;
  if (!is_aligned(origin, kVectorBytes)) return cudaErrorMisalignedAddress;
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  const CUresult status =
      encoder(&map, type, kRank, const_cast<void*>(origin), sizes, strides, box, steps,
              CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
              CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return status == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t encode(CUtensorMap& map, CUtensorMapDataType type, const void* origin,
                   const cuuint64_t (&sizes)[4], const cuuint64_t (&strides)[3],
                   cuuint32_t box_columns, cuuint32_t box_rows) {
  return encode<4>(map, type, origin, sizes, strides, {box_columns, box_rows, 1, 1});
}

cuuint64_t count_slots(const RowLayout& layout, int heads) { return layout.slot(heads - 1) + 1; }

}  // namespace

cudaError_t describe_boxes(TmaBoxes& rows, const BatchOperand& array, const Boxes& boxes, int heads,
                           int size) {
  rows.batch = array.batch;
  rows.slabs = ceil_div(size, sm90::kSlabColumns);
  rows.boxes = boxes;
  const auto length = [&](int axis) -> cuuint64_t { return boxes.axes[axis].length; };
  const auto box = [&](int axis) -> cuuint32_t { return boxes.axes[axis].box; };
  const cuuint64_t head_bytes = 2 * size, token_bytes = heads * head_bytes;
  return encode<5>(
      rows.map, CU_TENSOR_MAP_DATA_TYPE_UINT16, array.data,
      {cuuint64_t(size), cuuint64_t(heads), length(2), length(1),
       array.batch.run.value() * length(0)},
      {head_bytes, token_bytes, length(2) * token_bytes, length(1) * length(2) * token_bytes},
      {sm90::kSlabColumns, 1, box(2), box(1), box(0)});
}

cudaError_t describe_bias(CUtensorMap& map, const BiasTable& bias) {
  const bool is_half = bias.rows.dtype != DType::kF32;
  const cuuint64_t entry_bytes = is_half ? 2 : 4, row_bytes = bias.width * entry_bytes;
  return encode(map, is_half ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32,
                bias.rows.data, {cuuint64_t(bias.width), cuuint64_t(bias.rows.rows), 1, 1},
                {row_bytes, row_bytes, row_bytes}, sm90::kSlabRowBytes / entry_bytes, kBiasTile);
}

cudaError_t describe_array(CUtensorMap& map, const HeadsOperand& array, const ArrayShape& shape,
                           Box box, int columns) {
  const RowLayout& layout = array.layout;
  const int entry_bytes = array.dtype == DType::kF8E4M3 ? 1 : 2;
  const cuuint64_t head_bytes = entry_bytes * shape.size;
  const cuuint64_t token_bytes = layout.token_rows * head_bytes;
  const cuuint64_t sizes[] = {cuuint64_t(lesser(shape.size, columns)), cuuint64_t(shape.rows),
                              count_slots(layout, shape.heads), cuuint64_t(shape.batch)};
  return encode(map,
                entry_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
                array.data, sizes,
                {token_bytes, layout.slot_rows * head_bytes, layout.entry_tokens * token_bytes},
                box.row_bytes / entry_bytes, box.rows);
}

cudaError_t describe_rows(TmaRows& rows, const HeadsOperand& array, int length, int heads, int size,
                          int tile_rows) {
  const RowLayout& layout = array.layout;
  rows.data = static_cast<const char*>(array.data);
  rows.batch = array.batch;
  rows.layout = layout;
  rows.head_bytes = 2 * size;
  rows.window = lesser(tile_rows, length);
  rows.slabs = ceil_div(size, sm90::kSlabColumns);
  const uint64_t head_bytes = rows.head_bytes, token_bytes = layout.token_rows * head_bytes;
  const uint64_t slides =
      layout.token<int64_t>(array.batch.run.value() - 1, length - rows.window) + 1;
  const cuuint64_t sizes[] = {cuuint64_t(size), cuuint64_t(rows.window), count_slots(layout, heads),
                              slides};
  return encode(rows.map, CU_TENSOR_MAP_DATA_TYPE_UINT16, array.data, sizes,
                {token_bytes, layout.slot_rows * head_bytes, token_bytes}, sm90::kSlabColumns,
                tile_rows);
}

}  // namespace jax_fused::hopper
