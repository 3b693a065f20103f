// A block is one warpgroup, which loads for itself and takes 64 queries past their keys:
//
//   S = Q K^T;  P = online softmax of S;  O = O * correction + P V
//
// The persistent kernel takes about a microsecond to start and to finish a tile, and its two
// warpgroups can't keep the exponentials going when heads are small. This one has few options and
// no scheduler, so it starts sooner. Up to four blocks share a multiprocessor, and hide their
// waits.
#include "kernels/attention/hopper/describe_rows.cuh"
#include "kernels/attention/hopper/row_sum_columns.cuh"
#include "kernels/attention/instances.cuh"
#include "kernels/attention/rows/head_rows.cuh"

namespace jax_fused::hopper {

constexpr int kStages = 2;
constexpr int kSmallHead = 64;
constexpr int kNarrowHead = 48, kNarrowestHead = 32;

struct LightJob {
  sm90::TensorMap query;
  sm90::TensorMap key;
  sm90::TensorMap value;
  Divisor group;
  AttentionParams params;
};

// The products take kColumns, which may be only a part of a small head's tiles. Sequences that have
// lengths are padded or packed.
template <typename Types, int kColumns, Remainder kRemainder, bool kHasLengths>
class LightForward {
 public:
  static constexpr int kSize = greater(kColumns, kSmallHead);

  using T = typename Types::Product;
  using Traits = LightTraits<HeadSizes<kSize, kSize>>;
  using Plain = BuiltinPolicy<Features::kNone>;
  using Rows = HeadRows<Types, Traits, Plain, LightJob, false, kRemainder>;
  using Job = typename Rows::Job;

  static constexpr bool kKeepsRemainder = kRemainder == Remainder::kAlways;
  static constexpr bool kIsNarrow = kColumns < kSize;
  // Only a head of one whole slab has the row sums in its output's product. Others take a second.
  static constexpr bool kHasRowSumColumns = kKeepsRemainder && kColumns == kSmallHead;
  static constexpr bool kHasSecondProduct = kKeepsRemainder && !kHasRowSumColumns;
  static constexpr int kKeys = Traits::kKeys;
  static constexpr int kBlocks = kSize > kSmallHead                               ? 2
                                 : kColumns == kNarrowestHead && !kKeepsRemainder ? 5
                                                                                  : 4;

  using Keys = sm90::SharedTile<T, kKeys, kSize>;

  struct Shared {
    sm90::SharedTile<T, kGroupRows, kSize> query;
    Keys keys[kStages];
    Keys values[kStages];
    Quarters<T, kHasRowSumColumns ? kKeys : kRowSumColumns> quarters;
    sm90::Mbarrier has_query;
    sm90::Mbarrier has_keys[kStages];
    sm90::Mbarrier has_values[kStages];
  };

  // The TMA is slow to fill rows up with zeros, above all if they are no multiple of 32 bytes. So
  // it loads just a narrow head's own columns, and `clear_margins` writes the zeros once.
  static JF_HOST_DEVICE constexpr int box_row_bytes(int size) {
    return kIsNarrow ? size * sizeof(T) : sm90::kSlabRowBytes;
  }

  // The last queries see the most keys, so they come first.
  JF_DEVICE explicit LightForward(const Job& job)
      : job_(job),
        shared_(shared_storage<Shared>()),
        warp_(uniform(threadIdx.x / kWarpSize)),
        first_((gridDim.x - 1 - blockIdx.x) * kGroupRows),
        head_(blockIdx.y),
        batch_(blockIdx.z) {}

