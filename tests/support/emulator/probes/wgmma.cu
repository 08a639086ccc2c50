// A warpgroup loads a 256 x 256 tile by TMA, and multiplies parts of it in every form of wgmma.
#include "plan.cuh"
#include "ptx/sm90.cuh"
#include "tile/element.cuh"

// Descriptors for four steps along K, with addresses relative to the tile.
struct Steps {
  u64 plain[4], transposed[4];
};

struct Params {
  TensorMap map;
  int panel_columns;
  Steps a, b;
  const u32* fragments;  // 16 registers of A for each thread
  float* results;        // in and out: a row of 128 for each accumulator of each product
};

struct Shared {
  u16 tile[256 * 256];
  Mbarrier loaded;
};

enum Source { kPlain, kTransposed, kRegisters };

template <int N, Source kA, Source kB>
DEVICE void multiply(const Params& params, float*& results) {
  const u32 tile = shared_address(&shared_memory<Shared>()) / 16;
  float d[N / 2];
  u32 a[16];
  __syncthreads();  // keeps the products apart, so that their registers fit
  UNROLL for (int i = 0; i < N / 2; ++i) pin(d[i] = results[128 * i]);
  UNROLL for (int i = 0; i < 16; ++i) pin(a[i] = params.fragments[16 * threadIdx.x + i]);
  wgmma_fence();
  UNROLL for (int step = 0; step < 4; ++step) {
    const u64 left = tile + (kA == kPlain ? params.a.plain[step] : params.a.transposed[step]);
    const u64 right = tile + (kB == kPlain ? params.b.plain[step] : params.b.transposed[step]);
    if constexpr (kA == kRegisters) {
      Wgmma<Element, N>::template from_registers<kB == kTransposed>(d, a + 4 * step, right, true);
    } else {
      Wgmma<Element, N>::template from_shared<kA == kTransposed, kB == kTransposed>(d, left, right,
                                                                                    step > 0);
    }
  }
  wgmma_commit();
  wgmma_wait<0>();
  UNROLL for (int i = 0; i < N / 2; ++i) pin(d[i]);
  UNROLL for (int i = 0; i < N / 2; ++i) results[128 * i] = d[i];
  results += 64 * N;
}

template <int N>
DEVICE void multiply_every_way(const Params& params, float*& results) {
  multiply<N, kPlain, kPlain>(params, results);
  multiply<N, kPlain, kTransposed>(params, results);
  multiply<N, kTransposed, kPlain>(params, results);
  multiply<N, kTransposed, kTransposed>(params, results);
  multiply<N, kRegisters, kPlain>(params, results);
  multiply<N, kRegisters, kTransposed>(params, results);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    probes_wgmma(const __grid_constant__ Params params) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    mbarrier_init(shared.loaded, 1);
    fence_async_proxy();
    mbarrier_arrive_expecting(shared.loaded, sizeof(shared.tile));
    for (int column = 0; column < 256; column += params.panel_columns) {
      tma_load(shared.tile + 256 * column, params.map, shared.loaded, column, 0, 0);
    }
  }
  __syncthreads();
  mbarrier_wait(shared.loaded, 0);
  float* results = params.results + threadIdx.x;
  multiply_every_way<16>(params, results);
  multiply_every_way<96>(params, results);
  multiply_every_way<256>(params, results);
}
