// Writes the extremes of an array that a visibility rule reads by position (features/extremes.cuh).
//
// A block takes 1024 elements of a row, one for each thread. Each warp joins its own, and the first
// then joins theirs. They meet in shared memory, across one block barrier.
//
// Planner. cuflash/_attention/planning/tile_map.py.
#include "attention/common/problem.cuh"
#include "attention/features/extremes.cuh"

using Stored = PLANNED;         // the type of its elements
constexpr int kRank = PLANNED;  // its axes beside the batch, the last of them along a row

struct Params {
  Problem problem;
  const u8* data;
  i64 batch[kBatchAxes], strides[kRank], sizes[kRank];
  Extremes extremes;
};

struct Shared {
  Extreme warps[32];
};
static_assert(sizeof(Shared) <= kSharedBytes && kThreads == 1024);

DEVICE Extreme join_lanes(Extreme own) {
  UNROLL for (int step = 1; step < 32; step *= 2) {
    own = join(own, {__shfl_xor_sync(kAllLanes, own.low, step),
                     __shfl_xor_sync(kAllLanes, own.high, step)});
  }
  return own;
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention_extremes(const __grid_constant__ Params params) {
  const u32 blocks = params.extremes.blocks, block = blockIdx.x % blocks, row = blockIdx.x / blocks;
  const i64 index = min(i64(block) * kThreads + threadIdx.x, params.sizes[kRank - 1] - 1);
  i64 offset = index * params.strides[kRank - 1];
  u32 rest = row;
  UNROLL for (int axis = kRank - 2; axis >= 0; --axis) {
    offset += rest % u32(params.sizes[axis]) * params.strides[axis];
    rest /= u32(params.sizes[axis]);
  }
  offset += params.problem.batch_offset(rest, params.batch);
  const i64 value = *reinterpret_cast<const Stored*>(params.data + offset);

  Shared& shared = shared_memory<Shared>();
  const int warp = threadIdx.x / 32;
  const Extreme fine = join_lanes({value, value});
  if (lane_index() == 0) shared.warps[warp] = fine;
  __syncthreads();
  if (warp) return;
  const Extreme own = shared.warps[lane_index()], coarse = join_lanes(own);
  params.extremes.of(row, false)[32 * block + lane_index()] = own;
  if (lane_index() == 0) params.extremes.of(row, true)[block] = coarse;
}
