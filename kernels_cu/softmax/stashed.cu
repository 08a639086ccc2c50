// Softmax along an axis that fits in a block's or a cluster's shared memory. Memory is read once.
//
// Algorithm. That of held.cu, but a thread's vectors wait in shared memory. They need no registers
// on their way there, so all are in flight at once, and several blocks fit a multiprocessor: one
// loads while another measures and a third writes.
//
// Tiles. kRounds rounds of one chunk (share.cuh). A group's blocks are a cluster, and
// their normalisers meet in global memory.
//
// Barriers. None for the vectors, since a thread reads only its own. The warps hand their
// normalisers to one thread for each softmax and take back the result: a block-wide barrier each
// way, and the cluster's between.
//
// Words. A group is the softmaxes that a block works on together. Their axis is cut into chunks, a
// block each, and a chunk into rounds (share.cuh). A team is the threads that share a softmax, and
// its normaliser is its maximum and its sum (normaliser.cuh).
//
// Planner. cuflash/_softmax/planner.py.
#include "ptx/cluster.cuh"
#include "ptx/grid.cuh"
#include "softmax/share.cuh"

constexpr int kRounds = PLANNED;  // of a chunk
constexpr int kChunks = PLANNED;  // of the axis, and so the blocks of a cluster

struct Params {
  Axis axis;
  Normaliser* of_chunks;  // for each block, one for each of its softmaxes
  u32 zero;               // see `keep_packed`
};

struct Stash : Shared {
  uint4 vectors[kRounds][kVectors][kThreads];

  DEVICE void take(Vectors& own, int round) const {
    UNROLL for (int i = 0; i < kVectors; ++i) own[i] = vectors[round][i][threadIdx.x];
  }
};
static_assert(sizeof(Stash) <= kSharedBytes);

extern "C" __global__ void __launch_bounds__(kThreads, kBlocks)
    softmax_stashed(const __grid_constant__ Params params) {
  const int chunk = blockIdx.x % kChunks;
  const Share share(params.axis, blockIdx.x / kChunks, chunk);
  Stash& stash = shared_memory<Stash>();
  Normalisers normalisers;
  Vectors vectors;
  clear(normalisers);
  follow_previous_kernel();

  NO_UNROLL for (int round = 0; round < kRounds; ++round) share.fetch(stash.vectors[round], round);
  copy_async_commit();
  copy_async_wait<0>();
  NO_UNROLL for (int round = 0; round < kRounds; ++round) {
    stash.take(vectors, round);
    measure(normalisers, vectors, params.zero);
  }
  if constexpr (kChunks > 1) {
    Normaliser* of_group = params.of_chunks + i64(blockIdx.x - chunk) * kSoftmaxes;
    gather(of_group + chunk * kSoftmaxes, normalisers, share.seat);
    cluster_barrier();
    NO_UNROLL for (int i = threadIdx.x; i < kSoftmaxes; i += kThreads) {
      of_block()[i] = merged<kChunks>(of_group + i);
    }
    take_totals(normalisers, share.seat);
  } else {
    merge_over_team(normalisers, share.seat);
  }
  NO_UNROLL for (int round = 0; round < kRounds; ++round) {
    stash.take(vectors, round);
    share.store(vectors, round, normalisers);
  }
}
