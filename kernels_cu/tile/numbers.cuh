// Small helpers on single numbers.
#pragma once
#include "plan.cuh"
#include "ptx/base.cuh"

// The type of sums, and of all that lies between products. It is float, except in float32 attention
// with precision="high", where it is double.
using Real = PLANNED;

template <class A, class B>
constexpr bool kSameType = false;
template <class T>
constexpr bool kSameType<T, T> = true;

template <bool kFirst, class A, class B>
struct Choice {
  using Type = B;
};
template <class A, class B>
struct Choice<true, A, B> {
  using Type = A;
};
template <bool kFirst, class A, class B>
using Either = typename Choice<kFirst, A, B>::Type;

// The types that travel in pairs, two to a register (`pack_pair`).
template <class T>
constexpr bool kIs16Bit = kSameType<T, f16> || kSameType<T, bf16>;

constexpr bool kDoubles = kSameType<Real, double>;
constexpr Real kLn2 = 0.6931471805599453, kLog2E = 1.4426950408889634;

// Neighbours that move to or from memory together.
template <class T>
struct alignas(2 * sizeof(T)) Two {
  T x, y;
};
template <class T>
struct alignas(16) Four {
  T x, y, z, w;
};

// Rounded on their own, where the compiler might have fused them with their neighbours.
DEVICE float mul_rn(float a, float b) { return __fmul_rn(a, b); }
DEVICE float sub_rn(float a, float b) { return __fsub_rn(a, b); }
DEVICE double mul_rn(double a, double b) { return __dmul_rn(a, b); }
DEVICE double sub_rn(double a, double b) { return __dsub_rn(a, b); }

// Doubles take the library's functions in place of the instructions of ptx/base.cuh.
DEVICE double exp2_approx(double x) { return exp2(x); }
DEVICE double log2_approx(double x) { return log2(x); }
DEVICE double reciprocal_approx(double x) { return 1 / x; }
DEVICE void reduce_add_if(bool wanted, double* target, double value) {
  if (wanted) atomicAdd(target, value);
}

DEVICE Real minus_infinity() { return __uint_as_float(0xff800000u); }

template <class T>
DEVICE T clamp(T value, T lowest, T highest) {
  return min(max(value, lowest), highest);
}

DEVICE float to_float(float value) { return value; }

template <class T>
DEVICE float to_float(T value) {
  return unpack_pair(T(), value.bits).x;
}

template <class T>
DEVICE T from_float(float value) {
  if constexpr (kSameType<T, float>) {
    return value;
  } else {
    return {u16(pack_pair(T(), value, 0))};
  }
}
