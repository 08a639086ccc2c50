// One warp tries the built-ins and the instructions of ptx/base.cuh and ptx/sm80.cuh.
#include "plan.cuh"
#include "ptx/sm80.cuh"

struct Params {
  const uint4* words;  // four for each lane
  const float* reals;  // `rounds` for each lane
  u32* results;        // a row of 32 for each value recorded
  float* total;
  int* tickets;
  int rounds;
  int part;  // which group of instructions to try
};

constexpr u32 kAll = 0xffffffff;

struct Recorder {
  u32* next;

  DEVICE void operator()(u32 value) {
    *next = value;
    next += 32;
  }
  DEVICE void operator()(float value) { (*this)(__float_as_uint(value)); }
};

DEVICE void try_lanes(Recorder& record, const Params& params) {
  const int lane = threadIdx.x;
  const uint4 word = params.words[lane];
  record(__shfl_sync(kAll, word.x, 5 * lane + 3));
  record(__shfl_xor_sync(kAll, __uint_as_float(word.x), 9));
  record(__ballot_sync(kAll, word.x & 1));
  record(u32(__any_sync(kAll, lane == 7) + 2 * __any_sync(kAll, lane == 32)));
  record(u32(__all_sync(kAll, lane != 7) + 2 * __all_sync(kAll, lane != 32)));
  record(__byte_perm(word.x, word.y, 0x1742));
  record(u32(__popc(word.x)));
  record(u32(__ffs(word.x << lane)));
  record(u32(atomicAdd(params.tickets + lane, 3)));
  reduce_add(params.total, float(lane));
}

template <class T>
DEVICE void try_rounding(Recorder& record, float x) {
  const u32 pair = pack_pair(T{}, x, 1.0f);
  const float2 values = unpack_pair(T{}, pair);
  record(values.x);
  record(values.y);
  record(pair >> 16);
}

DEVICE void try_numbers(Recorder& record, const Params& params) {
  for (int round = 0; round < params.rounds; ++round) {
    const float x = params.reals[32 * round + threadIdx.x];
    try_rounding<f16>(record, x);
    try_rounding<bf16>(record, x);
    record(exp2_approx(x));
    record(log2_approx(x));
    record(reciprocal_approx(x));
    record(fmaxf(x, 1.0f));
    record(fminf(x, 1.0f));
  }
}

template <bool kTransposed>
DEVICE void try_ldmatrix(Recorder& record, const void* row) {
  u32 matrices[4];
  load_matrices<kTransposed>(matrices, row);
  UNROLL for (int i = 0; i < 4; ++i) record(matrices[i]);
}

template <class T>
DEVICE void try_mma(Recorder& record, uint4 left, uint4 right) {
  const u32 a[4] = {left.x, left.y, left.z, left.w};
  float d[4] = {1, 2, 3, 4};
  mma(T{}, d, a, right.x, right.y);
  UNROLL for (int i = 0; i < 4; ++i) record(d[i]);
}

// The sums start so large that a float would lose the products.
DEVICE void try_mma_of_doubles(Recorder& record, uint4 left, uint4 right) {
  constexpr double kLarge = 0x1p40;
  const double a[4] = {__uint_as_float(left.x), __uint_as_float(left.y), __uint_as_float(left.z),
                       __uint_as_float(left.w)};
  double d[4] = {kLarge + 1, kLarge + 2, kLarge + 3, kLarge + 4};
  mma(d, a, __uint_as_float(right.x), __uint_as_float(right.y));
  UNROLL for (int i = 0; i < 4; ++i) record(float(d[i] - kLarge));
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    probes_warp(const __grid_constant__ Params params) {
  const int lane = threadIdx.x;
  Recorder record{params.results + lane};
  if (params.part == 0) try_lanes(record, params);
  if (params.part == 1) try_numbers(record, params);
  if (params.part == 2) {
    uint4* rows = &shared_memory<uint4>();
    copy_async(rows + lane, params.words + lane, lane != 5);
    copy_async_commit();
    copy_async_commit();
    copy_async_wait<1>();
    __syncwarp();
    try_ldmatrix<false>(record, rows + 31 - lane);
    try_ldmatrix<true>(record, rows + 31 - lane);
  }
  if (params.part == 3) try_mma<f16>(record, params.words[lane], params.words[32 + lane]);
  if (params.part == 4) try_mma<bf16>(record, params.words[lane], params.words[32 + lane]);
  if (params.part == 5) try_mma<float>(record, params.words[lane], params.words[32 + lane]);
  if (params.part == 6) try_mma_of_doubles(record, params.words[lane], params.words[32 + lane]);
}
