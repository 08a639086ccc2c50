// The gradient of an operand is a sum of terms from all over the score matrix. Atomics gather it in
// scratch memory, and sums_finish.cu rounds it.
//
// Float atomics depend on their order. A deterministic call computes dS twice anyway, so its first
// pass finds the largest term of each sum, and its second adds the terms as integers, in units
// taken from that.
#pragma once
#include "tile/numbers.cuh"

// What a pass does for the sums. The last two are for dbias alone.
enum SumStep { kNoSums, kAddFloats, kFindPeaks, kAddIntegers, kStoreTerms, kAddSquares };

// The biased exponent of a sum's unit: 2^-28 of its largest term, so that 2^34 terms fit.
DEVICE int unit_exponent(u32 peak) { return max(int(peak >> 23) - 27, 1); }

// Unless it is `wanted`, the addresses may be any.
template <int kStep>
DEVICE void add_term(u8* sum, u32* peak, Real term, bool wanted) {
  if constexpr (kStep == kAddFloats) {
    reduce_add_if(wanted, reinterpret_cast<Real*>(sum), term);
  } else if constexpr (kStep == kFindPeaks) {
    if (wanted) atomicMax(peak, __float_as_uint(fabsf(term)));
  } else if constexpr (kStep == kAddIntegers) {
    if (!wanted) return;
    const Real units = term * __int_as_float((254 - unit_exponent(*peak)) << 23);
    atomicAdd(reinterpret_cast<u64*>(sum), u64(i64(rint(units))));
  }
}

DEVICE float sum_of(i64 units, u32 peak) {
  if (peak >> 23 == 255) return __uint_as_float(0x7fffffff);  // a term was not finite
  return float(units) * __int_as_float(unit_exponent(peak) << 23);
}
