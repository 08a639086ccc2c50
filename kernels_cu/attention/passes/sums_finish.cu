// Rounds the sums of common/sums.cuh into a gradient. All three arrays are contiguous, and a thread
// takes one element. There are no barriers.
#include "attention/common/sums.cuh"

using Gradient = PLANNED;

struct Params {
  const u8* sums;
  const u32* peaks;  // null if the sums are floats
  Gradient* gradient;
  i64 size;
  int copies;  // of the floats, one after another
};

extern "C" __global__ void __launch_bounds__(kThreads)
    attention_sums_finish(const __grid_constant__ Params params) {
  const i64 i = i64(blockIdx.x) * kThreads + threadIdx.x;
  if (i >= params.size) return;
  const Real* floats = reinterpret_cast<const Real*>(params.sums) + i;
  Real sum = params.peaks ? sum_of(reinterpret_cast<const i64*>(params.sums)[i], params.peaks[i])
                          : *floats;
  for (int copy = 1; copy < params.copies; ++copy) sum += floats[copy * params.size];
  params.gradient[i] = from_float<Gradient>(sum);
}
