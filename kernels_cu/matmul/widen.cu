// Widens FP8 values to float16, which holds them exactly, for the 16-bit products.
//
// A thread takes 16 neighbours of a row. There is no shared memory and there are no barriers.
#include "ptx/grid.cuh"
#include "tile/row_pairs.cuh"
#include "tile/widening.cuh"

struct Params {
  RowPairs rows;
};

extern "C" __global__ void __launch_bounds__(kThreads)
    matmul_widen(const __grid_constant__ Params params) {
  const auto piece = params.rows.piece<u8, u16>(grid_thread());
  const i64 first = piece.index * 16;
  follow_previous_kernel();
  if (!piece.exists) return;
  uint4 low, high;
  widen_run<f16>(piece.source.load(first, 0), low, high);
  piece.target.store<true>(first, low);
  piece.target.store<true>(first + 8, high);
}
