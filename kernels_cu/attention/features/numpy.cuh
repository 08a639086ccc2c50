// What NumPy means by an operation, where C has no word for it. Traced mods are spelled with these.
#pragma once
#include "attention/features/dual.cuh"

namespace mods {

template <int kBits>
DEVICE i64 wide_quotient(i64 a, i64 b);

namespace np {

// An index that counts from the end of its axis if it is negative.
template <class Index>
struct FromEnd {
  Index index;
};
template <class Index>
DEVICE FromEnd<Index> from_end(Index index) {
  return {index};
}

// 64-bit integers wrap, where C would assume that they never overflow. Narrower ones cannot: see
// _mods/widths.py.
#define WRAPPING(name, op)                                                   \
  template <class A, class B>                                                \
  DEVICE auto name(A a, B b) {                                               \
    return sizeof(a op b) < 8 ? a op b : decltype(a op b)(u64(a) op u64(b)); \
  }
WRAPPING(add, +)
WRAPPING(subtract, -)
WRAPPING(multiply, *)
#undef WRAPPING

template <class T>
struct Division {
  T quotient, remainder;
};

// Rounds down. Both parts are 0 if b is.
template <class T>
DEVICE Division<T> divide(T a, T b) {
  if (b == 0) return {0, 0};
  T quotient;
  if constexpr (sizeof(T) < 8) {
    quotient = a / b;
  } else if constexpr (T(-1) < 0) {
    quotient = wide_quotient<64>(a, b);
  } else {
    quotient = b >> 63 ? 0 : 2 * T(wide_quotient<64>(a / 2, b));
    quotient += a - quotient * b >= b;
  }
  const T rest = a - quotient * b;
  const bool rounded_up = rest != 0 && (rest > 0) != (b > 0);
  return {quotient - rounded_up, rounded_up ? rest + b : rest};
}

DEVICE Division<Real> divide(Real a, Real b) {
  const Real rest = ::fmod(a, b);
  const bool rounded_up = rest != 0 && (rest > 0) != (b > 0);
  return {b == 0 ? a / b : ::rint((a - rest) / b) - rounded_up, rounded_up ? rest + b : rest};
}

template <class A, class B>
DEVICE auto floor_divide(A a, B b) {
  return divide<decltype(a + b)>(a, b).quotient;
}
template <class A, class B>
DEVICE auto remainder(A a, B b) {
  return divide<decltype(a + b)>(a, b).remainder;
}
DEVICE Real floor_dividef(Dual a, Dual b) { return divide(a.value, b.value).quotient; }
DEVICE Real remainderf(Real a, Real b) { return divide(a, b).remainder; }
DEVICE Dual remainderf(Dual a, Dual b) {
  const Division<Real> parts = divide(a.value, b.value);
  return {parts.remainder, a.slope - chain(parts.quotient, b.slope),
          a.curve - chain(parts.quotient, b.curve)};
}

// A count that is negative or too large shifts every bit out.
template <class A, class B>
DEVICE auto left_shift(A a, B count) {
  return decltype(+a)(u64(count) < 64 ? u64(a) << count : 0);
}
template <class A, class B>
DEVICE auto right_shift(A a, B count) {
  constexpr int kLast = 8 * sizeof(+a) - 1;
  return u64(count) <= kLast ? a >> count : a >> kLast >> 1;
}

// These give NaN if either argument is.
template <class A, class B>
DEVICE auto minimum(A a, B b) {
  return b < a || b != b ? b : a;
}
template <class A, class B>
DEVICE auto maximum(A a, B b) {
  return a < b || b != b ? b : a;
}

template <class A, class B>
DEVICE auto logaddexp(A a, B b) {
  const auto larger = maximum(a, b), smaller = minimum(b, a);  // at a tie, one is each
  return abs(larger) == -minus_infinity() ? larger : larger + log1p(exp(smaller - larger));
}

DEVICE Real ceil(Dual x) { return ::ceil(x.value); }
DEVICE Real rint(Dual x) { return ::rint(x.value); }
DEVICE Real trunc(Dual x) { return ::trunc(x.value); }
DEVICE Real sign(Dual x) { return x > 0 ? 1 : x < 0 ? -1 : x.value; }

#define FUNCTION(name, result, first, second) \
  DEVICE Real name(Real x) { return result; } \
  DEVICE Dual name(Dual a) {                  \
    const Real x = a.value;                   \
    return compose(result, first, second, a); \
  }
FUNCTION(expm1, ::expm1(x), ::exp(x), ::exp(x))
FUNCTION(arctan, ::atan(x), reciprocal_approx(1 + x * x),
         -2 * x * reciprocal_approx((1 + x * x) * (1 + x * x)))
FUNCTION(sinh, ::sinh(x), ::cosh(x), ::sinh(x))
FUNCTION(cosh, ::cosh(x), ::sinh(x), ::cosh(x))
#undef FUNCTION

}  // namespace np
}  // namespace mods
