// precision="high" for the 16-bit types. P and dS enter their products in two parts: the rounded
// value, and what rounding took from it. With delta refined (pass.cuh), only the rounding of the
// results is left.
//
// float16 has too little range for that, since it loses digits under 2^-14. So P and dS are first
// multiplied by a power of two, their gain, which puts each row's largest near the top of the
// range.
//
// float32 needs none of this, for its Real is then double (tile/numbers.cuh).
#pragma once
#include "attention/common/constants.cuh"
#include "tile/fragment.cuh"

constexpr int kWeightParts = kHighPrecision && !kDoubles ? 2 : 1;
constexpr bool kNeedsGain = kHighPrecision && kSameType<Element, f16>;

// In the forward pass a row's largest weight is 1, so this is every row's gain.
constexpr float kPeak = 0x1p14f;

// The gains of a lane's two rows in the backward pass. They fall as larger terms arrive, and the
// sums so far fall with them, as in the online softmax.
class RowGains {
 public:
  template <int kValues, int kSums>
  DEVICE void apply(Real (&terms)[kValues], Real (&sums)[kSums]) {
    if constexpr (kNeedsGain) {
      float largest[2] = {}, factors[2];
      UNROLL for (int i = 0; i < kValues; ++i) {
        largest[half_of(i)] = fmaxf(largest[half_of(i)], fabsf(terms[i]));
      }
      UNROLL for (int half = 0; half < 2; ++half) {
        const float gain = fminf(gains[half], kPeak * inverse_power(quad_max(largest[half])));
        factors[half] = gain * inverse_power(gains[half]);
        gains[half] = gain;
      }
      scale_rows(terms, gains[0], gains[1]);
      scale_rows(sums, factors[0], factors[1]);
    }
  }

  template <int kSums>
  DEVICE void remove(Real (&sums)[kSums]) const {
    if constexpr (kNeedsGain) scale_rows(sums, inverse_power(gains[0]), inverse_power(gains[1]));
  }

 private:
  // The inverse of the largest power of two in x >= 0. It is never 0 or infinite.
  static DEVICE float inverse_power(float x) {
    return __int_as_float(max(254 - (__float_as_int(x) >> 23), 1) << 23);
  }

  float gains[2] = {0x1p60f, 0x1p60f};
};
