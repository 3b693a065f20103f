// Decodes one token over a short cache, with no option but lengths, a window and sinks.
//
// Such a kernel takes as long as its instructions take to be fetched, and decode.cuh has far
// more of them on its way. Here each warp finds its own keys, 16 at a time. All that it loads is
// visible, so no row has to be made again.
#include "kernels/attention/core/epilogue.cuh"
#include "kernels/attention/instances.cuh"
#include "kernels/attention/keys/key_place.cuh"
#include "kernels/common/loads.cuh"
#include "kernels/reduce/merged.cuh"
#include "kernels/sm90/cluster.cuh"
#include "kernels/sm90/mbarrier.cuh"

namespace jax_fused::portable {

struct LightDecodeJob {
  AttentionParams params;
  Divisor splits;
  int group;
};

template <typename T, int kSize>
class LightDecode {
 public:
  using Job = LightDecodeJob;

  static constexpr int kWarps = 4;  // at most
  static constexpr int kStages = 2;

  // One row's results over some of the keys.
  struct Part {
    float4 pieces[kSize / 4];
    float4 lse;  // a SplitLse, in a size that one instruction sends
  };

  struct Stage {
    sm80::SharedTile<T, kWarpRows, kSize> key;
    sm80::SharedTile<T, kWarpRows, kSize> value;
  };

  union OfWarp {
    Stage stages[kStages];
    Part parts[kLightDecodeRows];
  };

  // The blocks of a cluster take the rows in turn. Each receives all parts of its own.
  struct Shared {
    Part received[kLightDecodeRows + kMostClusteredSplits - 2];
    sm90::Mbarrier have_arrived;
    OfWarp warps[kWarps];
  };

  // Key heads vary fastest, as they are neighbours in memory. Only a cluster's blocks come closer.
  JF_DEVICE explicit LightDecode(const Job& job)
      : job_(job),
        shared_(shared_storage<Shared>()),
        warp_(uniform(threadIdx.x / kWarpSize)),
        split_(job.params.is_clustered ? blockIdx.x : blockIdx.y),
        head_(job.params.is_clustered ? blockIdx.y : blockIdx.x),
        batch_(blockIdx.z) {}

  JF_DEVICE void run() {
    __builtin_assume(inputs().sequences == 0 && inputs().slopes.data == nullptr);
    const int lane = lane_index(), warps = blockDim.x / kWarpSize;
    const int first = (split_ * warps + warp_) * kWarpRows;
    const int stride = job_.params.splits * warps * kWarpRows;
    const Sequence start = {batch_};
    KeySource keys = KeySource::of<Cache::kEither>(inputs(), start, head_, {});
    // The first page's id and the queries come while the length does.
    if (const int entry = inputs().pages.size.quotient(first); entry < inputs().pages.width)
      prefetch_to_l1(keys.table + entry);
    sm80::HeldRows<T, kSize> query;
    query.template load<1>(
        query_source<T>(inputs(), start, head_ * job_.group + lane, 0, lane < job_.group));
    const float factor = entry_of<float>(inputs().scale, batch_) * kLog2E;
    const Band band = is_paged<Cache::kEither>(inputs())
                          ? paged_sequence(inputs(), batch_, 0).band
                          : padded_sequence<false, false>(inputs(), batch_).band;
    if (is_clustered()) open_cluster();
    keys.seen = band.seen_by_any(0, 1);
    softmax_.clear();
    bool misses_pages = false;
    int key = keys.seen.begin + first;
    const int begin = key;
    Place place(inputs(), keys, key + lane % kWarpRows);
    // The first turns only load. A prologue would be a second copy of that code to fetch.
#pragma unroll 1
    for (int at = 0, oldest; (oldest = key - kStages * stride) < keys.seen.end; at ^= 1) {
      static_assert(kStages == 2);
      Stage& stage = shared_.warps[warp_].stages[at];
      if (oldest >= begin) take_step(query, stage, factor, keys.seen.end - oldest);
      if (key < keys.seen.end) {
        misses_pages |= place.is_missing(inputs());
        gather<kWarpRows>(stage.key, 0).start(place.template rows<false>(inputs(), keys));
        gather<kWarpRows>(stage.value, 0).start(place.template rows<true>(inputs(), keys));
      }
      sm80::commit_copies();
      key += stride;
      place = {inputs(), keys, key + lane % kWarpRows};
    }
    if (__any_sync(~0u, misses_pages)) softmax_.spoil(0);
    share(band.rows > 0 && first == 0);
    __syncthreads();
    merge(warps);
  }

