// A team of lanes keeps one head's weights in registers, and takes a run of that head's tokens.
//
//   forward:   n = x * rsqrt(mean(x^2) + epsilon);  y = turn(n * w)
//   backward:  g = turn back(dy);  dw += g * n;  dx = (g * w - n * mean(g * w * n)) * rsqrt(...)
//
// Neighbouring teams take neighbouring heads and then tokens, so the grid sweeps the memory in
// order.
#include "kernels/common/launch.cuh"
#include "kernels/common/loads.cuh"
#include "kernels/common/pack.cuh"
#include "kernels/common/row_reduce.cuh"
#include "kernels/norm_rope/norm_rope.h"

namespace jax_fused::norm_rope {
namespace {

constexpr int kLeastThreads = 128;

// A number for either type of arithmetic, as converting a double is slow on the device.
class Number {
 public:
  Number(double value) : wide_(value), narrow_(value) {}

  template <typename Real>
  JF_DEVICE Real as() const {
    return std::is_same_v<Real, float> ? static_cast<Real>(narrow_) : static_cast<Real>(wide_);
  }

 private:
  double wide_;
  float narrow_;
};

struct Job {
  Params params;
  int lanes;
  int turns;  // All threads take equally many, for the barriers of large heads.
  int out_members;
  Divisor own_members;
  Divisor groups;
  Divisor runs;
  // The entries between one turn's token and the next.
  int64_t x_step;
  int64_t out_step;
  int64_t angles_step;
  Number reciprocal_size;
  Number epsilon;
};

// A lane's two pieces of a head. If it turns, they hold kWidth whole pairs.
template <typename Real, int kWidth>
struct Pieces {
  Real values[2][kWidth];

  template <typename Visit>
  static JF_DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int e = 0; e < 2 * kWidth; ++e) visit(e / kWidth, e % kWidth);
  }

  JF_DEVICE void multiply(const Pieces& other) {
    for_each([&](int piece, int e) { values[piece][e] *= other.values[piece][e]; });
  }

  JF_DEVICE Real dot(const Pieces& other) const {
    Real sums[2] = {};
    for_each([&](int piece, int e) { sums[piece] += values[piece][e] * other.values[piece][e]; });
    return sums[0] + sums[1];
  }

  template <bool kInterleaved>
  JF_DEVICE void turn(const Pack<Real, kWidth>& cos, const Pack<Real, kWidth>& sin, Real sense) {
#pragma unroll
    for (int pair = 0; pair < kWidth; ++pair) {
      const auto entry = [&](int side) -> Real& {
        const int e = kInterleaved ? 2 * pair + side : side * kWidth + pair;
        return values[e / kWidth][e % kWidth];
      };
      const Real a = entry(0), b = entry(1), along = cos.get(pair), across = sense * sin.get(pair);
      entry(0) = a * along - b * across;
      entry(1) = b * along + a * across;
    }
  }
};

template <typename T, int kWidth>
class Team {
 public:
  using Real = Compute<T>;
  using Values = Pieces<Real, kWidth>;

  struct Stored {
    Pack<T, kWidth> packs[2];

    JF_DEVICE Values widened() const {
      Values wide;
      wide.for_each(
          [&](int piece, int e) { wide.values[piece][e] = packs[piece].template as<Real>(e); });
      return wide;
    }
  };

  struct Angles {
    Pack<Real, kWidth> cos, sin;
  };

  Values weights = {};

  JF_DEVICE explicit Team(const Job& job) : job_(job), params_(job.params) {
    int batch = index();
    const int member = job.own_members.take_remainder(batch);
    const int group = job.groups.take_remainder(batch);
    const int run = job.runs.take_remainder(batch);
    tokens_left_ = batch < params_.batch ? params_.tokens - run : 0;
    batch = lesser(batch, params_.batch - 1);

    const int first = threadIdx.x * kWidth;
    turns_ = first < params_.pairs;
    const bool is_apart = turns_ && !params_.is_interleaved;
    columns_[0] = is_apart ? first : 2 * first;
    columns_[1] = columns_[0] + (is_apart ? params_.pairs : kWidth);

    const auto head_in = [&](int entry, int members) {
      const int row = ((entry * params_.tokens + run) * params_.groups + group) * members + member;
      return int64_t{row} * params_.size;
    };
    const auto angles_in = [&](const BatchOperand& table) {
      const int64_t row = table.batch(batch) * params_.tokens + run;
      return static_cast<const Real*>(table.data) + row * params_.pairs + first;
    };
    x_ = static_cast<const T*>(params_.x.data) + head_in(params_.x.batch(batch), params_.members);
    out_ = static_cast<T*>(params_.out) + head_in(batch, job.out_members);
    cos_ = angles_in(params_.cos), sin_ = angles_in(params_.sin);
    if (has_norm()) load_weights(batch, group, member);
  }

