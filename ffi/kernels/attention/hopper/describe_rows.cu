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

}  // namespace

cudaError_t describe_rows(HeadRows& rows, const BatchOperand& array, int length, int heads,
                          int size, int tile_rows) {
  static const auto encode = find_encoder();
  if (encode == nullptr) return cudaErrorSymbolNotFound;
  if (!is_aligned(array.data, kVectorBytes)) return cudaErrorMisalignedAddress;
  rows.batch = array.batch;
  rows.rows = length;
  rows.slabs = ceil_div(size, sm90::kSlabColumns);
  const uint64_t head_bytes = 2 * size, row_bytes = heads * head_bytes;
  const uint64_t slides = array.batch.run.value() * length + 1;
  const cuuint64_t sizes[] = {cuuint64_t(size), cuuint64_t(length), cuuint64_t(heads), slides};
  const cuuint64_t strides[] = {row_bytes, head_bytes, row_bytes};
  const cuuint32_t box[] = {sm90::kSlabColumns, cuuint32_t(tile_rows), 1, 1},
                   steps[] = {1, 1, 1, 1};
  // Both row axes count a sequence's length, so the origin lies one whole sequence early.
  void* origin =
      reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(array.data) - length * row_bytes);
  const CUresult status =
      encode(&rows.map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, origin, sizes, strides, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return status == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

}  // namespace jax_fused::hopper
