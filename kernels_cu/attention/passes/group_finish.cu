// Rounds the sums of group_sums.cuh into dK or dV. Both arrays are contiguous, and a row of sums
// has kWidth columns. A warp takes 16 rows. There are no barriers.
#include "attention/common/problem.cuh"
#include "tile/fours.cuh"

constexpr int kWidth = PLANNED;  // kHeadDim for dK, or kValueDim for dV

struct Params {
  const float4* sums;
  Element* gradient;
  i64 rows;
  int columns;
};

extern "C" __global__ void __launch_bounds__(kThreads)
    attention_group_finish(const __grid_constant__ Params params) {
  const i64 first = (i64(blockIdx.x) * kThreads + threadIdx.x) / 32 * kSlabRows;
  float sums[kWidth / 2];
  UNROLL for (int half = 0; half < 2; ++half) {
    const i64 row = min(first + slab_row(half), params.rows - 1);
    load_fours(params.sums + row * (kWidth / 4), sums, half);
  }
  UNROLL for (int half = 0; half < 2; ++half) {
    const i64 row = first + slab_row(half);
    store_row(params.gradient + row * params.columns, row < params.rows ? params.columns : 0, sums,
              half);
  }
}