  JF_DEVICE int index() const { return blockIdx.x * blockDim.y + threadIdx.y; }
  JF_DEVICE bool has_norm() const { return params_.weights[0].data != nullptr; }

  // Whether the token exists that comes so many turns from now.
  JF_DEVICE bool has_token(int ahead) const { return ahead * params_.runs < tokens_left_; }

  JF_DEVICE void advance() {
    tokens_left_ -= params_.runs;
    x_ += job_.x_step, out_ += job_.out_step, cos_ += job_.angles_step, sin_ += job_.angles_step;
  }

  JF_DEVICE Stored x(int ahead, bool is_needed = true) const {
    return load(x_ + ahead * job_.x_step, is_needed & has_token(ahead));
  }
  JF_DEVICE Stored out() const { return load(out_, has_token(0)); }
  JF_DEVICE void set_out(const Values& own) const { store(out_, own); }

  // Starts a later token's entries and gradient on their way, which takes no registers.
  JF_DEVICE void prefetch(int ahead) const {
#pragma unroll
    for (int piece = 0; piece < 2; ++piece) {
      if (!has_token(ahead) || columns_[piece] >= params_.size) continue;
      prefetch_to_l2(out_ + ahead * job_.out_step + columns_[piece]);
      if (has_norm()) prefetch_to_l2(x_ + ahead * job_.x_step + columns_[piece]);
    }
  }

  template <typename Out>
  JF_DEVICE void store(Out* head, const Values& own) const {
#pragma unroll
    for (int piece = 0; piece < 2; ++piece) {
      if (has_token(0) && columns_[piece] < params_.size)
        Pack<Out, kWidth>::of(own.values[piece]).store(head + columns_[piece]);
    }
  }

  JF_DEVICE Angles angles() const {
    Angles own;
    if (turns_ && has_token(0)) own.cos.load(cos_), own.sin.load(sin_);
    return own;
  }

  // `sense` is -1 to turn back.
  JF_DEVICE void turn(Values& own, const Angles& by, Real sense) const {
    if (!turns_) return;
    params_.is_interleaved ? own.template turn<true>(by.cos, by.sin, sense)
                           : own.template turn<false>(by.cos, by.sin, sense);
  }

  // Turns this lane's sums into means over the head. Every thread of the block must call it.
  template <int kCount>
  JF_DEVICE void average(Real (&sums)[kCount]) const {
    if (job_.lanes > kWarpSize) {
#pragma unroll
      for (Real& sum : sums) {
        __syncthreads();  // The last sum's slots are then free.
        sum = RowReduction<Sum<Real>>(1)({sum}).value;
      }
    } else {
#pragma unroll
      for (int step = 1; step < kWarpSize; step *= 2) {
        if (step >= job_.lanes) break;
#pragma unroll
        for (Real& sum : sums) sum += __shfl_xor_sync(~0u, sum, step);
      }
    }
#pragma unroll
    for (Real& sum : sums) sum *= job_.reciprocal_size.as<Real>();
  }

  JF_DEVICE Real factor_for(Real mean_square) const {
    return rsqrt(mean_square + job_.epsilon.as<Real>());
  }

 private:
  // What doesn't exist is zero.
  JF_DEVICE Stored load(const T* head, bool exists) const {
    Stored stored;
#pragma unroll
    for (int piece = 0; piece < 2; ++piece) {
      if (exists && columns_[piece] < params_.size)
        stored.packs[piece].load(head + columns_[piece]);
    }
    return stored;
  }

  JF_DEVICE void load_weights(int batch, int group, int member) {
    const bool is_key = member >= params_.queries;
    const BatchOperand& table = params_.weights[is_key];
    const int count = is_key ? params_.keys : params_.queries;
    int row = table.batch(batch);
    if (params_.is_by_head[is_key])
      row = (row * params_.groups + group) * count + member - is_key * params_.queries;
    const Real* const first = static_cast<const Real*>(table.data) + int64_t{row} * params_.size;
#pragma unroll
    for (int piece = 0; piece < 2; ++piece) {
      Pack<Real, kWidth> pack;
      if (columns_[piece] < params_.size) pack.load(first + columns_[piece]);
#pragma unroll
      for (int e = 0; e < kWidth; ++e) weights.values[piece][e] = pack.get(e);
    }
  }

  const Job& job_;
  const Params& params_;
  const T* x_;
  T* out_;
  const Real* cos_;
  const Real* sin_;
  int tokens_left_;
  int columns_[2];
  bool turns_;
};

