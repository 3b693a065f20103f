// A block's row of threads takes one token of one pool. Each thread finds the token's place for
// itself, while its first piece is on its way.
#include "kernels/append/append.h"
#include "kernels/attention/core/sequence.cuh"
#include "kernels/common/float8.cuh"
#include "kernels/common/launch.cuh"

namespace jax_fused::append {
namespace {

constexpr int kThreads = 128;
constexpr int kWidth = 8;  // of a piece, if a head is whole pieces

struct Job {
  Params params;
  Divisor tokens;
  Divisor sequence_tokens;  // without `starts`
  Divisor page_size;
  Divisor sizes[kMaxPools];
};

// Among the pages of all batch entries and layers. The page is negative for a token with no place.
struct Place {
  int64_t page;
  int slot;
};

// For a whole warp.
JF_DEVICE Place find_place(const Job& job, int batch, int token) {
  const Params& params = job.params;
  const auto of_sequence = [&](const BatchOperand& array, int sequence) {
    return __ldg(entries_of<int>(array, batch, params.sequences) + sequence);
  };
  const int layer = params.layer.data ? entry_of<int>(params.layer, batch) : 0;
  int sequence = token, index, count;
  if (params.starts.data != nullptr) {
    const int* starts = entries_of<int>(params.starts, batch, params.sequences + 2);
    sequence =
        search(params.sequences, [&](int own) { return own == 0 || __ldg(starts + own) <= token; });
    index = token - __ldg(starts + sequence);
    count = __ldg(starts + sequence + 1) - __ldg(starts + sequence);
  } else {
    index = job.sequence_tokens.take_remainder(sequence);
    count = job.sequence_tokens.value<int>();
    if (params.new_lengths.data)
      count = clamped(of_sequence(params.new_lengths, sequence), 0, count);
  }
  if (index < 0 || index >= count || layer < 0 || layer >= params.layers) return {-1};
  int entry = greater(of_sequence(params.lengths, sequence), 0) - (count - index);
  if (entry < 0) return {-1};
  const int slot = job.page_size.take_remainder(entry);
  if (entry >= params.width) return {-1};
  const int64_t table = int64_t{params.tables.batch(batch)} * params.sequences + sequence;
  const int page =
      __ldg(static_cast<const int*>(params.tables.data) + table * params.width + entry);
  if (page < 0 || page >= params.pages) return {-1};
  return {(int64_t{batch} * params.layers + layer) * params.pages + page, slot};
}

// Rounds to nearest, ties to even. It is NaN or has a magnitude of at most 448.
JF_DEVICE uint8_t to_float8(float x) {
  const uint32_t sign = __float_as_uint(x) >> 24 & 0x80;
  if (x != x) return 0x7f;
  // The sum has the unit of the last place that float8 has: three bits down, and at least 2^-9.
  const uint32_t exponent = greater(__float_as_uint(x) >> 23 & 0xff, 121u);
  const uint32_t units = __float_as_uint(fabsf(x) + __uint_as_float((exponent + 20) << 23)) & 0xff;
  return sign | (((exponent - 121) << 3) + units);
}

template <int kCount>
struct Piece {
  float values[kCount];

  JF_DEVICE void load(const void* array, DType dtype, int64_t index) {
    dispatch<f16, bf16, float, uint8_t>(dtype == DType::kF8E4M3 ? DType::kU8 : dtype,
                                        [&](auto type) {
                                          using T = decltype(type);
                                          Pack<T, kCount> pack;
                                          pack.load(static_cast<const T*>(array) + index);
#pragma unroll
                                          for (int e = 0; e < kCount; ++e) {
                                            if constexpr (sizeof(T) == 1) {
                                              values[e] = float8_pair<false>(pack.get(e)).x;
                                            } else {
                                              values[e] = pack.template as<float>(e);
                                            }
                                          }
                                        });
  }

