// Rounds the sums of features/bias_gradient.cuh into dbias. All three arrays are contiguous, and a
// thread takes one element. There are no barriers.
#include "attention/features/bias_gradient.cuh"

struct Params {
  const u8* sums;
  const u32* peaks;  // null if the sums are floats
  BiasElement* dbias;
  i64 size;
};

extern "C" __global__ void __launch_bounds__(kThreads)
    attention_bias_finish(const __grid_constant__ Params params) {
  const i64 i = i64(blockIdx.x) * kThreads + threadIdx.x;
  if (i >= params.size) return;
  const Real sum =
      params.peaks ? bias_gradient_of(reinterpret_cast<const i64*>(params.sums)[i], params.peaks[i])
                   : reinterpret_cast<const Real*>(params.sums)[i];
  params.dbias[i] = from_float<BiasElement>(sum);
}
