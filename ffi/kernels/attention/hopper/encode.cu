// Rounds the queries, keys and values to the codes of core/codes.h. A block takes a run of one
// head's tokens, and a thread eight entries of several of them.
#include "kernels/attention/core/sequence.cuh"
#include "kernels/attention/instances.cuh"
#include "kernels/common/float8.cuh"

namespace jax_fused {
namespace {

constexpr int kThreads = 256;
constexpr int kWidth = 8;                   // a thread's entries of a row
constexpr int kLanes = kCodeTile / kWidth;  // that share a query or a key
constexpr int kDown = kThreads / kLanes;    // the rows of a pass
constexpr int kPasses = kCodeTile / kDown;
constexpr float kLargestCode = 127;
// A tile's keys share a unit if the largest is at most so many times the smallest.
constexpr float kMostRatio = 3;

using Entries = Pack<float, kWidth>;

// A block's rows.
struct Run {
  Sequence sequence;
  int head;
  int key_head;
  int slot;
  int first;  // among its batch entry's rows
  int count;
};

struct Runs {
  Divisor heads;
  Divisor group;
  Divisor slots;

  template <bool kOfQueries>
  JF_DEVICE Run at(const AttentionInputs& inputs, int batch) const {
    const int head = heads.take_remainder(batch), slot = slots.take_remainder(batch);
    int tile = slot;
    const Sequence own =
        locate(inputs, kOfQueries ? inputs.queries : inputs.keys, kCodeTile, batch, tile);
    return {own,
            head,
            group.quotient(head),
            slot,
            (kOfQueries ? own.queries : own.keys).start + tile * kCodeTile,
            (kOfQueries ? own.band.rows : own.band.columns) - tile * kCodeTile};
  }
};

// Eight columns of a run's rows. What lies beyond the run or the head counts as zeros.
template <typename T>
struct Columns {
  Pack<T, kWidth> rows[kPasses];

  template <typename RowOf>
  JF_DEVICE Columns(const HeadsOperand& array, int size, const Run& run, int column, RowOf row_of) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int64_t row =
          array.layout.row(array.batch(run.sequence.batch), run.first + row_of(pass), run.head);
      if (row_of(pass) < run.count && column < size)
        rows[pass].load(static_cast<const T*>(array.data) + row * size + column);
    }
  }

  JF_DEVICE float at(int pass, int i) const { return rows[pass].template as<float>(i); }
};

JF_DEVICE Entries statistics(const QuantizedParams& params, const float* array, int size,
                             const Run& run, int column, bool inverts = false) {
  Entries own;
  if (column >= size) return own;
  const int64_t row = statistics_row(params.inputs, run.sequence, run.key_head);
  own.load(array + row * size + column);
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    if (inverts) own.set(i, reciprocal(own.get(i)));
  }
  return own;
}

// Of the row that some lanes share. It is NaN if an entry isn't finite, and so are the row's
// scores.
template <typename EntryAt>
JF_DEVICE float largest_of_row(EntryAt entry_at) {
  float largest = 0;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) largest = larger_or_nan(largest, fabsf(entry_at(i)));
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2)
    largest = larger_or_nan(largest, __shfl_xor_sync(~0u, largest, step));
  // Smaller rows than these have no reciprocal, and count as zeros.
  return largest < 1e-35f ? 0 : fmaf(largest, 0, largest);
}

template <typename EntryAt>
JF_DEVICE uint2 eight_codes(EntryAt entry_at, float largest) {
  // The sum's last byte is the nearest integer.
  constexpr float kRounder = 0x1.8p23f;
  const float factor = largest > 0 ? kLargestCode * reciprocal(largest) : 0;
  const auto code = [&](int i) { return __float_as_uint(fmaf(entry_at(i), factor, kRounder)); };
  const auto two = [&](int i) { return __byte_perm(code(i), code(i + 1), 0x40); };
  return {__byte_perm(two(0), two(2), 0x5410), __byte_perm(two(4), two(6), 0x5410)};
}

JF_DEVICE int own_column() { return threadIdx.x % kLanes * kWidth; }
JF_DEVICE int own_row(int pass) { return threadIdx.x / kLanes + pass * kDown; }

template <typename T>
__global__ void __launch_bounds__(kThreads)
    encode_queries(const __grid_constant__ QuantizedParams params, const Runs runs) {
  const AttentionInputs& in = params.inputs;
  const Run run = runs.at<true>(in, blockIdx.x);
  if (run.count <= 0) return;
  const int size = in.shape.head_size, column = own_column(), tokens = in.shape.queries;
  const Columns<T> queries(in.query, size, run, column, own_row);
  const Entries means = statistics(params, params.key_means, size, run, column);
  const Entries balances = statistics(params, params.balances, size, run, column);
  const float scale = entry_of<float>(in.scale, run.sequence.batch) * kLog2E;
  const int64_t plane = int64_t{run.sequence.batch} * in.shape.heads + run.head;
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const auto entry_at = [&](int i) { return queries.at(pass, i) * (balances.get(i) * scale); };
    const float largest = largest_of_row(entry_at);
    float offset = 0;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) offset = fmaf(queries.at(pass, i), means.get(i), offset);
#pragma unroll
    for (int step = 1; step < kLanes; step *= 2) offset += __shfl_xor_sync(~0u, offset, step);
    if (own_row(pass) >= run.count || column >= params.code_size) continue;
    const int token = run.first + own_row(pass);
    *reinterpret_cast<uint2*>(params.query_codes + (plane * tokens + token) * params.code_size +
                              column) = eight_codes(entry_at, largest);
    if (column > 0) continue;
    float* const factors = params.query_factors + plane * params.kQueryPlanes * tokens + token;
    factors[0] = largest * (1 / kLargestCode);
    factors[tokens] = offset * scale;
  }
}

