// Rung 2: a warp's lanes take neighbouring columns.
//
// They now all read one element of a, and one run of b, so each load touches one cache line. Every
// multiplication still costs two loads from global memory.
#include "matmul/ladder/block.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    matmul_coalesced(const __grid_constant__ Params params) {
  const Block block(params);
  const int i = threadIdx.x / kTile, j = threadIdx.x % kTile;
  if (!block.holds(i, j)) return;
  float sum = 0;
  for (int k = 0; k < block.depth; ++k) sum += to_float(block.a(i, k)) * to_float(block.b(k, j));
  block.write(i, j, sum);
}
