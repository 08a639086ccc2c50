// A block's place in its cluster.
#pragma once
#include "ptx/cluster.cuh"

constexpr int kCluster = PLANNED_OR(1);  // the blocks in a cluster

DEVICE int cluster_rank() { return blockIdx.x % kCluster; }

// In a cluster, the high bits of a shared address hold the rank, for which wgmma has no room.
template <class AnyOperand>
DEVICE AnyOperand without_rank(AnyOperand operand) {
  return {operand.start % (1 << 14)};
}
