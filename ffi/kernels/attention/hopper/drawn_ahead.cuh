// Dropout's bits for the forward pass, drawn by the producer's spare warps. The consumers have no
// time for it: their softmax is the critical path.
#pragma once

#include "kernels/attention/dropout.cuh"
#include "kernels/attention/hopper/persistent.cuh"
#include "kernels/sm90/pipeline.cuh"
#include "kernels/sm90/tile.cuh"

namespace jax_fused {

template <int kKeys>
class DrawnAhead {
  static constexpr int kStages = 4;

 public:
  using Place = sm90::Cursor<kStages>;
  using Kept = KeptEntries<kKeys, false>;

  JF_DEVICE void init() {
    pipeline_.init(kConsumerWarps);
    for (sm90::Mbarrier& drawn : drawn_) drawn.init(kSpareWarps * kWarpSize);
  }

  // For the loading warp. A negative query ends the drawing.
  JF_DEVICE void request(Place& at, const DrawSource& source, int query, int key) {
    pipeline_.wait_empty(at);
    if (sm90::elect_one()) {
      requests_[at.stage()] = {source, query, key};
      pipeline_.expect(at, 0);
    }
    at.advance();
  }

  // For the spare warps, which take the parts of the consumers' warps in turn.
  JF_DEVICE void serve(const Dropout& dropout, int warp) {
    for (Place at;; at.advance()) {
      pipeline_.wait_full(at);
      const Request request = requests_[at.stage()];
      if (request.query < 0) return;
#pragma unroll 1
      for (; warp < kConsumerWarps; warp += kSpareWarps) {
        kept_[at.stage()][warp * kWarpSize + lane_index()] = Kept::draw(
            dropout, request.source, request.query + warp * kWarpRows, request.key);
      }
      warp -= kConsumerWarps;
      drawn_[at.stage()].arrive();
    }
  }

  // For the consumers.
  JF_DEVICE Kept take(Place at) {
    drawn_[at.stage()].wait(at.parity());
    const Kept kept = kept_[at.stage()][thread_index() - sm90::kWarpgroupSize];
    pipeline_.release(at);
    return kept;
  }

 private:
  struct Request {
    DrawSource source;
    int query;
    int key;
  };

  Kept kept_[kStages][kConsumerWarps * kWarpSize];
  Request requests_[kStages];
  sm90::Pipeline<kStages, sm90::Readers::kLanes> pipeline_;
  sm90::Mbarrier drawn_[kStages];
};

}  // namespace jax_fused
