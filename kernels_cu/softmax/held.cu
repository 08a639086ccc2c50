// Softmax along an axis that a block, or a cluster of them, can hold. Memory is read once.
//
// Algorithm. Each thread loads its vectors, measures them (normaliser.cuh), and keeps them in
// registers until it knows the normaliser of the whole axis.
//
// Tiles. One round of one chunk (share.cuh). With kChunked, a group's blocks are a cluster, and
// their normalisers meet in global memory.
//
// Barriers. If a team spans warps or blocks, the warps hand their normalisers to one thread for
// each softmax and take back the result: a block-wide barrier each way, and the cluster's between.
//
// Words. A group is the softmaxes that a block works on together. Their axis is cut into chunks, a
// block each, and a chunk into rounds (share.cuh). A team is the threads that share a softmax, and
// its normaliser is its maximum and its sum (normaliser.cuh).
//
// Planner. cuflash/_softmax/planner.py.
#include "ptx/cluster.cuh"
#include "ptx/grid.cuh"
#include "softmax/share.cuh"

struct Params {
  Axis axis;
  Normaliser* of_chunks;  // for each block, one for each of its softmaxes
  u32 zero;
};

extern "C" __global__ void __launch_bounds__(kThreads, kBlocks)
    softmax_held(const __grid_constant__ Params params) {
  const int chunks = kChunked ? params.axis.chunks : 1, chunk = blockIdx.x % chunks;
  const Share share(params.axis, blockIdx.x / chunks, chunk);
  Normalisers normalisers;
  Vectors vectors;
  clear(normalisers);
  follow_previous_kernel();

  share.load(vectors, 0);
  measure(normalisers, vectors, params.zero);
  if constexpr (kChunked) {
    Normaliser* of_group = params.of_chunks + i64(blockIdx.x - chunk) * kSoftmaxes;
    gather(of_group + chunk * kSoftmaxes, normalisers);
    cluster_barrier();
    NO_UNROLL for (int i = threadIdx.x; i < kSoftmaxes; i += kThreads) {
      of_block()[i] = merged<kMaxCluster>(of_group + i, chunks);
    }
    take_totals(normalisers);
  } else {
    merge_over_team(normalisers);
  }
  share.store(vectors, 0, normalisers);
}
