// What the blocks of a cluster do to each other.
#pragma once
#include "ptx/cluster.cuh"
#include "runtime/copies.h"
#include "runtime/warps.h"

namespace emulator {

int cluster_arrivals;
Signal cluster_signal;

// The same object in the shared memory of the block of rank `rank`.
template <class T>
T* in_block(T* own, u32 rank) {
  if (rank >= u32(cluster_size)) fail("a cluster of %d has no rank %u", cluster_size, rank);
  if (!block_states[rank].live_warps) fail("reaches into rank %u, which has exited", rank);
  return reinterpret_cast<T*>(u64(own) + (i64(rank) - own_rank()) * kRankStride);
}

}  // namespace emulator

void cluster_barrier() {
  using namespace emulator;
  const int everyone = (cluster_arrivals++ / thread_count + 1) * thread_count;
  cluster_signal.arrive();
  if (cluster_arrivals == everyone) cluster_signal.end_phase();
  wait_until({"the rest of their cluster"}, [&] { return cluster_arrivals >= everyone; });
  cluster_signal.acquire();
}

void mbarrier_arrive_at(Mbarrier& barrier, u32 rank) {
  mbarrier_arrive(*emulator::in_block(&barrier, rank));
}

void tma_multicast(void* target, const TensorMap& map, Mbarrier& barrier, u16 ranks, int x, int y,
                   int z) {
  using emulator::in_block;
  for (u32 rank = 0; ranks >> rank; ++rank)
    if (ranks >> rank & 1)
      tma_load(in_block(target, rank), map, *in_block(&barrier, rank), x, y, z);
}
