// Dual numbers: a value with its derivative, so that a score_mod differentiates itself. Where the
// derivative goes unused, the compiler drops it.
//
// The functions here are the ones that a mod's expression can call, on dual and plain numbers.
#pragma once
#include "tile/numbers.cuh"

namespace mods {

struct Dual {
  Real value, slope;

  DEVICE Dual(Real value, Real slope = 0) : value(value), slope(slope) {}
  template <class T>
  DEVICE explicit operator T() const {
    return T(value);
  }
  explicit operator float() const = delete;  // these would silently drop the slope
  explicit operator double() const = delete;
};

// Each operator has forms for a plain operand, since 0 * x is not free in floating point.
DEVICE Dual operator+(Dual a) { return a; }
DEVICE Dual operator-(Dual a) { return {-a.value, -a.slope}; }
DEVICE Dual operator+(Dual a, Dual b) { return {a.value + b.value, a.slope + b.slope}; }
DEVICE Dual operator+(Dual a, Real b) { return {a.value + b, a.slope}; }
DEVICE Dual operator+(Real a, Dual b) { return b + a; }
DEVICE Dual operator-(Dual a, Dual b) { return a + -b; }
DEVICE Dual operator-(Dual a, Real b) { return a + -b; }
DEVICE Dual operator-(Real a, Dual b) { return a + -b; }
DEVICE Dual operator*(Dual a, Dual b) {
  return {a.value * b.value, a.slope * b.value + a.value * b.slope};
}
DEVICE Dual operator*(Dual a, Real b) { return {a.value * b, a.slope * b}; }
DEVICE Dual operator*(Real a, Dual b) { return b * a; }

DEVICE Dual inverse(Dual a) {
  const Real y = reciprocal_approx(a.value);
  return {y, -y * y * a.slope};
}
DEVICE Dual operator/(Dual a, Dual b) { return a * inverse(b); }
DEVICE Dual operator/(Dual a, Real b) { return a * reciprocal_approx(b); }
DEVICE Dual operator/(Real a, Dual b) { return a * inverse(b); }

#define COMPARISON(op) \
  DEVICE bool operator op(Dual a, Dual b) { return a.value op b.value; }
COMPARISON(<)
COMPARISON(<=)
COMPARISON(>)
COMPARISON(>=)
COMPARISON(==)
COMPARISON(!=)
#undef COMPARISON

// x / pi, less the nearest even number. sinf and cosf would bring a long reduction for huge
// arguments into every element's code. This one is good up to about 10^7.
DEVICE Real half_turns(Real x) {
  if constexpr (kDoubles) return x * 0.3183098861837907;
  const float turns = ::rintf(x * 0.15915494f);
  return fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, x)) * 0.31830989f;
}

// Where the slope is 0, it stays 0 even at a pole: sqrt(max(score, 0)) has no NaN in its gradient.
DEVICE Real chain(Real derivative, Real slope) { return slope == 0 ? 0 : derivative * slope; }

// `result` and `derivative` may use the argument x, and the second the result y.
#define FUNCTION(name, result, derivative)    \
  DEVICE Real name(Real x) { return result; } \
  DEVICE Dual name(Dual a) {                  \
    const Real x = a.value, y = name(x);      \
    return {y, chain(derivative, a.slope)};   \
  }                                           \
  template <class T>                          \
  DEVICE auto name##f(T x) {                  \
    return mods::name(x);                     \
  }
FUNCTION(exp, ::exp(x), y)
FUNCTION(exp2, ::exp2(x), y* kLn2)
FUNCTION(log, ::log(x), reciprocal_approx(x))
FUNCTION(log2, ::log2(x), reciprocal_approx(x) * kLog2E)
FUNCTION(log1p, ::log1p(x), reciprocal_approx(1 + x))
FUNCTION(sqrt, ::sqrt(x), 0.5f * reciprocal_approx(y))
FUNCTION(rsqrt, ::rsqrt(x), -0.5f * y * y * y)
FUNCTION(tanh, ::tanh(x), 1 - y * y)
FUNCTION(sin, ::sinpi(half_turns(x)), ::cospi(half_turns(x)))
FUNCTION(cos, ::cospi(half_turns(x)), -::sinpi(half_turns(x)))
FUNCTION(floor, ::floor(x), 0)
#undef FUNCTION

DEVICE Real pow(Real a, Real b) { return ::pow(a, b); }
DEVICE Dual pow(Dual a, Real b) {
  return {pow(a.value, b), b == 0 ? 0 : chain(b * pow(a.value, b - 1), a.slope)};
}
DEVICE Dual pow(Real a, Dual b) {
  return {pow(a, b.value), chain(chain(log(a), pow(a, b.value)), b.slope)};
}
DEVICE Dual pow(Dual a, Dual b) {
  return {pow(a.value, b.value), pow(a, b.value).slope + pow(a.value, b).slope};
}

#define BINARY(name, result)   \
  template <class A, class B>  \
  DEVICE auto name(A a, B b) { \
    return result;             \
  }
BINARY(min, b < a ? b : a)
BINARY(fmin, mods::min(a, b))
BINARY(fminf, mods::min(a, b))
BINARY(max, a < b ? b : a)
BINARY(fmax, mods::max(a, b))
BINARY(fmaxf, mods::max(a, b))
BINARY(powf, mods::pow(a, b))
#undef BINARY

template <class T>
DEVICE auto abs(T x) {
  return x < 0 ? -x : x;
}
DEVICE Dual abs(Dual x) { return {abs(x.value), x.value == 0 ? 0 : (x < 0 ? -x : x).slope}; }
template <class T>
DEVICE auto fabs(T x) {
  return mods::abs(x);
}
template <class T>
DEVICE auto fabsf(T x) {
  return mods::abs(x);
}

}  // namespace mods
