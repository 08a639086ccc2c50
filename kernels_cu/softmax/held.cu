// Softmax along an axis that a block's registers can hold. Memory is read once.
//
// Algorithm. Each thread loads its vectors, measures them (normaliser.cuh), and keeps them in
// registers until it knows the normaliser of the whole axis.
//
// Tiles. One round of one chunk (share.cuh).
//
// Barriers. If a team spans warps, they hand their normalisers to one thread for each softmax and
// take back the result: a block-wide barrier each way.
//
// Words. A group is the softmaxes that a block works on together. Their axis is cut into chunks, a
// block each, and a chunk into rounds (share.cuh). A team is the threads that share a softmax, and
// its normaliser is its maximum and its sum (normaliser.cuh).
//
// Planner. cuflash/_softmax/planner.py.
#include "ptx/grid.cuh"
#include "softmax/share.cuh"

struct Params {
  Axis axis;
  u32 zero;  // see `keep_packed`
};

extern "C" __global__ void __launch_bounds__(kThreads, kBlocks)
    softmax_held(const __grid_constant__ Params params) {
  const Share share(params.axis, blockIdx.x, 0);
  Normalisers normalisers;
  Vectors vectors;
  clear(normalisers);
  follow_previous_kernel();

  share.load(vectors, 0);
  measure(normalisers, vectors, params.zero);
  merge_over_team(normalisers, share.seat);
  share.store(vectors, 0, normalisers);
}
