// Sums the slabs' shares of dsinks, which backward_prepare.cu wrote, in a fixed order.
//
// A block takes one head of one call. Its warps meet in shared memory, across one block barrier.
#include "attention/common/problem.cuh"

struct Params {
  const Real* shares;   // (calls, examples, heads, slabs)
  SinkElement* dsinks;  // (calls, heads)
  int examples, heads, slabs;
};

struct Shared {
  Real sums[kThreads / 32];
};
static_assert(sizeof(Shared) <= kSharedBytes);

extern "C" __global__ void __launch_bounds__(kThreads)
    attention_sinks_finish(const __grid_constant__ Params params) {
  const u32 call = blockIdx.x / params.heads, head = blockIdx.x % params.heads,
            slabs = params.slabs;
  Real sum = 0;
  for (u32 i = threadIdx.x; i < params.examples * slabs; i += kThreads) {
    sum += params.shares[((call * params.examples + i / slabs) * params.heads + head) * slabs +
                         i % slabs];
  }
  Shared& shared = shared_memory<Shared>();
  sum = warp_sum(sum);
  if (lane_index() == 0) shared.sums[threadIdx.x / 32] = sum;
  __syncthreads();
  sum = warp_sum(lane_index() < kThreads / 32 ? shared.sums[lane_index()] : 0);
  if (threadIdx.x == 0) params.dsinks[blockIdx.x] = from_float<SinkElement>(sum);
}
