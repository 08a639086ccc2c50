// FP8, as e4m3: a sign, 4 bits of exponent and 3 of mantissa. Its largest value is 448. It has no
// infinity, and its NaN is all ones. sm_89 brought the conversions; before that they take a few
// steps.
#pragma once
#include "ptx/base.cuh"

struct e4m3 {
  u8 bits;
};

// Two floats rounded to nearest, `low` in the low byte. Whatever lies beyond 448 becomes that.
DEVICE u16 pack_pair(e4m3, float low, float high) {
#if __CUDA_ARCH__ >= 890
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
#else
  const auto round = [](float x) -> u32 {
    const float size = fminf(fabsf(x), 448);
    const u32 bits = __float_as_uint(size);
    const u32 normal = (bits - (120 << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
    const u32 rounded = size < 0x1p-6f ? __float2uint_rn(size * 0x1p9f) : normal;
    return x != x ? 0x7f : rounded | (__float_as_uint(x) >> 24 & 0x80);
  };
  return round(low) | round(high) << 8;
#endif
}

// The same two values as a pair of a 16-bit type. That is exact, and a NaN stays one.
//
// Before sm_89 their bits move into place, and a product mends the exponent. A NaN would then be
// 480, so a second product overflows for that alone, and a third adds 0 times its result.
#if __CUDA_ARCH__ >= 890
DEVICE u32 widen_pair(f16, u16 pair) {
  u32 wide;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(wide) : "h"(pair));
  return wide;
}

DEVICE u32 widen_pair(bf16, u16 pair) {
  const float2 values = unpack_pair(f16(), widen_pair(f16(), pair));
  return __byte_perm(__float_as_uint(values.x), __float_as_uint(values.y), 0x7632);
}
#else
#define DEFINE_WIDEN(Type, fma, shift, exponent_gap, overflows_480)                              \
  DEVICE u32 widen_pair(Type, u16 pair) {                                                        \
    const u32 tops = __byte_perm(pair, 0, 0x1404);                                               \
    u32 wide = (tops & 0x80008000) | (tops & 0x7f007f00) >> shift;                               \
    asm("{.reg .b32 probe; " fma " %0, %0, %1, %3; " fma " probe, %0, %2, %3; " fma              \
        " %0, probe, %4, %0;}"                                                                   \
        : "+r"(wide)                                                                             \
        : "r"(exponent_gap * 0x10001u), "r"(overflows_480 * 0x10001u), "r"(0x80008000), "r"(0)); \
    return wide;                                                                                 \
  }
DEFINE_WIDEN(f16, "fma.rn.f16x2", 1, 0x5c00, 0x5868)    // 2^8, and 141
DEFINE_WIDEN(bf16, "fma.rn.bf16x2", 4, 0x7b80, 0x7b0d)  // 2^120, and 141 * 2^112
#undef DEFINE_WIDEN
#endif

// A word's four values, as two such pairs. Split like this, its high half needs no shift.
template <class T>
DEVICE uint2 widen_four(T type, u32 word) {
  u16 low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(word));
  return {widen_pair(type, low), widen_pair(type, high)};
}
