// A warpgroup loads a tile of bytes by TMA, and multiplies its rows as hopper/tile.cuh does.
#include "hopper/tile.cuh"
#include "tile/element.cuh"

constexpr int kColumns = PLANNED;
constexpr int kWidth = PLANNED;  // of the products

using Tile = SharedTile<Element, kGroupRows + kWidth, kColumns>;  // A, and then B
using Sum = Either<kSameType<Element, s8>, int, float>;

struct Params {
  TensorMap map;
  const u32* fragments;  // A again, as each thread's registers
  u32* results;          // a row of 128 for each accumulator of each product
};

struct Shared {
  Tile tile;
  Mbarrier loaded;
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    probes_bytes(const __grid_constant__ Params params) {
  Tile& tile = shared_memory<Shared>().tile;
  Mbarrier& loaded = shared_memory<Shared>().loaded;
  if (threadIdx.x == 0) {
    mbarrier_init(loaded, 1);
    fence_async_proxy();
    mbarrier_arrive_expecting(loaded, sizeof(tile.bytes));
    for (int column = 0; column < kColumns; column += Tile::kPanelColumns)
      tma_load(tile.bytes + Tile::offset(0, column), params.map, loaded, column, 0, 0);
  }
  __syncthreads();
  mbarrier_wait(loaded, 0);
  Sum d[kWidth / 2];
  const auto finish = [&](int product) {
    finish_products<0>(d);
    Sum* results = reinterpret_cast<Sum*>(params.results) + 64 * kWidth * product + threadIdx.x;
    UNROLL for (int i = 0; i < kWidth / 2; ++i) results[128 * i] = d[i];
  };
  start_product(d, tile.rows(), tile.rows(kGroupRows));
  finish(0);
  u32 a[kColumns / 8];
  UNROLL for (int i = 0; i < kColumns / 8; ++i) a[i] =
      params.fragments[kColumns / 8 * threadIdx.x + i];
  start_accumulating(d, a, tile.rows(kGroupRows), true);
  finish(1);
}
