// Ends a split-K product: adds up the splits' float32 sums, in a fixed order, and rounds once.
//
// A thread takes 4 neighbours of a row. The source's rows are whole aligned vectors. There is no
// shared memory and there are no barriers.
#include "ptx/grid.cuh"
#include "tile/row_pairs.cuh"

using Result = PLANNED;  // the type that it writes

struct Params {
  RowPairs rows;
  i64 split_bytes;  // from one split's sums to the next
  int splits;
};

extern "C" __global__ void __launch_bounds__(kThreads)
    matmul_reduce(const __grid_constant__ Params params) {
  const auto piece = params.rows.piece<u32>(grid_thread());
  const i64 first = piece.index * 4;
  follow_previous_kernel();
  if (!piece.exists) return;
  float sums[4] = {};
  for (int split = 0; split < params.splits; ++split) {
    const float* source =
        reinterpret_cast<const float*>(piece.source.start + split * params.split_bytes) + first;
    if (first + 4 <= piece.target.columns) {
      const float4 more = *reinterpret_cast<const float4*>(source);
      sums[0] += more.x, sums[1] += more.y, sums[2] += more.z, sums[3] += more.w;
    } else {  // nothing wrote the row's padding
      UNROLL for (int i = 0; i < 3; ++i) {
        if (first + i < piece.target.columns) sums[i] += source[i];
      }
    }
  }
  Result* target = reinterpret_cast<Result*>(piece.target.start) + first;
  UNROLL for (int i = 0; i < 4; ++i) {
    if (first + i < piece.target.columns) target[i] = from_float<Result>(sums[i]);
  }
}