 private:
  using Place = KeyPlace<T, Cache::kEither>;
  using Piece = Merged<float, 4>;

  JF_DEVICE const AttentionInputs& inputs() const { return job_.params.inputs; }

  JF_DEVICE bool is_clustered() const {
#if __CUDA_ARCH__ >= 900
    return job_.params.is_clustered;
#else
    return false;
#endif
  }

  // Only each thread's first row is in use. So many keys of the stage are `live`, or more.
  JF_DEVICE void take_step(const sm80::HeldRows<T, kSize>& query, Stage& stage, float factor,
                           int live) {
    sm80::wait_copies<kStages - 1>();
    __syncwarp();
    Sums<kWarpRows> scores = {};
    sm80::add_product<T, kSize>(&scores, query.left(), stage.key.right_rows(0));
    scores.for_each([&](float& score, int r, int c) {
      score = r > 0 ? 0 : scores.column(c) < live ? __fmul_rn(score, factor) : -kInfinity<float>;
    });
    const Correction correction = softmax_.template absorb<false, false>(scores, 1, 0);
    if (correction.is_needed) {
      output_.for_each([&](float& sum, int r, int) { sum *= r > 0 ? 1 : correction.factors[0]; });
    }
    softmax_.add_rounded(sm80::row_sums<T, kWarpRows>(sm80::rounded<T>(&scores)));
    sm80::add_product<T, kWarpRows>(&output_, sm80::rounded<T>(&scores),
                                    stage.value.right_columns(0));
    __syncwarp();
  }

  JF_DEVICE void share(bool has_sinks) const {
    const int row = output_.row(0), head = head_ * job_.group + lesser(row, job_.group - 1);
    const float sink = has_sinks ? sink_of(inputs(), batch_, head) : -kInfinity<float>;
    SplitLse lse;
    softmax_.finish(0, sink, true, lse);
    const float factor = softmax_.exact_factor(0, sink);
    Part& part = shared_.warps[warp_].parts[row];
    if (lane_index() % 4 == 0) part.lse = {lse.row_max, lse.log_sum};
    float2* const pairs = reinterpret_cast<float2*>(part.pieces) + lane_index() % 4;
#pragma unroll
    for (int c = 0; c < output_.kPerRow; c += 2)
      pairs[2 * c] = {output_.at(0, c) * factor, output_.at(0, c + 1) * factor};
  }

  // First the warps' parts, and then with the same code those of the cluster's blocks.
  JF_DEVICE void merge(int warps) const {
    const int splits = job_.params.splits, size = inputs().shape.value_size;
#pragma unroll 1
    for (int round = 0; round <= is_clustered(); ++round) {
      const bool sends = round < is_clustered();
      if (sends) wait_for_cluster();
      const int first_row = round > 0 ? split_ : 0, rows_apart = round > 0 ? splits : 1;
      const int parts = round > 0 ? splits : warps;
      const int bytes_apart = round > 0 ? sizeof(Part) : sizeof(OfWarp);
#pragma unroll 1
      for (uint32_t own = threadIdx.x;; own += blockDim.x) {
        const int piece = own % (kSize / 4), row = first_row + own / (kSize / 4) * rows_apart;
        if (row >= job_.group) break;
        if (round > 0) wait_for_parts();
        const Part* part = (round > 0 ? shared_.received : shared_.warps->parts) + row - first_row;
        Piece merged(1);
#pragma unroll 2
        for (int i = 0; i < parts; ++i) {
          const float4 x = part->pieces[piece];
          merged.add(part->lse.x, fast_exp2(part->lse.y), {x.x, x.y, x.z, x.w});
          part = reinterpret_cast<const Part*>(reinterpret_cast<const char*>(part) + bytes_apart);
        }
        if (sends) {
          send(merged, row, piece);
        } else if (4 * piece < size) {
          store(merged, row, 4 * piece);
        }
      }
    }
  }

