// Interval arithmetic: bounds on all the values that a part of a mask takes over a box of pairs.
#pragma once
#include "tile/numbers.cuh"

namespace intervals {

template <class T>
constexpr bool kFloating = T(0.5) != T(0) && T(0.5) != T(1);

// Both ends are included. A float's may be off by a few roundings, and if they are both infinite
// it may be NaN.
template <class T>
struct Interval {
  T low, high;
};

template <class T>
DEVICE Interval<T> anything() {
  if constexpr (kFloating<T>) {
    return {T(minus_infinity()), T(-minus_infinity())};
  } else if constexpr (kSameType<T, bool>) {
    return {false, true};
  } else {
    constexpr T kMost = T(~0ull >> (64 - 8 * sizeof(T) + (T(-1) < T(0))));
    return {T(~kMost), kMost};
  }
}

template <class T>
DEVICE Interval<T> exactly(T x) {
  return x == x ? Interval<T>{x, x} : anything<T>();
}

template <class T>
DEVICE Interval<T> join(Interval<T> a, Interval<T> b) {
  return {b.low < a.low ? b.low : a.low, a.high < b.high ? b.high : a.high};
}

}  // namespace intervals
