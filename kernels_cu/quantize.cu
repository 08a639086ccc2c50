// Rounds a strided array to FP8, in two launches: one finds the scales, and one divides by them.
//
// A thread takes 16 elements of a row. A scale is the largest of its elements' magnitudes over 448.
// Those are ordered as their bits are, with NaN on top, so an atomic maximum finds it in any order.
// There is no shared memory and there are no barriers.
//
// Planner. cuflash/_quantize.py.
#include "ptx/grid.cuh"
#include "tile/element.cuh"
#include "tile/fragment.cuh"
#include "tile/rounding.cuh"
#include "tile/row_pairs.cuh"

using Word = PLANNED;                   // an unsigned integer as wide as an element
constexpr bool kFindsScales = PLANNED;  // which must start as zeros
constexpr bool kScalesVary = PLANNED;   // along a row

struct Params {
  RowPairs rows;
  Strided scales;  // broadcast to the same shape
};

DEVICE u32 scale_bits(float value) { return __float_as_uint(__fdiv_rn(value, 448)) & 0x7fffffff; }

// Few values are the largest so far, so few wait for an atomic.
DEVICE void raise_scale(u8* scale, u32 bits) {
  if (bits > *reinterpret_cast<u32*>(scale)) atomicMax(reinterpret_cast<u32*>(scale), bits);
}

// Lanes that have the same scale first hand their values down.
DEVICE void raise_together(u8* scale, u32 bits) {
  UNROLL for (int step = 1; step < 32; step *= 2) {
    const u32 other = __shfl_xor_sync(kAllLanes, bits, step);
    if (__shfl_xor_sync(kAllLanes, u64(scale), step) == u64(scale))
      bits = lane_index() & step ? 0 : max(bits, other);
  }
  if (bits) raise_scale(scale, bits);
}

extern "C" __global__ void __launch_bounds__(kThreads)
    quantize(const __grid_constant__ Params params) {
  const auto piece = params.rows.piece<Word, u8>(grid_thread());
  RowPairs beside = params.rows;
  beside.target = params.scales;
  const Row<u32> scales = beside.piece<Word, u32>(grid_thread()).target;
  const i64 first = piece.index * kRun;
  const auto scale_of = [&](int i) {
    return scales.start + (kScalesVary ? min(first + i, scales.columns - 1) * scales.step : 0);
  };
  follow_previous_kernel();
  float values[kRun] = {};
  if (piece.exists) load_run<Element>(values, piece.source, first);

  if constexpr (!kFindsScales) {
    const auto scale = [&](int i) { return *reinterpret_cast<const float*>(scale_of(i)); };
    if (piece.exists) piece.target.store(first, round_run(values, scale));
  } else if constexpr (kScalesVary) {
    if (!piece.exists) return;
    UNROLL for (int i = 0; i < kRun; ++i) raise_scale(scale_of(i), scale_bits(values[i]));
  } else {
    u32 peak = 0;
    UNROLL for (int i = 0; i < kRun; ++i) peak = max(peak, __float_as_uint(fabs(values[i])));
    raise_together(scale_of(0), scale_bits(__uint_as_float(peak)));
  }
}
