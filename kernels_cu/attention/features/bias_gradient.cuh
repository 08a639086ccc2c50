// Sums dS into the bias's own shape, through atomics on scratch memory.
//
// Float atomics depend on their order. A deterministic call computes dS twice anyway, so its first
// pass finds the largest term of each sum, and its second adds the terms as integers, in units
// taken from that.
#pragma once
#include "attention/common/work.cuh"

// The values of kBiasGradient.
enum BiasGradientStep { kNoBiasGradient, kAddFloats, kFindPeaks, kAddIntegers };

// The biased exponent of a sum's unit: 2^-28 of its largest term, so that 2^34 terms fit.
DEVICE int unit_exponent(u32 peak) { return max(int(peak >> 23) - 27, 1); }

class BiasGradient {
 public:
  DEVICE BiasGradient(const Problem& problem, const Position& corner)
      : sums(problem, problem.dbias_sums, corner), peaks(problem, problem.dbias_peaks, corner) {}

  // Adds the term of the position `di` queries and `dj` keys from the corner. Unless
  // `visible`, that may lie outside the bias.
  DEVICE void add(int di, int dj, Real term, bool visible) const {
    if constexpr (kBiasGradient == kAddFloats) {
      reduce_add_if(visible, reinterpret_cast<Real*>(sums.at(di, dj)), term);
    } else if constexpr (kBiasGradient == kFindPeaks) {
      if (visible) atomicMax(peaks.at(di, dj), __float_as_uint(fabsf(term)));
    } else if constexpr (kBiasGradient == kAddIntegers) {
      if (!visible) return;
      const Real units = term * __int_as_float((254 - unit_exponent(*peaks.at(di, dj))) << 23);
      atomicAdd(reinterpret_cast<u64*>(sums.at(di, dj)), u64(i64(rint(units))));
    }
  }

 private:
  const Neighbours<u8> sums;
  const Neighbours<u32> peaks;
};

DEVICE float bias_gradient_of(i64 units, u32 peak) {
  if (peak >> 23 == 255) return __uint_as_float(0x7fffffff);  // a term was not finite
  return float(units) * __int_as_float(unit_exponent(peak) << 23);
}