  JF_DEVICE void run() {
    __builtin_assume(inputs().slopes.data == nullptr);
    const bool is_packed = kHasLengths && inputs().sequences > 0;
    if (is_packed) {
      int slot = first_ / kGroupRows;
      sequence_ = locate(inputs(), inputs().queries, kGroupRows, batch_, slot);
      first_ = slot * kGroupRows;
      if (first_ >= sequence_.queries.size) return;
    }
    start_loading();
    const float scale = entry_of<float>(inputs().scale, batch_);
    if (!is_packed) sequence_ = padded_sequence<!kHasLengths, false>(inputs(), batch_);
    const Band& band = sequence_.band;
    const Plain policy(job_);
    constants_ = policy.describe<Pass::kForward>(sequence_, head_, scale);
    // The next sequence's queries must be hidden, or they would sway how this one's are rounded.
    const Span inner = is_packed && first_ + kGroupRows > band.rows
                           ? Span{}
                           : policy.inner_keys(constants_, sequence_, first_, kGroupRows);
    const int steps = band.seen_by_any(first_, kGroupRows).tiles(kKeys).end;
    const float factor = policy.logits.factor(constants_.logits);
    bool speculates = false;
    OnlineSoftmax<T> softmax;
    softmax.clear();
    sm90::Accumulator<kColumns + kHasRowSumColumns * kRowSumColumns> output = {};
    sm90::Accumulator<kRowSumColumns> row_sums = {};
    if constexpr (kIsNarrow) clear_margins();
    if constexpr (kKeepsRemainder) shared_.quarters.fill(threadIdx.x, sm90::kWarpgroupSize);
    __syncthreads();
    if (warp_ == 3 && steps > 1 && sm90::elect_one()) load_keys(1);
    shared_.has_query.wait(0);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const sm90::Cursor<kStages> at = {static_cast<uint32_t>(step)};
      sm90::Accumulator<kKeys> scores;
      shared_.has_keys[at.stage()].wait(at.parity());
      sm90::start_product<kColumns>(scores, shared_.query.rows_from(0),
                                    shared_.keys[at.stage()].rows_from(0));
      sm90::finish_products<0>(scores, output);
      if (kHasSecondProduct) row_sums.pin();
      if (step + 1 < steps) {
        __syncthreads();
        if (warp_ == 1 && step + 2 < steps && sm90::elect_one()) load_keys(step + 2);
        if (warp_ == 2 && sm90::elect_one()) load_values(step + 1);
      }
      policy.finish_logits(scores, constants_, {sequence_, head_, first_, step * kKeys}, kVisible,
                           !inner.holds(step * kKeys, kKeys));
      sm90::Rounded<T, kKeys> weights;
      const auto correction = policy.weigh(softmax, scores, factor, weights, speculates);
      if (correction.is_needed && step > 0) {
        correction.apply(output);
        if (kHasSecondProduct) correction.apply(row_sums);
      }
      if (step == 0) speculates = policy.should_speculate(softmax, factor, false);
      shared_.has_values[at.stage()].wait(at.parity());
      if (kHasLengths && (step + 1) * kKeys > band.columns)
        clear_padding(shared_.values[at.stage()], band.columns - step * kKeys);
      if (kHasSecondProduct)
        sm90::start_product(row_sums, weights, shared_.quarters.rows_from(0), true);
      sm90::start_product(output, weights, values_of(at.stage()), true);
    }
    if (steps == 0) {
      // Shared memory must outlive the first loads.
      shared_.has_keys[0].wait(0);
      shared_.has_values[0].wait(0);
    }
    if constexpr (kHasRowSumColumns) {
      sm90::finish_products<0>(output);
      auto without_row_sums = take_row_sums<kColumns>(softmax, output);
      write(softmax, without_row_sums);
    } else {
      if (kHasSecondProduct) {
        sm90::finish_products<0>(row_sums, output);
        softmax.add_rounded({row_sums.at(0, 0), row_sums.at(1, 0)});
      }
      write(softmax, output);
    }
  }

 private:
  JF_DEVICE const AttentionInputs& inputs() const { return job_.params.inputs; }

  // Each warp sets up the barriers of its own loads, and need wait for no other. No window is
  // closed on the left, so the first keys are known before the queries' position is.
  JF_DEVICE void start_loading() const {
    if (warp_ < 3 && sm90::elect_one()) {
      sm90::Mbarrier* const own = warp_ == 0   ? &shared_.has_query
                                  : warp_ == 1 ? shared_.has_keys
                                               : shared_.has_values;
      own[0].init(1);
      if (warp_ > 0) own[1].init(1);
      sm90::Mbarrier::publish_inits();
      if (warp_ == 0) load_queries();
      if (warp_ == 1) load_keys(0);
      if (warp_ == 2) load_values(0);
    }
    __syncwarp();
  }

