// Launches a main kernel between the plan and the finish.
#pragma once

#include "kernels/attention/instances.cuh"
#include "kernels/attention/work/step_items.cuh"

namespace jax_fused::serving {

// Fills in all of `work`, and starts the plan. `tiling` needs no `partial_rows` yet.
cudaError_t launch_plan(const Params& params, const RuleKernel* rule, Tiling tiling, Work& work,
                        cudaStream_t stream);

cudaError_t launch_finish(const Work& work, cudaStream_t stream);

// `work` comes with whatever the main kernel's job has beyond a Work.
template <Module kModule, template <typename, typename, typename> class Main, typename Types,
          typename Traits, typename Job>
cudaError_t launch_all(const Params& params, const RuleKernel* rule, cudaStream_t stream,
                       Job work) {
  using Kernel = Main<Types, Traits, BuiltinPolicy<Features::kInference>>;
  int multiprocessors;
  JF_RETURN_IF_ERROR(count_multiprocessors(&multiprocessors));
  const Tiling tiling = {Traits::kQueries, Traits::kKeys,
                         Traits::kResidentBlocks * multiprocessors};
  JF_RETURN_IF_ERROR(launch_plan(params, rule, tiling, work, stream));
  const auto kernel = MainKernel::built_in<kModule, Kernel, run_block<Kernel>>();
  JF_RETURN_IF_ERROR(kernel.launch(rule, tiling.blocks, Kernel::kWarps * kWarpSize, stream, work));
  return launch_finish(work, stream);
}

}  // namespace jax_fused::serving
