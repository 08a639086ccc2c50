// The host's version of kernels_cu/ptx/cluster.cuh. What is only declared is defined in runtime/.
#pragma once
#include "ptx/sm90.cuh"

void cluster_barrier();
inline void cluster_share_mbarriers() { cluster_barrier(); }
void mbarrier_arrive_at(Mbarrier& barrier, u32 rank);
void tma_multicast(void* target, const TensorMap& map, Mbarrier& barrier, u16 ranks, int x, int y,
                   int z);
