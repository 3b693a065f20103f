// The softmax of whole rows of up to about two thousand half-precision scores, with one bias or
// mask. A warp takes a row. Where a row doesn't fill its threads, the general kernel spends most of
// its instructions on finding each one's part, and is then slower than the memory.
#include "kernels/common/fragment.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/common/loads.cuh"
#include "kernels/common/pack.cuh"
#include "kernels/common/row_reduce.cuh"
#include "kernels/softmax/warp_rows.h"

namespace jax_fused {
namespace {

constexpr int kWidth = 8;  // of a chunk, which is aligned in the scores and in the weights
constexpr int kWarps = 4;
constexpr int kMostChunks = 8;   // of a lane
constexpr int kLeastKeys = 400;  // Shorter rows would leave too many lanes idle.
constexpr int kEvenKeys = 512;   // Multiples of this fill the general kernel's threads.

// A lane holds every 32nd chunk of a row, and one of the keys before the first or after the last.
template <typename T, int kChunks>
class WarpRow {
 public:
  JF_DEVICE WarpRow(const SoftmaxParams& params, const Row<int>& row)
      : params_(params), row_(row), keys_(params.shape.keys), start_(int64_t{row.index} * keys_) {
    const int lane = threadIdx.x, before = -start_ & (kWidth - 1);
    chunks_ = (keys_ - before) / kWidth;
    first_ = before + lane * kWidth;
    odd_key_ = lane < before ? lane : chunks_ * kWidth + lane;
  }

  // `later` is a row to bring into the L2 cache.
  JF_DEVICE void load(int later) {
    const T* const scores = static_cast<const T*>(params_.scores.data) + start_;
    Pack<T, kWidth> chunks[kChunks];
    for_own_chunks([&](int k, int key) { chunks[k].load(scores + key); });
    const T odd = odd_key_ < keys_ ? scores[odd_key_] : T{};
    // There are too few registers to load the table too, and too few warps to hide its latency.
    with_table([&](const auto* entries, auto) {
      for_own_chunks([&](int, int key) { prefetch_to_l1(entries + key); });
    });
    const T* const later_scores = scores + int64_t{later - row_.index} * keys_;
    for_own_chunks([&](int, int key) { prefetch_to_l2(later_scores + key); });
    const float scale = __ldg(static_cast<const float*>(params_.scale.data) + in(params_.scale));
    odd_ = odd_key_ < keys_ ? scale * convert<float>(odd) : -kInfinity<float>;
#pragma unroll
    for (int k = 0; k < kChunks; ++k) {
#pragma unroll
      for (int e = 0; e < kWidth; ++e)
        z_[k][e] = has_chunk(k) ? scale * chunks[k].template as<float>(e) : -kInfinity<float>;
    }
  }

  JF_DEVICE void apply_table() {
    with_table([&](const auto* entries, auto combine) { apply(entries, combine); });
  }

  JF_DEVICE ExpSum<float> exponentiate() {
    const float row_max = fold([](float a, float b) { return fmaxf(a, b); });
    const float base = exponent_base(row_max);
    odd_ = exponential(odd_ - base);
    for_live_chunks([&](int k) {
#pragma unroll
      for (float& z : z_[k]) z = exponential(z - base);
    });
    return {row_max, fold([](float a, float b) { return a + b; })};
  }

  JF_DEVICE void store_scaled(float factor) {
    for_own_chunks([&](int k, int key) {
#pragma unroll
      for (float& z : z_[k]) z *= factor;
      Pack<T, kWidth>::of(z_[k]).store(weights() + key);
    });
    if (odd_key_ < keys_) weights()[odd_key_] = convert<T>(odd_ * factor);
  }

  // A NaN logit spoils its row, but not the zeros of the hidden keys.
  JF_DEVICE void store_spoiled() const {
#pragma unroll 1
    for (int key = threadIdx.x; key < keys_; key += kWarpSize) {
      float logit = std::numeric_limits<float>::quiet_NaN();
      with_table([&](const auto* entries, auto combine) { logit = combine(logit, entries[key]); });
      weights()[key] = convert<T>(logit == logit ? 0 : logit);
    }
  }

 private:
  JF_DEVICE T* weights() const { return static_cast<T*>(params_.weights) + start_; }
  JF_DEVICE bool has_chunk(int k) const { return k * kWarpSize + threadIdx.x < chunks_; }
  JF_DEVICE int in(const RowsOperand& operand) const {
    return operand.rows == 1 ? 0 : operand.row(row_.batch, row_.head, row_.query);
  }

  template <typename Visit>
  JF_DEVICE void for_own_chunks(Visit visit) const {
#pragma unroll
    for (int k = 0; k < kChunks; ++k) {
      if (has_chunk(k)) visit(k, first_ + k * kWarpSize * kWidth);
    }
  }

  // Those that any lane has.
  template <typename Visit>
  JF_DEVICE void for_live_chunks(Visit visit) const {
#pragma unroll
    for (int k = 0; k < kChunks; ++k) {
      if (k * kWarpSize < chunks_) visit(k);
    }
  }

  template <typename Combine>
  JF_DEVICE float fold(Combine combine) const {
    float all[2] = {odd_, z_[0][0]};
    for_live_chunks([&](int k) {
#pragma unroll
      for (int e = k == 0; e < kWidth; ++e) all[e % 2] = combine(all[e % 2], z_[k][e]);
    });
    return across_lanes(combine(all[0], all[1]), kWarpSize, combine);
  }

