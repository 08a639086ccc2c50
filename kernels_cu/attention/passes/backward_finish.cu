// Last step of the backward pass: scales the float32 sums of dQ and rounds them into place.
//
// A warp takes a slab of 16 queries, which it reads back as the fragment that was added there.
// There are no barriers.
#include "attention/common/gradients.cuh"

struct Params {
  Problem problem;
  Workspace workspace;
  Tensor dq;
  int examples;
};

extern "C" __global__ void __launch_bounds__(kThreads)
    attention_backward_finish(const __grid_constant__ Params params) {
  const Problem& problem = params.problem;
  const WarpSlab own(problem, params.workspace);
  if (own.example >= params.examples) return;
  const Work work = own.work(problem, params.workspace);
  const u32 slab = params.workspace.slab<false>(problem, work, work.head, work.row);
  if (params.workspace.progress && params.workspace.progress[slab].rounded) return;
  round_dq<kHeadDim>(params.dq, params.workspace, problem, work, slab);
}