  // The scores sum over the columns between a head's end and kColumns too. The values' need no
  // zeros, as they reach only columns of the output that are never stored.
  JF_DEVICE void clear_margins() const {
    static_assert(kKeys == kGroupRows && kStages * kKeys == sm90::kWarpgroupSize);
    constexpr int kPiece = kVectorBytes / sizeof(T);
    const int row = threadIdx.x % kKeys, stage = threadIdx.x / kKeys;
#pragma unroll 1
    for (int piece = inputs().shape.head_size / kPiece; piece < kColumns / kPiece; ++piece) {
      const int swizzled = piece ^ row % 8;
      reinterpret_cast<uint4*>(shared_.keys[stage].slabs[0][row])[swizzled] = {};
      if (stage == 0) reinterpret_cast<uint4*>(shared_.query.slabs[0][row])[swizzled] = {};
    }
    sm90::fence_shared_proxies();
  }

  // Values beyond a length may be NaN, which a weight of zero would not stop.
  static JF_DEVICE void clear_padding(Keys& values, int live_rows) {
    constexpr int kPieces = sm90::kSlabRowBytes / kVectorBytes;
#pragma unroll 1
    for (int i = live_rows * kPieces + threadIdx.x; i < kKeys * kPieces;
         i += sm90::kWarpgroupSize) {
#pragma unroll
      for (auto& slab : values.slabs) reinterpret_cast<uint4*>(slab)[i] = {};
    }
    sm90::fence_shared_proxies();
    __syncthreads();
  }

  // The quarters are the second slab of each stage.
  JF_DEVICE auto values_of(int stage) const {
    const auto values = shared_.values[stage].columns_from(0);
    return kHasRowSumColumns ? values.skipping_slabs(kStages - 1 - stage) : values;
  }

  JF_DEVICE void load_queries() const {
    load(shared_.query, job_.query, sequence_.queries.start + first_,
         inputs().query.layout.slot(head_), inputs().shape.head_size, shared_.has_query);
  }

  JF_DEVICE void load_keys(int step) const {
    load(shared_.keys[step % kStages], job_.key, sequence_.keys.start + step * kKeys,
         job_.group.quotient(head_), inputs().shape.head_size, shared_.has_keys[step % kStages]);
  }

  JF_DEVICE void load_values(int step) const {
    load(shared_.values[step % kStages], job_.value, sequence_.keys.start + step * kKeys,
         job_.group.quotient(head_), inputs().shape.value_size, shared_.has_values[step % kStages]);
  }

  template <typename Tile>
  JF_DEVICE void load(Tile& tile, const CUtensorMap& map, int row, int head, int size,
                      sm90::Mbarrier& barrier) const {
    barrier.arrive_expecting(Tile::kBytes / sm90::kSlabRowBytes * box_row_bytes(size));
#pragma unroll
    for (int slab = 0; slab < Tile::kSlabs; ++slab)
      sm90::load_box(tile.slabs[slab], map, {slab * sm90::kSlabColumns, row, head, batch_},
                     barrier);
  }

  // The rows' factors are found while the last product runs.
  JF_DEVICE void write(const OnlineSoftmax<T>& softmax, sm90::Accumulator<kColumns>& output) const {
    const auto tile = Rows::whole(constants_, sequence_, head_, job_.group.quotient(head_), first_,
                                  -kInfinity<float>);
    const RowFactors factors =
        Rows::template finish<sm90::Accumulator<kColumns>>(job_, tile, 0, 0, softmax);
    sm90::finish_products<0>(output);
    Rows::Epilogue::store(job_.params, output, factors, Rows::output_of(job_, tile, 0));
    if (is_spoilt(checksum(softmax, output, kIsNarrow ? inputs().shape.value_size : kColumns)))
      redo_rows<Rows, 4>(job_, tile, 0, 0, kColumns);
  }

