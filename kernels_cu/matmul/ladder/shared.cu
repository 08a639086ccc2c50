// Rung 3: the block copies tiles of a and b to shared memory, and multiplies from there.
//
// Each element loaded from global memory now serves kTile multiplications. Every multiplication
// still costs two loads from shared memory.
//
// Two barriers a step: one after the tiles are copied, and one before they are overwritten.
#include "matmul/ladder/block.cuh"

struct alignas(16) Shared {
  float a[kTile][kTile], b[kTile][kTile];
};
static_assert(sizeof(Shared) == kSharedBytes);

extern "C" __global__ void __launch_bounds__(kThreads)
    matmul_shared(const __grid_constant__ Params params) {
  const Block block(params);
  Shared& shared = shared_memory<Shared>();
  const int i = threadIdx.x / kTile, j = threadIdx.x % kTile;
  float sum = 0;
  for (int first = 0; first < block.depth; first += kTile) {
    shared.a[i][j] = to_float(block.a(i, first + j));
    shared.b[i][j] = to_float(block.b(first + i, j));
    __syncthreads();
    UNROLL for (int k = 0; k < kTile; ++k) sum += shared.a[i][k] * shared.b[k][j];
    __syncthreads();
  }
  block.write(i, j, sum);
}