// For a whole block: the largest of the rows' sizes if they are alike, or else 0.
JF_DEVICE float shared_size(const float (&sizes)[kPasses]) {
  // As integers, these floats keep their order, with NaN at the top. Zero less one wraps to there.
  __shared__ uint32_t of_warps[2][kThreads / kWarpSize];
  uint32_t most = 0, least = ~0u;
#pragma unroll
  for (const float size : sizes)
    most = greater(most, __float_as_uint(size)), least = lesser(least, __float_as_uint(size) - 1);
  of_warps[0][threadIdx.x / kWarpSize] = __reduce_max_sync(~0u, most);
  of_warps[1][threadIdx.x / kWarpSize] = __reduce_min_sync(~0u, least);
  __syncthreads();
  const int warp = threadIdx.x % (kThreads / kWarpSize);
  const float largest = __uint_as_float(__reduce_max_sync(~0u, of_warps[0][warp]));
  const float smallest = __uint_as_float(__reduce_min_sync(~0u, of_warps[1][warp]) + 1);
  return largest <= kMostRatio * smallest ? largest : 0;
}

template <typename T>
JF_DEVICE void encode_keys(const QuantizedParams& params, const Run& run, KeyCodes& codes) {
  const int size = params.inputs.shape.head_size, column = own_column();
  const Columns<T> keys(params.inputs.key, size, run, column, own_row);
  const Entries means = statistics(params, params.key_means, size, run, column);
  const Entries factors = statistics(params, params.balances, size, run, column, true);
  const auto entries_of = [&](int pass) {
    return [&, pass](int i) {
      return own_row(pass) < run.count ? (keys.at(pass, i) - means.get(i)) * factors.get(i) : 0;
    };
  };
  float sizes[kPasses];
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) sizes[pass] = largest_of_row(entries_of(pass));
  const float shared = shared_size(sizes);
  if (threadIdx.x == 0) codes.shared_unit = shared * (1 / kLargestCode);
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const float largest = shared > 0 ? shared : sizes[pass];
    codes.eight_at(own_row(pass), column) = eight_codes(entries_of(pass), largest);
    if (column == 0) codes.units[place_of_key(own_row(pass))] = largest * (1 / kLargestCode);
  }
}

// Here some lanes share a channel, so that they write its row together.
template <typename T>
JF_DEVICE void encode_values(const QuantizedParams& params, const Run& run, CodeRows& codes) {
  const int size = params.inputs.shape.value_size, first = threadIdx.x / kLanes * kWidth;
  const int place = own_column();
  // This undoes `place_of_key`.
  const auto key_of = [&](int pass) {
    return place / 16 * 16 + (place % 16 + pass) / 4 * 2 + pass / 2 % 2 * 8 + pass % 2;
  };
  const Columns<T> values(params.inputs.value, size, run, first, key_of);
  const Entries means = statistics(params, params.value_means, size, run, first);
  const Entries factors = statistics(params, params.value_units, size, run, first, true);
  const float of_tile = reciprocal(unit_of_tile((run.first - run.sequence.keys.start) / kCodeTile));
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    const auto at = [&](int pass) {
      const float code = (values.at(pass, i) - means.get(i)) * (factors.get(i) * of_tile);
      // What doesn't fit spoils its rows, which are then made from the true values.
      return key_of(pass) >= run.count ? 0 : fabsf(code) <= kLargestFloat8 ? code : kNan;
    };
    codes.eight_at(first + i, place) = {four_as_float8(at(0), at(1), at(2), at(3)),
                                        four_as_float8(at(4), at(5), at(6), at(7))};
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    encode_tiles(const __grid_constant__ QuantizedParams params, const Runs runs) {
  const Run run = runs.at<false>(params.inputs, blockIdx.x / 2);
  if (run.count <= 0) return;
  const int64_t plane = int64_t{run.sequence.batch} * params.inputs.shape.key_heads + run.head;
  CodeTile& tile = params.tiles[plane * params.slots + run.slot];
  blockIdx.x % 2 == 0 ? encode_keys<T>(params, run, tile.keys)
                      : encode_values<T>(params, run, tile.values);
}

template <typename T>
cudaError_t encode(const QuantizedParams& params, cudaStream_t stream) {
  const AttentionShape& shape = params.inputs.shape;
  const int slots = count_slots(shape.queries, params.inputs.sequences, kCodeTile);
  const Runs of_queries = {Divisor(shape.heads), Divisor(shape.heads / shape.key_heads),
                           Divisor(slots)};
  const Runs of_keys = {Divisor(shape.key_heads), Divisor(1), Divisor(params.slots)};
  JF_RETURN_IF_ERROR(launch(registered<Module::kEncoding, encode_queries<T>>(),
                            {int64_t{shape.batch} * slots * shape.heads, kThreads}, stream, params,
                            of_queries));
  return launch(registered<Module::kEncoding, encode_tiles<T>>(),
                {int64_t{2} * shape.batch * params.slots * shape.key_heads, kThreads}, stream,
                params, of_keys);
}

}  // namespace

cudaError_t launch_encoding(const QuantizedParams& params, cudaStream_t stream) {
  if (params.inputs.shape.larger_size() > kCodeTile) return cudaErrorInvalidValue;
  return params.inputs.query.dtype == DType::kF16 ? encode<f16>(params, stream)
                                                  : encode<bf16>(params, stream);
}

}  // namespace jax_fused
