// Dual numbers: a value with its first two derivatives, so that a score_mod differentiates itself.
// Where a derivative goes unused, the compiler drops it.
//
// The functions here are the ones that a mod's expression can call, on dual and plain numbers.
#pragma once
#include "tile/numbers.cuh"

namespace mods {

struct Dual {
  Real value, slope, curve;

  DEVICE Dual(Real value, Real slope = 0, Real curve = 0)
      : value(value), slope(slope), curve(curve) {}
  template <class T>
  DEVICE explicit operator T() const {
    return T(value);
  }
  explicit operator float() const = delete;  // these would silently drop the slope
  explicit operator double() const = delete;
};

// Each operator has forms for a plain operand, since 0 * x is not free in floating point.
DEVICE Dual operator+(Dual a) { return a; }
DEVICE Dual operator-(Dual a) { return {-a.value, -a.slope, -a.curve}; }
DEVICE Dual operator+(Dual a, Dual b) {
  return {a.value + b.value, a.slope + b.slope, a.curve + b.curve};
}
DEVICE Dual operator+(Dual a, Real b) { return {a.value + b, a.slope, a.curve}; }
DEVICE Dual operator+(Real a, Dual b) { return b + a; }
DEVICE Dual operator-(Dual a, Dual b) { return a + -b; }
DEVICE Dual operator-(Dual a, Real b) { return a + -b; }
DEVICE Dual operator-(Real a, Dual b) { return a + -b; }
DEVICE Dual operator*(Dual a, Dual b) {
  return {a.value * b.value, a.slope * b.value + a.value * b.slope,
          a.curve * b.value + 2 * a.slope * b.slope + a.value * b.curve};
}
DEVICE Dual operator*(Dual a, Real b) { return {a.value * b, a.slope * b, a.curve * b}; }
DEVICE Dual operator*(Real a, Dual b) { return b * a; }

DEVICE Dual inverse(Dual a) {
  const Real y = reciprocal_approx(a.value);
  return {y, -y * y * a.slope, y * y * (2 * y * a.slope * a.slope - a.curve)};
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

// A function of a, from its value and its two derivatives there.
DEVICE Dual compose(Real value, Real first, Real second, Dual a) {
  return {value, chain(first, a.slope), chain(second, a.slope * a.slope) + chain(first, a.curve)};
}

// All three may use the argument x, and the derivatives the result y.
#define FUNCTION(name, result, first, second) \
  DEVICE Real name(Real x) { return result; } \
  DEVICE Dual name(Dual a) {                  \
    const Real x = a.value, y = name(x);      \
    return compose(y, first, second, a);      \
  }                                           \
  template <class T>                          \
  DEVICE auto name##f(T x) {                  \
    return mods::name(x);                     \
  }
FUNCTION(exp, ::exp(x), y, y)
FUNCTION(exp2, ::exp2(x), y* kLn2, y * kLn2 * kLn2)
FUNCTION(log, ::log(x), reciprocal_approx(x), -reciprocal_approx(x* x))
FUNCTION(log2, ::log2(x), reciprocal_approx(x) * kLog2E, -reciprocal_approx(x* x) * kLog2E)
FUNCTION(log1p, ::log1p(x), reciprocal_approx(1 + x), -reciprocal_approx((1 + x) * (1 + x)))
FUNCTION(sqrt, ::sqrt(x), 0.5f * reciprocal_approx(y), -0.25f * reciprocal_approx(x * y))
FUNCTION(rsqrt, ::rsqrt(x), -0.5f * y * y * y, 0.75f * y * y * y * y * y)
FUNCTION(tanh, ::tanh(x), 1 - y * y, -2 * y * (1 - y * y))
FUNCTION(sin, ::sinpi(half_turns(x)), ::cospi(half_turns(x)), -y)
FUNCTION(cos, ::cospi(half_turns(x)), -::sinpi(half_turns(x)), -y)
FUNCTION(floor, ::floor(x), 0, 0)
#undef FUNCTION

DEVICE Real pow(Real a, Real b) { return ::pow(a, b); }
DEVICE Dual pow(Dual a, Real b) {
  const Real curve = chain(chain(pow(a.value, b - 2), b * (b - 1)), a.slope * a.slope) +
                     chain(chain(pow(a.value, b - 1), b), a.curve);
  return {pow(a.value, b), b == 0 ? 0 : chain(b * pow(a.value, b - 1), a.slope), curve};
}
DEVICE Dual pow(Real a, Dual b) {
  const Real y = pow(a, b.value), first = chain(log(a), y);
  return compose(y, first, chain(log(a), first), b);
}
DEVICE Dual pow(Dual a, Dual b) {
  const Real y = pow(a.value, b.value);
  const Dual by_a = pow(a, b.value), by_b = pow(a.value, b);
  const Real by_both = chain(1 + b.value * log(a.value), pow(a.value, b.value - 1));
  return {y, by_a.slope + by_b.slope,
          by_a.curve + by_b.curve + chain(by_both, 2 * a.slope * b.slope)};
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
DEVICE Dual abs(Dual x) {
  return {abs(x.value), x.value == 0 ? 0 : (x < 0 ? -x : x).slope,
          x.value == 0 ? 0 : (x < 0 ? -x : x).curve};
}
template <class T>
DEVICE auto fabs(T x) {
  return mods::abs(x);
}
template <class T>
DEVICE auto fabsf(T x) {
  return mods::abs(x);
}

}  // namespace mods
