// Conversions between float and the narrower types.
#pragma once
#include "ptx/e4m3.cuh"

namespace emulator {

constexpr u32 kNan16 = 0x7fff;

// Drops the low bits, rounding to nearest and ties to even.
u32 round_off(u32 value, int bits) {
  return (value + (1 << (bits - 1)) - 1 + (value >> bits & 1)) >> bits;
}

u32 narrow(bf16, float x) { return x != x ? kNan16 : round_off(__float_as_uint(x), 16); }

u32 narrow(f16, float x) {
  const u32 sign = __float_as_uint(x) >> 16 & 0x8000;
  const float size = fabsf(x);
  if (x != x) return kNan16;
  if (size >= 65520) return sign | 0x7c00;
  if (size < 0x1p-14f) return sign | u32(__builtin_rintf(size * 0x1p24f));
  return sign | round_off(__float_as_uint(size) - (112 << 23), 13);
}

u32 narrow(e4m3, float x) {
  const u32 sign = __float_as_uint(x) >> 24 & 0x80;
  const float size = fminf(fabsf(x), 448);
  if (x != x) return 0x7f;
  if (size < 0x1p-6f) return sign | u32(__builtin_rintf(size * 0x1p9f));
  return sign | round_off(__float_as_uint(size) - (120 << 23), 20);
}

inline float widen(e4m3, u8 bits) {
  const u32 size = bits & 0x7f;
  const u32 wide = size < 8 ? __float_as_uint(int(size) * 0x1p-9f) : (size << 20) + (120 << 23);
  return __uint_as_float(size == 0x7f ? 0x7fffffff : wide | u32(bits & 0x80) << 24);
}

inline float widen(s8, u8 bits) { return s8(bits); }

inline float widen(bf16, u16 bits) { return __uint_as_float(u32(bits) << 16); }

inline float widen(f16, u16 bits) {
  const u32 size = bits & 0x7fff;
  const u32 wide = size < 0x400 ? __float_as_uint(int(size) * 0x1p-24f)
                                : (size << 13) + ((size < 0x7c00 ? 112 : 224) << 23);
  return __uint_as_float(wide | u32(bits & 0x8000) << 16);
}

}  // namespace emulator

u32 pack_pair(f16 type, float low, float high) {
  return emulator::narrow(type, low) | emulator::narrow(type, high) << 16;
}
u32 pack_pair(bf16 type, float low, float high) {
  return emulator::narrow(type, low) | emulator::narrow(type, high) << 16;
}
float2 unpack_pair(f16 type, u32 pair) {
  return {emulator::widen(type, pair), emulator::widen(type, pair >> 16)};
}
float2 unpack_pair(bf16 type, u32 pair) {
  return {emulator::widen(type, pair), emulator::widen(type, pair >> 16)};
}
u16 pack_pair(e4m3 type, float low, float high) {
  return emulator::narrow(type, low) | emulator::narrow(type, high) << 8;
}
u32 widen_pair(f16 type, u16 pair) {
  return pack_pair(type, emulator::widen(e4m3(), pair), emulator::widen(e4m3(), pair >> 8));
}
u32 widen_pair(bf16 type, u16 pair) {
  return pack_pair(type, emulator::widen(e4m3(), pair), emulator::widen(e4m3(), pair >> 8));
}

float __fmul_rn(float a, float b) { return a * b; }
double __dmul_rn(double a, double b) { return a * b; }