  const Job& job_;
  Shared& shared_;
  const int warp_;
  int first_;  // of the block's queries, within their sequence
  const int head_;
  const int batch_;
  Sequence sequence_ = {};
  Plain::Head constants_;
};

template <typename Kernel>
__global__ void __launch_bounds__(sm90::kWarpgroupSize, Kernel::kBlocks)
    light_forward(const __grid_constant__ typename Kernel::Job job) {
  Kernel(job).run();
}

namespace {

template <typename T, int kColumns, Remainder kRemainder, bool kHasLengths = false>
cudaError_t launch_kernel(const AttentionParams& params, cudaStream_t stream) {
  using Kernel = LightForward<ElementTypes<T>, kColumns, kRemainder, kHasLengths>;
  constexpr int kKeys = Kernel::kKeys;
  const AttentionInputs& in = params.inputs;
  const auto [batch, queries, keys, heads, key_heads, head_size, value_size] = in.shape;
  typename Kernel::Job job;
  const auto describe = [](CUtensorMap& map, const HeadsOperand& array, const ArrayShape& shape,
                           int rows) {
    return describe_array(map, array, shape, {rows, Kernel::box_row_bytes(shape.size)});
  };
  JF_RETURN_IF_ERROR(describe(job.query, in.query, {batch, queries, heads, head_size}, kGroupRows));
  JF_RETURN_IF_ERROR(describe(job.key, in.key, {batch, keys, key_heads, head_size}, kKeys));
  JF_RETURN_IF_ERROR(describe(job.value, in.value, {batch, keys, key_heads, value_size}, kKeys));
  job.group = Divisor(heads / key_heads);
  job.params = params;
  constexpr int kBytes = sizeof(typename Kernel::Shared);
  Grid grid = {count_slots(queries, in.sequences, kGroupRows), sm90::kWarpgroupSize, 1, kBytes};
  grid.rows = heads;
  grid.planes = batch;
  return launch(registered<Module::kLightForward, light_forward<Kernel>, kBytes>(), grid, stream,
                job);
}

template <typename T, int kColumns>
cudaError_t launch_typed(const AttentionParams& params, cudaStream_t stream) {
  if (!params.inputs.is_banded()) {
    return params.output_remainder
               ? launch_kernel<T, kColumns, Remainder::kAlways, true>(params, stream)
               : launch_kernel<T, kColumns, Remainder::kNever, true>(params, stream);
  }
  return params.output_remainder ? launch_kernel<T, kColumns, Remainder::kAlways>(params, stream)
                                 : launch_kernel<T, kColumns, Remainder::kNever>(params, stream);
}

bool takes(const AttentionParams& params) {
  const AttentionInputs& in = params.inputs;
  const AttentionShape& shape = in.shape;
  const auto is_whole = [&](const BatchOperand& array) {
    return array.batch.run.value() == shape.batch;
  };
  const bool is_plain = !in.pages.tables.data && in.features() == Features::kNone &&
                        !in.only_long && !in.has_map() && in.window.left == Window::kOpen &&
                        in.sinks.data == nullptr && params.splits == 1;
  return is_plain && is_whole(in.query) && is_whole(in.key) && is_whole(in.value);
}

}  // namespace
}  // namespace jax_fused::hopper

cudaError_t jax_fused::launch_light_forward(const AttentionParams& params, const RuleKernel* rule,
                                            cudaStream_t stream) {
  using namespace hopper;
  if (rule != nullptr || !takes(params)) return cudaErrorInvalidValue;
  return with_type_and_sizes<MoreSizes::kNone, f16, bf16>(
      params.inputs, [&](auto type, auto sizes) {
        using T = decltype(type);
        const int size = params.inputs.shape.larger_size();
        if (size <= kNarrowestHead) return launch_typed<T, kNarrowestHead>(params, stream);
        if (size <= kNarrowHead) return launch_typed<T, kNarrowHead>(params, stream);
        return launch_typed<T, decltype(sizes)::kHeadSize>(params, stream);
      });
}