  // Calls visit(entries, combine) with the table's row. combine(logit, entry) applies an entry.
  template <typename Visit>
  JF_DEVICE void with_table(Visit visit) const {
    const RowsOperand& table = params_.tables[0];
    const auto entries = [&](auto type) {
      return static_cast<const decltype(type)*>(table.data) + int64_t{in(table)} * keys_;
    };
    if (params_.biases > 0) {
      dispatch<T, float>(table.dtype, [&](auto type) {
        visit(entries(type), [](float z, auto entry) {
          const float bias = convert<float>(entry);
          return bias_hides(bias) ? -kInfinity<float> : z + bias;
        });
      });
    } else {
      dispatch<bool, float>(table.dtype, [&](auto type) {
        visit(entries(type),
              [](float z, auto mask) { return mask_hides(mask) ? -kInfinity<float> : z; });
      });
    }
  }

  template <typename Element, typename Combine>
  JF_DEVICE void apply(const Element* entries, Combine combine) {
    using Chunk = Pack<Element, kWidth>;
    using Value = std::conditional_t<kIsHalf<Element>, float, Element>;
    constexpr int kAtOnce = sizeof(Element) > 2 ? 2 : 3;
    const bool is_aligned = Chunk::can_access(entries + first_);
    const Element odd = odd_key_ < keys_ ? entries[odd_key_] : Element{};
#pragma unroll
    for (int from = 0; from < kChunks; from += kAtOnce) {
      Chunk chunks[kAtOnce];
      const auto for_these = [&](auto visit) {
        for_own_chunks([&](int k, int key) {
          if (from <= k && k < from + kAtOnce) visit(chunks[k - from], k, key);
        });
      };
      if (is_aligned) {
        for_these([&](Chunk& chunk, int, int key) { chunk.load(entries + key); });
      } else {
        for_these([&](Chunk& chunk, int, int key) { chunk.load_unaligned(entries + key); });
      }
      for_these([&](const Chunk& chunk, int k, int) {
#pragma unroll
        for (int e = 0; e < kWidth; ++e) z_[k][e] = combine(z_[k][e], chunk.template as<Value>(e));
      });
    }
    odd_ = combine(odd_, odd);
  }

  const SoftmaxParams& params_;
  const Row<int> row_;
  const int keys_;
  const int64_t start_;
  int chunks_;  // of the whole row
  int first_;   // the key at which this lane's first chunk starts
  int odd_key_;
  float odd_;
  float z_[kChunks][kWidth];
};

// As few as do without spills, for more rows in flight.
constexpr int registers_for(int chunks) {
#if __CUDA_ARCH__ >= 1000
  return chunks * 2 * kWidth + 48;
#elif __CUDA_ARCH__ >= 900
  return chunks * kWidth + 40;
#else
  return chunks * kWidth + 56;
#endif
}

template <typename T, int kChunks>
__global__ void __maxnreg__(registers_for(kChunks))
    softmax_by_warps(const __grid_constant__ SoftmaxParams params,
                     const __grid_constant__ RowPlan plan) {
  const int turn = blockIdx.x * kWarps + uniform(threadIdx.y);
  if (turn >= plan.rows) return;
  const Row<int> row = plan.row(turn);
  WarpRow<T, kChunks> own(params, row);
  own.load(plan.row<int>(lesser<int>(turn + plan.prefetch_rows, plan.rows - 1)).index);
  own.apply_table();
  const ExpSum<float> sum = own.exponentiate();
  if (params.lse != nullptr && threadIdx.x == 0)
    static_cast<float*>(params.lse)[row.index] = sum.row_max + log(sum.row_sum);
  if (sum.row_sum != sum.row_sum) return own.store_spoiled();
  own.store_scaled(sum.row_sum == 0 ? 0 : reciprocal(sum.row_sum));
}

}  // namespace

bool warps_take_rows(const SoftmaxParams& params) {
  const RowsOperand& table = params.tables[0];
  const DType own = params.scores.dtype, usual = params.biases > 0 ? own : DType::kBool;
  const bool reads_table = params.biases + params.masks == 1 && table.key_stride != 0 &&
                           (table.dtype == usual || table.dtype == DType::kF32);
  const int64_t keys = params.shape.keys, rows = params.shape.rows();
  const bool suits_length =
      kLeastKeys <= keys && keys / kWidth <= kMostChunks * kWarpSize && keys % kEvenKeys != 0;
  return (own == DType::kF16 || own == DType::kBF16) && reads_table && suits_length &&
         rows <= INT32_MAX / 2 && params.scores.rows == rows && params.scores.key_stride != 0 &&
         params.positions.data == nullptr && params.slopes.data == nullptr &&
         is_aligned(params.scores.data, kVectorBytes) && is_aligned(params.weights, kVectorBytes);
}

cudaError_t launch_softmax_by_warps(const SoftmaxParams& params, const RowPlan& plan,
                                    cudaStream_t stream) {
  cudaError_t status = cudaErrorInvalidValue;
  dispatch<f16, bf16>(params.scores.dtype, [&](auto type) {
    using T = decltype(type);
    const int chunks = ceil_div(plan.keys / kWidth, kWarpSize);
    const auto kernel = chunks <= 3   ? registered<Module::kSoftmax, softmax_by_warps<T, 3>>()
                        : chunks <= 5 ? registered<Module::kSoftmax, softmax_by_warps<T, 5>>()
                        : chunks <= 6
                            ? registered<Module::kSoftmax, softmax_by_warps<T, 6>>()
                            : registered<Module::kSoftmax, softmax_by_warps<T, kMostChunks>>();
    status = launch(kernel, {ceil_div(plan.rows, kWarps), dim3(kWarpSize, kWarps)}, stream, params,
                    plan);
  });
  return status;
}

}  // namespace jax_fused
