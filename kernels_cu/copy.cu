// Copies one strided array to another, for views that the other kernels cannot use as they lie.
//
// A thread takes one aligned 16-byte vector of a target row, and gathers it from the one or two
// vectors of the source that hold it. Only the ends of rows, and rows with gaps, move an element at
// a time. Where the target's rows are longer than the source's, it writes `fill`; with no source
// columns at all, the kernel fills the target. There is no shared memory and there are no barriers.
#include "ptx/grid.cuh"
#include "tile/row_pairs.cuh"

using Word = PLANNED;  // an unsigned integer as wide as an element

struct Params {
  RowPairs rows;
  u32 fill;
};

extern "C" __global__ void __launch_bounds__(kThreads) copy(const __grid_constant__ Params params) {
  const auto piece = params.rows.piece<Word>(grid_thread());
  const i64 first = piece.index * Row<Word>::kRun - piece.target.skew();
  follow_previous_kernel();
  if (piece.exists) piece.target.store(first, piece.source.load(first, params.fill));
}
