// Rung 5: the tensor cores multiply, 16 x 8 x 16 at an instruction.
//
// Each warp keeps 16 rows of the tile as a fragment (tile/fragment.cuh). The arithmetic is now so
// fast that the block mostly waits for its loads; matmul/portable.cu starts them steps ahead.
//
// Two barriers a step: one after the tiles are copied, and one before they are overwritten.
#include "matmul/ladder/block.cuh"
#include "ptx/sm80.cuh"
#include "tile/fragment.cuh"

constexpr int kStep = 16, kPadding = 8;  // which moves each row to other banks

struct alignas(16) Shared {
  Element a[kTile][kStep + kPadding], b[kStep][kTile + kPadding];
};
static_assert(sizeof(Shared) == kSharedBytes && kThreads / 32 * kSlabRows == kTile);

extern "C" __global__ void __launch_bounds__(kThreads)
    matmul_tensor_core(const __grid_constant__ Params params) {
  const Block block(params);
  Shared& shared = shared_memory<Shared>();
  const int row = threadIdx.x / 32 * kSlabRows, line = lane_index() % 16,
            offset = lane_index() / 16 * 8;
  float sums[kTile / 2] = {};
  for (int first = 0; first < block.depth; first += kStep) {
    UNROLL for (int done = 0; done < kTile * kStep; done += kThreads) {
      const int n = done + threadIdx.x;
      shared.a[n / kStep][n % kStep] = block.a(n / kStep, first + n % kStep);
      shared.b[n / kTile][n % kTile] = block.b(first + n / kTile, n % kTile);
    }
    __syncthreads();
    u32 a[4], b[4];
    load_matrices<false>(a, &shared.a[row + line][offset]);
    UNROLL for (int column = 0; column < kTile; column += 16) {
      load_matrices<true>(b, &shared.b[line][column + offset]);
      mma(Element(), sums + column / 2, a, b[0], b[1]);
      mma(Element(), sums + column / 2 + 4, a, b[2], b[3]);
    }
    __syncthreads();
  }
  UNROLL for (int i = 0; i < kTile / 2; ++i) {
    block.write(row + slab_row(half_of(i)), slab_column(i), sums[i]);
  }
}
