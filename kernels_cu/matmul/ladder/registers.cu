// Rung 4: each thread keeps 8 x 8 sums in registers.
//
// Each element loaded from shared memory now serves 8 multiplications, so the arithmetic units are
// at last the limit. A thread's columns lie 16 apart, so that a warp's loads meet no bank
// conflicts.
//
// Two barriers a step: one after the tiles are copied, and one before they are overwritten.
#include "matmul/ladder/block.cuh"

constexpr int kStep = 16, kOwn = 8, kApart = kTile / kOwn;

struct alignas(16) Shared {
  float a[kTile][kStep], b[kStep][kTile];
};
static_assert(sizeof(Shared) == kSharedBytes && kThreads == kApart * kApart);

extern "C" __global__ void __launch_bounds__(kThreads)
    matmul_registers(const __grid_constant__ Params params) {
  const Block block(params);
  Shared& shared = shared_memory<Shared>();
  const int row = threadIdx.x / kApart, column = threadIdx.x % kApart;
  float sums[kOwn][kOwn] = {};
  for (int first = 0; first < block.depth; first += kStep) {
    UNROLL for (int done = 0; done < kTile * kStep; done += kThreads) {
      const int n = done + threadIdx.x;
      shared.a[n / kStep][n % kStep] = to_float(block.a(n / kStep, first + n % kStep));
      shared.b[n / kTile][n % kTile] = to_float(block.b(first + n / kTile, n % kTile));
    }
    __syncthreads();
    UNROLL for (int k = 0; k < kStep; ++k) {
      UNROLL for (int i = 0; i < kOwn; ++i) {
        UNROLL for (int j = 0; j < kOwn; ++j) {
          sums[i][j] += shared.a[row + i * kApart][k] * shared.b[k][column + j * kApart];
        }
      }
    }
    __syncthreads();
  }
  UNROLL for (int i = 0; i < kOwn; ++i) {
    UNROLL for (int j = 0; j < kOwn; ++j) {
      block.write(row + i * kApart, column + j * kApart, sums[i][j]);
    }
  }
}
