// Where the values are the keys' first columns, adds dV to those of dK.
//
// A thread takes 16 bytes of a row. There is no shared memory and there are no barriers.
#include "ptx/grid.cuh"
#include "tile/element.cuh"
#include "tile/row_pairs.cuh"

using Word = Either<kIs16Bit<Element>, u16, u32>;

struct Params {
  RowPairs rows;
};

extern "C" __global__ void __launch_bounds__(kThreads)
    attention_add_dv(const __grid_constant__ Params params) {
  constexpr int kRun = Row<Word>::kRun;
  const auto piece = params.rows.piece<Word>(grid_thread());
  follow_previous_kernel();
  if (!piece.exists) return;
  const i64 first = piece.index * kRun;
  const uint4 dv = piece.source.load(first, 0), dk = piece.target.load(first, 0);
  float sums[kRun];
  UNROLL for (int i = 0; i < kRun; ++i) sums[i] = element<Element>(dk, i) + element<Element>(dv, i);
  piece.target.store(first, pack_vector<Element>(sums));
}
