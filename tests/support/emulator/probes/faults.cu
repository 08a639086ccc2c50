// Small protocols, each of which is right unless `faulty` is set.
#include "plan.cuh"
#include "ptx/sm80.cuh"
#include "ptx/sm90.cuh"

struct Params {
  int protocol, faulty;
  u32* words;  // 2048 of them
  const u32* source;
  TensorMap map;
};

struct Shared {
  u32 tile[2048];  // 64 x 64 16-bit values
  Mbarrier full, empty;
};

using Product = Wgmma<f16, 16>;

DEVICE Shared& shared() { return shared_memory<Shared>(); }
DEVICE u64 descriptor() { return shared_address(shared().tile) / 16 | 64ull << 32 | 1ull << 62; }

DEVICE void load_tile(const Params& params, int missing_bytes = 0) {
  if (threadIdx.x != 128) return;
  mbarrier_arrive_expecting(shared().full, sizeof(shared().tile) + missing_bytes);
  tma_load(shared().tile, params.map, shared().full, 0, 0, 0);
}

DEVICE void start_product(float (&d)[8]) {
  wgmma_fence();
  Product::from_shared<false, false>(d, descriptor(), descriptor(), false);
  wgmma_commit();
}

DEVICE void copy_word(const Params& params, bool faulty) {
  params.words[2] = params.source[faulty];
}

DEVICE void read_unwritten(const Params& params, bool) { params.words[0] = shared().tile[7]; }

DEVICE void expect_bytes(const Params& params, bool faulty) {
  load_tile(params, faulty ? 16 : 0);
  if (threadIdx.x < 128) mbarrier_wait(shared().full, 0);
}

DEVICE void pair_barriers(const Params&, bool faulty) {
  if (threadIdx.x < 256) barrier_wait(faulty ? 1 + threadIdx.x / 128 : 1, 256);
}

DEVICE void budget_registers(const Params&, bool faulty) {
  if (threadIdx.x >= 256)
    shrink_registers<24>();
  else if (faulty)
    grow_registers<248>();
  else
    grow_registers<240>();
}

DEVICE void converge(const Params&, bool faulty) {
  if (faulty && threadIdx.x % 2) __syncwarp();
  __shfl_xor_sync(~0u, 0, 1);
}

DEVICE void spin(const Params&, bool faulty) {
  while (faulty) __syncwarp();
}

DEVICE void read_global(const Params& params, bool faulty) {
  params.words[0] = params.words[2047 + faulty];
}

DEVICE void write_global(const Params& params, bool faulty) { params.words[-faulty] = 1; }

DEVICE void align_vector(const Params& params, bool faulty) {
  *reinterpret_cast<uint4*>(params.words + 4 + faulty) = {};
}

DEVICE void write_shared(const Params&, bool faulty) {
  (&shared_memory<u8>())[kSharedBytes - 1 + faulty] = 1;
}

DEVICE void index_array(const Params&, bool faulty) { shared().tile[2047 + faulty] = 1; }

DEVICE void bound_bulk_load(const Params& params, bool faulty) {
  if (threadIdx.x != 0) return;
  mbarrier_arrive_expecting(shared().full, 8192);
  bulk_load(shared().tile, params.words + 4 * faulty, 8192, shared().full);
  mbarrier_wait(shared().full, 0);
}

DEVICE void wait_for_cp_async(const Params& params, bool faulty) {
  copy_async(shared().tile + 4 * threadIdx.x, params.words, true);
  copy_async_commit();
  faulty ? copy_async_wait<1>() : copy_async_wait<0>();
  params.words[4] = shared().tile[4 * threadIdx.x];
}

DEVICE void sync_after_cp_async(const Params& params, bool faulty) {
  copy_async(shared().tile + 4 * threadIdx.x, params.words, true);
  copy_async_commit();
  __syncthreads();
  copy_async_wait<0>();
  if (!faulty) __syncthreads();
  params.words[4] = shared().tile[4 * (threadIdx.x ^ 32)];
}

