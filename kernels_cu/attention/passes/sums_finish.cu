// Rounds the sums of common/sums.cuh into a gradient. All three arrays are contiguous, and a thread
// takes kEach elements. There are no barriers.
#include "attention/common/sums.cuh"

using Gradient = PLANNED;

struct Params {
  const u8* sums;
  const u32* peaks;  // null if the sums are floats
  Gradient* gradient;
  i64 size;
  int copies;  // of the floats, one after another
};

constexpr int kEach = 4;  // as in planning/sums.py

extern "C" __global__ void __launch_bounds__(kThreads)
    attention_sums_finish(const __grid_constant__ Params params) {
  const i64 first = i64(blockIdx.x) * kEach * kThreads + threadIdx.x;
  Real sums[kEach];
  UNROLL for (int n = 0; n < kEach; ++n) {
    const i64 i = min(first + n * kThreads, params.size - 1);
    const Real* floats = reinterpret_cast<const Real*>(params.sums) + i;
    sums[n] = params.peaks ? sum_of(reinterpret_cast<const i64*>(params.sums)[i], params.peaks[i])
                           : *floats;
    for (int copy = 1; copy < params.copies; ++copy) sums[n] += floats[copy * params.size];
  }
  UNROLL for (int n = 0; n < kEach; ++n) {
    if (first + n * kThreads < params.size)
      params.gradient[first + n * kThreads] = from_float<Gradient>(sums[n]);
  }
}