  // What was finite saturates. An infinity stays one, or becomes NaN in float8.
  JF_DEVICE void store(void* array, DType dtype, int64_t index, bool is_scaled, float scale) {
    const float most = dtype == DType::kF8E4M3 ? kLargestFloat8
                       : dtype == DType::kF16  ? 65504
                       : dtype == DType::kBF16 ? 0x1.fep127f
                                               : 0x1.fffffep127f;
#pragma unroll
    for (float& x : values) {
      const bool is_infinite = fabsf(x) == kInfinity<float>;
      // A head of zeros that is measured on the device gets a scale of 0, and mustn't become NaN.
      if (is_scaled && (x != 0 || scale != 0)) x = __fdiv_rn(x, scale);
      if (is_infinite && dtype == DType::kF8E4M3) x = kNan;
      if (!is_infinite && fabsf(x) > most) x = copysignf(most, x);
    }
    if (dtype == DType::kF8E4M3) {
      Pack<uint8_t, kCount> pack;
#pragma unroll
      for (int e = 0; e < kCount; ++e) pack.set(e, to_float8(values[e]));
      return pack.store(static_cast<uint8_t*>(array) + index);
    }
    dispatch<f16, bf16, float>(dtype, [&](auto type) {
      Pack<decltype(type), kCount>::of(values).store(static_cast<decltype(type)*>(array) + index);
    });
  }
};

template <int kCount>
JF_DEVICE void write_token(const Job& job, const Pool& pool, int batch, int token) {
  const int entries = pool.heads * pool.size;
  const int64_t first = (int64_t{pool.rows.batch(batch)} * job.params.tokens + token) * entries;
  Piece<kCount> piece;
  int entry = threadIdx.x * kCount;
  if (entry < entries) piece.load(pool.rows.data, pool.rows.dtype, first + entry);
  const Place place = find_place(job, batch, token);
#pragma unroll 1
  while (place.page >= 0 && entry < entries) {
    int head = entry;
    const int column = job.sizes[blockIdx.y].take_remainder(head);
    const bool is_scaled = pool.scale.data != nullptr;
    const int64_t of_scale =
        int64_t{token} * pool.scale_token_stride + head * pool.scale_head_stride;
    const float scale =
        is_scaled ? __ldg(entries_of<float>(pool.scale, batch, pool.scale_entries) + of_scale) : 1;
    const int64_t row = pool.layout.row<int64_t>(place.page, place.slot, head);
    piece.store(pool.pages, pool.dtype, row * pool.size + column, is_scaled, scale);
    if ((entry += blockDim.x * kCount) < entries)
      piece.load(pool.rows.data, pool.rows.dtype, first + entry);
  }
}

__global__ void __launch_bounds__(kThreads) append(const __grid_constant__ Job job) {
  const Pool& pool = job.params.pools[blockIdx.y];
  int batch = blockIdx.x * blockDim.y + threadIdx.y;
  const int token = job.tokens.take_remainder(batch);
  if (batch >= job.params.batch) return;
  pool.size % kWidth == 0 ? write_token<kWidth>(job, pool, batch, token)
                          : write_token<1>(job, pool, batch, token);
}

}  // namespace

cudaError_t launch_append(const Params& params, cudaStream_t stream) {
  Job job = {params, Divisor(params.tokens), Divisor(greater(params.tokens / params.sequences, 1)),
             Divisor(params.page_size)};
  int lanes = kWarpSize;
  for (int i = 0; i < params.count; ++i) {
    const Pool& pool = params.pools[i];
    job.sizes[i] = Divisor(pool.size);
    while (lanes < kThreads && lanes * kWidth < pool.heads * pool.size) lanes *= 2;
  }
  Grid grid = {ceil_div(int64_t{params.batch} * params.tokens, kThreads / lanes),
               dim3(lanes, kThreads / lanes)};
  grid.rows = params.count;
  return launch(registered<Module::kAppend, append>(), grid, stream, job);
}

}  // namespace jax_fused::append