  JF_DEVICE void store(const Piece& merged, int member, int column) const {
    const AttentionParams& params = job_.params;
    const int entry = is_clustered() ? batch_ : batch_ * params.splits + split_;
    const int row = inputs().result_row(entry, 0, head_ * job_.group + member);
    merged.template store<T>(params.output, params.output_remainder,
                             int64_t{row} * inputs().shape.value_size + column);
    if (column == 0) write_lse(params, row, merged.split_lse());
  }

#if __CUDA_ARCH__ >= 900
  JF_DEVICE void open_cluster() const {
    if (threadIdx.x == 0) {
      const int splits = job_.params.splits;
      const int rows = job_.splits.quotient(job_.group - split_ + splits - 1);
      shared_.have_arrived.init(1);
      shared_.have_arrived.arrive_expecting(rows * splits * sizeof(Part));
      sm90::Mbarrier::publish_inits();
    }
    sm90::announce_start_in_cluster();
  }

  static JF_DEVICE void wait_for_cluster() { sm90::wait_for_cluster(); }
  JF_DEVICE void wait_for_parts() const { shared_.have_arrived.wait(0); }

  JF_DEVICE void send(const Piece& merged, int row, int piece) const {
    int turn = row;
    const int block = job_.splits.take_remainder(turn);
    Part& part = shared_.received[row - block + split_];
    float4 entries;
    merged.template store<float>(&entries, nullptr, 0);
    shared_.have_arrived.send(entries, &part.pieces[piece], block);
    const SplitLse lse = merged.split_lse();
    if (piece == 0) shared_.have_arrived.send(float4{lse.row_max, lse.log_sum}, &part.lse, block);
  }
#else
  JF_DEVICE void open_cluster() const {}
  static JF_DEVICE void wait_for_cluster() {}
  JF_DEVICE void wait_for_parts() const {}
  JF_DEVICE void send(const Piece&, int, int) const {}
#endif

  const Job& job_;
  Shared& shared_;
  const int warp_;
  const int split_;
  const int head_;
  const int batch_;
  OnlineSoftmax<T> softmax_;
  Sums<kSize> output_ = {};
};

namespace {

template <typename T, int kSize>
cudaError_t launch_sized(const AttentionParams& params, cudaStream_t stream) {
  using Kernel = LightDecode<T, kSize>;
  const AttentionShape& shape = params.inputs.shape;
  // With few keys a block has fewer warps, and more blocks hide each other's waits.
  const int64_t steps =
      ceil_div(params.inputs.window.most_keys_seen(shape.keys), params.splits * kWarpRows);
  const int warps = clamped<int64_t>(steps / Kernel::kStages, 1, Kernel::kWarps);
  constexpr int kBytes = sizeof(typename Kernel::Shared);
  const int unused_bytes = (Kernel::kWarps - warps) * sizeof(typename Kernel::OfWarp);
  Grid grid = {params.is_clustered ? params.splits : shape.key_heads, dim3(warps * kWarpSize),
               params.is_clustered ? params.splits : 1, kBytes - unused_bytes};
  grid.rows = params.is_clustered ? shape.key_heads : params.splits;
  grid.planes = shape.batch;
  const LightDecodeJob job = {params, Divisor(params.splits), shape.heads / shape.key_heads};
  return launch(registered<Module::kDecode, run_block<Kernel>, kBytes>(), grid, stream, job);
}

bool takes(const AttentionInputs& in) {
  const AttentionShape& shape = in.shape;
  return shape.queries == 1 && shape.heads <= kLightDecodeRows * shape.key_heads &&
         shape.larger_size() <= kLightDecodeSize && in.features() == Features::kNone &&
         !in.has_map() && !in.options.has_mask_rule && !in.options.has_score_rule;
}

}  // namespace
}  // namespace jax_fused::portable

cudaError_t jax_fused::launch_light_decode(const AttentionParams& params, cudaStream_t stream) {
  using namespace portable;
  cudaError_t status = cudaErrorInvalidValue;
  if (!takes(params.inputs)) return status;
  dispatch<f16, bf16>(params.inputs.query.dtype, [&](auto type) {
    using T = decltype(type);
    status = params.inputs.shape.larger_size() <= kLightDecodeSize / 2
                 ? launch_sized<T, kLightDecodeSize / 2>(params, stream)
                 : launch_sized<T, kLightDecodeSize>(params, stream);
  });
  return status;
}
