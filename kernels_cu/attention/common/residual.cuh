// A byte for each output element, holding what rounding to 16 bits took from it.
//
// The backward pass subtracts delta = rowsum(dO * O) from dP, and in nearly one-hot rows the two
// almost cancel. Taken from the rounded O, delta's error would then dominate dQ and dK.
//
// The byte counts 1/256ths of the rounded value's last place, away from zero. Bytes stay with the
// lane that made them: of each 32 columns, lane l % 4 writes the 8 bytes from 8 * (l % 4) on.
#pragma once
#include "attention/common/problem.cuh"

// How many of a float's mantissa bits lie below the byte.
DEVICE constexpr int bits_below_residual(f16) { return 5; }
DEVICE constexpr int bits_below_residual(bf16) { return 8; }

// The residuals of two values, in the low two bytes.
template <class T>
DEVICE u32 residual_pair(float low, float high) {
  constexpr int kShift = bits_below_residual(T()), kLimit = 128 << kShift;
  const float2 rounded = unpack_pair(T(), pack_pair(T(), low, high));
  const auto in_second_byte = [](float exact, float near) {
    int difference = min(__float_as_int(exact) - __float_as_int(near), kLimit - 1);
    if constexpr (kShift < 8) difference = max(difference, -kLimit);  // float16's subnormals
    return u32(difference) << (8 - kShift);
  };
  return __byte_perm(in_second_byte(low, rounded.x), in_second_byte(high, rounded.y), 0x51);
}

// Writes the residuals of one of each lane's two rows.
template <class T, int kValues>
DEVICE void store_residuals(u8* row, const float (&values)[kValues], int half) {
  UNROLL for (int i = 2 * half; i < kValues; i += 16) {
    u32 pairs[4];
    UNROLL for (int w = 0; w < 4; ++w) {
      pairs[w] = residual_pair<T>(values[i + 4 * w], values[i + 4 * w + 1]);
    }
    reinterpret_cast<uint2*>(row)[i / 16 * 4 + lane_index() % 4] = {
        __byte_perm(pairs[0], pairs[1], 0x5410), __byte_perm(pairs[2], pairs[3], 0x5410)};
  }
}

// Adds the residuals back to the 8 rounded values from `column` on.
template <class T>
DEVICE void restore_residuals(float (&values)[8], const u8* row, int column) {
  const uint4* lanes = reinterpret_cast<const uint4*>(row + column / 32 * 32);
  const uint4 first = lanes[0], second = lanes[1];
  const uint2 bytes[4] = {
      {first.x, first.y}, {first.z, first.w}, {second.x, second.y}, {second.z, second.w}};
  UNROLL for (int i = 0; i < 8; ++i) {
    const signed char residual =
        __byte_perm(bytes[i / 2].x, bytes[i / 2].y, column % 32 / 4 + i % 2);
    values[i] =
        __int_as_float(__float_as_int(values[i]) + residual * (1 << bits_below_residual(T())));
  }
}