template <typename T, int kWidth>
__global__ void __maxnreg__(96) forward(const __grid_constant__ Job job) {
  using Own = Team<T, kWidth>;
  using Real = typename Own::Real;
  Own team(job);
  constexpr int kAhead = 2;  // the tokens that are on their way while one is worked on
  typename Own::Stored next[kAhead + 1];
#pragma unroll
  for (int i = 0; i < kAhead; ++i) next[i] = team.x(i);
#pragma unroll 1
  for (int turn = 0; turn < job.turns; ++turn, team.advance()) {
    next[kAhead] = team.x(kAhead);
    const auto angles = team.angles();
    auto x = next[0].widened();
#pragma unroll
    for (int i = 0; i < kAhead; ++i) next[i] = next[i + 1];
    if (team.has_norm()) {
      Real mean_square[] = {x.dot(x)};
      team.average(mean_square);
      const Real factor = team.factor_for(*mean_square);
      x.for_each([&](int piece, int e) { x.values[piece][e] *= factor; });
      x.multiply(team.weights);
    }
    team.turn(x, angles, 1);
    team.set_out(x);
  }
}

// What has no gradient may be padding, whose entries and angles may be NaN.
template <typename T, int kWidth>
__global__ void __launch_bounds__(kMaxLanes) backward(const __grid_constant__ Job job) {
  using Own = Team<T, kWidth>;
  using Real = typename Own::Real;
  Own team(job);
  const Own first = team;
  typename Own::Values d_weights = {};
#pragma unroll 1
  for (int turn = 0; turn < job.turns; ++turn, team.advance()) {
    // Behind a branch, this load could start only once the gradient had come.
    const auto stored = team.x(0, team.has_norm());
    const auto angles = team.angles();
    auto gradient = team.out().widened();
    team.prefetch(1);
    bool is_zero = true;
    gradient.for_each([&](int piece, int e) { is_zero &= gradient.values[piece][e] == 0; });
    if (!is_zero) team.turn(gradient, angles, -1);
    if (team.has_norm()) {
      auto x = stored.widened(), along = gradient;
      along.multiply(x);
      Real means[] = {x.dot(x), along.dot(team.weights), Real(!is_zero)};
      team.average(means);
      if (means[2] != 0) {
        const Real factor = team.factor_for(means[0]), share = means[1] * factor * factor;
        gradient.multiply(team.weights);
        x.for_each([&](int piece, int e) {
          d_weights.values[piece][e] += along.values[piece][e] * factor;
          gradient.values[piece][e] =
              (gradient.values[piece][e] - x.values[piece][e] * share) * factor;
        });
      }
    }
    team.set_out(gradient);
  }
  if (job.params.d_weights == nullptr) return;
#pragma unroll 1
  for (int distance = job.lanes; distance < job.lanes * job.params.sharers; distance *= 2) {
    d_weights.for_each([&](int piece, int e) {
      d_weights.values[piece][e] += __shfl_xor_sync(~0u, d_weights.values[piece][e], distance);
    });
  }
  if (const int64_t sum = team.index() / job.params.sharers; team.index() % job.params.sharers == 0)
    first.store(static_cast<Real*>(job.params.d_weights) + sum * job.params.size, d_weights);
}

template <bool kBackward>
cudaError_t launch_pass(const Params& params, cudaStream_t stream) {
  cudaError_t status = cudaErrorInvalidValue;
  dispatch<f16, bf16, float, double>(params.x.dtype, [&](auto type) {
    using T = decltype(type);
    const int lanes = count_lanes(sizeof(T), params.size, params.pairs);
    if (lanes == 0 || (params.sharers > 1 && kWarpSize % (lanes * params.sharers) != 0)) return;
    const int own_members = params.queries + params.keys, teams = greater(kLeastThreads / lanes, 1);
    const int out_members = kBackward ? params.members : own_members;
    const int64_t member_step = int64_t{params.runs} * params.groups * params.size;
    const Job job = {params,
                     lanes,
                     ceil_div(params.tokens, params.runs),
                     out_members,
                     Divisor(own_members),
                     Divisor(params.groups),
                     Divisor(params.runs),
                     member_step * params.members,
                     member_step * out_members,
                     int64_t{params.runs} * params.pairs,
                     1.0 / params.size,
                     params.epsilon};
    const Grid grid = {ceil_div(params.batch * params.runs * params.groups * own_members, teams),
                       dim3(lanes, teams)};
    const auto start = [&](auto width) {
      if constexpr (width * sizeof(T) <= kVectorBytes) {
        constexpr auto kKernel = kBackward ? backward<T, width> : forward<T, width>;
        if (width == piece_width(sizeof(T), params.size, params.pairs))
          status = launch(registered<Module::kNormRope, kKernel>(), grid, stream, job);
      }
    };
    start(std::integral_constant<int, 8>());
    start(std::integral_constant<int, 4>());
    start(std::integral_constant<int, 1>());
  });
  return status;
}

}  // namespace

cudaError_t launch_forward(const Params& params, cudaStream_t stream) {
  return launch_pass<false>(params, stream);
}

cudaError_t launch_backward(const Params& params, cudaStream_t stream) {
  return launch_pass<true>(params, stream);
}

}  // namespace jax_fused::norm_rope