DEVICE void wait_for_tma(const Params& params, bool faulty) {
  load_tile(params);
  __syncthreads();
  if (!faulty) mbarrier_wait(shared().full, 0);
  params.words[0] = shared().tile[0];
}

DEVICE void drain_tma(const Params& params, bool faulty) {
  load_tile(params);
  if (!faulty) mbarrier_wait(shared().full, 0);
}

DEVICE void wait_for_wgmma(const Params& params, bool faulty) {
  float d[8];
  start_product(d);
  faulty ? wgmma_wait<1>() : wgmma_wait<0>();
  params.words[0] = __float_as_uint(d[3]);
}

DEVICE void release_stage(const Params& params, bool faulty) {
  if (threadIdx.x < 128) {
    float d[8];
    start_product(d);
    if (!faulty) wgmma_wait<0>();
    mbarrier_arrive(shared().empty);
    wgmma_wait<0>();
    params.words[0] = __float_as_uint(d[0]);
  } else {
    mbarrier_wait(shared().empty, 0);
    load_tile(params);
    mbarrier_wait(shared().full, 0);
  }
}

// One thread releases the stage for its whole warpgroup.
DEVICE void relay_release(const Params& params, bool faulty) {
  shared().tile[threadIdx.x] = 0;
  fence_async_proxy();
  __syncthreads();
  if (threadIdx.x < 128) {
    float d[8];
    start_product(d);
    wgmma_wait<0>();
    if (!faulty) barrier_wait(1, 128);
    for (int i = 0; i < 128 && threadIdx.x == 0; ++i) mbarrier_arrive(shared().empty);
  } else {
    mbarrier_wait(shared().empty, 0);
    load_tile(params);
    mbarrier_wait(shared().full, 0);
  }
}

// The product has finished by the time of the write, but only one of the barriers says so.
template <class Write>
DEVICE void write_after_product(const Params& params, bool faulty, Write write) {
  load_tile(params);
  mbarrier_wait(shared().full, 0);
  float d[8];
  start_product(d);
  __syncthreads();
  wgmma_wait<0>();
  if (!faulty) __syncthreads();
  if (threadIdx.x == 383) write();
}

DEVICE void store_over_operand(const Params& params, bool faulty) {
  write_after_product(params, faulty, [] { shared().tile[0] = 0; });
}

DEVICE void copy_over_operand(const Params& params, bool faulty) {
  write_after_product(params, faulty, [&] { copy_async(shared().tile, params.words, true); });
}

DEVICE void keep_fragment(const Params&, bool faulty) {
  float d[8];
  u32 a[4] = {};
  wgmma_fence();
  Product::from_registers<false>(d, a, descriptor(), false);
  wgmma_commit();
  if (!faulty) wgmma_wait<0>();
  static_cast<volatile u32&>(a[3]) = 1;
  wgmma_wait<0>();
}

DEVICE void fence_proxy(const Params& params, bool faulty) {
  shared().tile[threadIdx.x] = 0;
  if (!faulty) fence_async_proxy();
  __syncthreads();
  float d[8];
  start_product(d);
  wgmma_wait<0>();
  params.words[0] = __float_as_uint(d[0]);
}

DEVICE void drop_spoiled_product(const Params& params, bool faulty) {
  float d[8];
  load_tile(params);
  __syncthreads();
  start_product(d);
  mbarrier_wait(shared().full, 0);
  if (!faulty) start_product(d);
  wgmma_wait<0>();
  params.words[0] = __float_as_uint(d[0]);
}

DEVICE void issue_together(const Params&, bool faulty) {
  if (faulty && threadIdx.x < 32) return;
  float d[8];
  start_product(d);
  wgmma_wait<0>();
}

DEVICE void divide(const Params& params, bool) {
  params.words[0] = threadIdx.x / (1 - params.faulty);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    probes_faults(const __grid_constant__ Params params) {
  if (threadIdx.x == 0) {
    mbarrier_init(shared().full, 1);
    mbarrier_init(shared().empty, 128);
  }
  __syncthreads();
  constexpr void (*kProtocols[])(const Params&, bool) = {PROTOCOLS};  // filled in by the test
  kProtocols[params.protocol](params, params.faulty);
}
