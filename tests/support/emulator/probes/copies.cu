// A producer warpgroup fills shared memory by TMA, a bulk load and stmatrix. Two others write it
// out.
#include "plan.cuh"
#include "ptx/sm90.cuh"

struct Params {
  TensorMap map;
  int corner[3];
  u32 box_bytes;
  const uint4* words;  // 32 of them
  uint4* image;        // Shared's three arrays
  float4* total;
};

struct Shared {
  uint4 box[128], bulk[32], matrices[32];
  Mbarrier loaded;
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    probes_copies(const __grid_constant__ Params params) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    mbarrier_init(shared.loaded, 2);
    fence_async_proxy();
  }
  __syncthreads();
  if (threadIdx.x < 128) {
    shrink_registers<24>();
    if (threadIdx.x < 32) {
      const uint4 word = params.words[threadIdx.x];
      const u32 matrices[4] = {word.x, word.y, word.z, word.w};
      store_matrices(shared.matrices + 31 - threadIdx.x, matrices);
      barrier_arrive(1, 288);
    }
    if (threadIdx.x != 0) return;
    mbarrier_wait(shared.loaded, 1);  // passes at once
    mbarrier_arrive_expecting(shared.loaded, params.box_bytes + sizeof(shared.bulk));
    tma_prefetch(params.map, params.corner[0], params.corner[1], params.corner[2]);
    tma_load(shared.box, params.map, shared.loaded, params.corner[0], params.corner[1],
             params.corner[2]);
    bulk_load(shared.bulk, params.words, sizeof(shared.bulk), shared.loaded);
    mbarrier_arrive(shared.loaded);
  } else {
    grow_registers<240>();
    barrier_wait(1, 288);
    mbarrier_wait(shared.loaded, 0);
    const bool ended = mbarrier_test(shared.loaded, 0) && !mbarrier_test(shared.loaded, 1);
    const int i = threadIdx.x - 128;
    if (i < 192) params.image[i] = (&shared_memory<uint4>())[i];
    reduce_add(params.total, float4{1, 2, 3, 4.0f * ended});
  }
}
