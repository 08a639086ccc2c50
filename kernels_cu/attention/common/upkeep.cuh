// Upkeep of dQ's sums, by the three warps that hopper_backward.cu's producer leaves idle.
//
// Clearing the sums and rounding them only move memory, and in kernels of their own they take a
// fifth of a short backward pass. Here they run under its products, and soon enough before and
// after a plane's additions to find its sums in L2. A plane, here, is the slabs that the same works
// add to, and tickets go through the planes downwards (schedule.cuh).
//
//   warp      for each                 does
//   porter    work of its block        clears shares of the sums until the work's plane is clear,
//                                      and counts the work once its last addition is issued
//   rounders  slab of a fixed stride   rounds it, once all works of its plane are counted
//
// No wait can be endless, even if some blocks are not running. A porter waits only for shares that
// others have drawn, and those clear them at once. Nothing waits for a rounder: it gives up when
// its block's works run out, and backward_finish.cu rounds what is left.
#pragma once
#include "attention/common/gradients.cuh"
#include "ptx/grid.cuh"

constexpr int kRounders = 2;

// What the producer tells the porter of a work.
struct Errand {
  static constexpr u32 kClosing = ~0u;

  u32 plane;
  int adds;  // nonzero if it has any steps
};

struct Upkeep {
  int* next_share;  // zero at launch
  u32 planes, plane_slabs;
  u32 shares;  // of each plane: as many as it has works
  Tensor dq;

  // Returns once the plane is clear. Clearing further ahead would only push the zeros out of L2.
  DEVICE void clear(const Workspace& workspace, u32 plane) const {
    const int& cleared = progress(workspace, plane).cleared;
    while (warp_uniform(read_count(cleared)) < shares) {
      if (warp_uniform(read_count(*next_share)) < (planes - plane) * shares) clear_share(workspace);
    }
  }

  DEVICE void count_work(const Workspace& workspace, u32 plane) const {
    if (lane_index() == 0) count_up(progress(workspace, plane).summed);
  }

  // A rounder's whole life, which ends once `closed` is set.
  DEVICE void round(const Workspace& workspace, const Problem& problem, int rounder,
                    const volatile int& closed) const {
    const int first = planes * plane_slabs - 1 - kRounders * blockIdx.x - rounder;
    for (int slab = first; slab >= 0; slab -= kRounders * gridDim.x) {
      const int& summed = progress(workspace, slab / plane_slabs).summed;
      if (!__all_sync(kAllLanes, wait_for_count_unless(summed, shares, closed))) return;
      const u32 head = u32(slab) / workspace.slabs;
      const WarpSlab own(head / problem.heads, head % problem.heads, u32(slab) % workspace.slabs);
      round_dq<32>(dq, workspace, problem, own.work(problem, workspace), slab);
      if (lane_index() == 0) workspace.progress[slab].rounded = true;
    }
  }

 private:
  DEVICE Progress& progress(const Workspace& workspace, u32 plane) const {
    return workspace.progress[plane * plane_slabs];
  }

  DEVICE void clear_share(const Workspace& workspace) const {
    const u32 share = warp_uniform(lane_index() == 0 ? atomicAdd(next_share, 1) : 0);
    if (share >= planes * shares) return;
    const u32 plane = planes - 1 - share / shares;
    NO_UNROLL for (u32 slab = share % shares; slab < plane_slabs; slab += shares) {
      workspace.clear_dq(plane * plane_slabs + slab);
    }
    __syncwarp();
    if (lane_index() == 0) count_up(progress(workspace, plane).cleared);
  }
};
