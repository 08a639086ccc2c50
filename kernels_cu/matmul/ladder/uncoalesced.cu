// Rung 1: a thread for each element of the result.
//
// A warp's lanes take neighbouring rows. In row-major matrices, each of its loads of a therefore
// touches 32 cache lines, and uses one element of each.
#include "matmul/ladder/block.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    matmul_uncoalesced(const __grid_constant__ Params params) {
  const Block block(params);
  const int i = threadIdx.x % kTile, j = threadIdx.x / kTile;
  if (!block.holds(i, j)) return;
  float sum = 0;
  for (int k = 0; k < block.depth; ++k) sum += to_float(block.a(i, k)) * to_float(block.b(k, j));
  block.write(i, j, sum);
}
