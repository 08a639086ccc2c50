// Interval arithmetic: bounds on all the values that a part of a mask takes over a box of pairs.
//
// cuflash/_mods/intervals.py spells a mask with the functions here. The rules work on real numbers,
// in doubles, and know nothing of C's types. `step` trusts one only where no type could have
// wrapped or overflowed, and otherwise allows the result any value.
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

// An operation on integers is just done where each has one value, however it wraps. One on floats
// is not, for the compiler may round it otherwise in another place.
template <class Operation, class... T>
DEVICE auto pointwise(Operation operation, Interval<T>... x) {
  using Result = decltype(operation(x.low...));
  if constexpr (!(kFloating<Result> || ... || kFloating<T>)) {
    if (((x.low == x.high) && ...)) return exactly(operation(x.low...));
  }
  return anything<Result>();
}

using Reals = Interval<double>;

// Whether T holds them all. Up to this size, doubles add, multiply and divide integers exactly.
template <class T>
DEVICE bool fits(Reals x) {
  constexpr double kLargest = 0x1p52;
  const Interval<T> all = anything<T>();
  return x.low >= ::fmax(double(all.low), -kLargest) &&
         x.high <= ::fmin(double(all.high), kLargest);
}

// With kRounded, this also covers a conversion, a fused or approximate result and a flush to zero.
template <bool kRounded, class T>
DEVICE Reals to_reals(Interval<T> x) {
  const auto error = [](double end) { return kRounded ? ::fabs(end) * 0x1p-19 + 0x1p-120 : 0; };
  return {x.low - error(x.low), x.high + error(x.high)};
}

template <auto kRule, class Operation, class... T>
DEVICE auto step(Operation operation, Interval<T>... x) {
  using Result = decltype(operation(x.low...));
  using Common = decltype((0 + ... + x.low));
  constexpr bool kRounded = kFloating<Common> || kFloating<Result>;
  if ((fits<Common>(to_reals<kRounded>(x)) && ...)) {
    const Reals found = kRule(to_reals<kRounded>(x)...);
    if (fits<Result>(found)) return Interval<Result>{Result(found.low), Result(found.high)};
  }
  return pointwise(operation, x...);
}

// The rules. One that knows nothing returns all the reals. A result of an integer type is then
// rounded towards 0, as C's quotients and casts are.

DEVICE Reals same(Reals a) { return a; }
DEVICE Reals negate(Reals a) { return {-a.high, -a.low}; }
DEVICE Reals invert(Reals a) { return {-a.high - 1, -a.low - 1}; }
DEVICE Reals add(Reals a, Reals b) { return {a.low + b.low, a.high + b.high}; }
DEVICE Reals subtract(Reals a, Reals b) { return add(a, negate(b)); }
DEVICE Reals least(Reals a, Reals b) { return {::fmin(a.low, b.low), ::fmin(a.high, b.high)}; }
DEVICE Reals greatest(Reals a, Reals b) { return negate(least(negate(a), negate(b))); }
DEVICE Reals limit(Reals a, Reals low, Reals high) { return least(greatest(a, low), high); }
DEVICE Reals magnitude(Reals a) { return greatest(greatest(a, negate(a)), {0, 0}); }
DEVICE Reals round_down(Reals a) { return {::floor(a.low), ::floor(a.high)}; }

DEVICE Reals root(Reals a) {
  return a.low >= 0 ? Reals{::sqrt(a.low), ::sqrt(a.high)} : anything<double>();
}

DEVICE Reals hull(double a, double b, double c, double d) {
  return {::fmin(::fmin(a, b), ::fmin(c, d)), ::fmax(::fmax(a, b), ::fmax(c, d))};
}

DEVICE Reals multiply(Reals a, Reals b) {
  return hull(a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high);
}
DEVICE Reals square(Reals a, Reals) { return multiply(magnitude(a), magnitude(a)); }

DEVICE Reals divide(Reals a, Reals b) {
  if (b.low <= 0 && b.high >= 0) return anything<double>();
  return hull(a.low / b.low, a.low / b.high, a.high / b.low, a.high / b.high);
}
DEVICE Reals floor_divide(Reals a, Reals b) { return round_down(divide(a, b)); }

DEVICE Reals floor_remainder(Reals a, Reals b) {
  if (b.low <= 0) return anything<double>();
  const Reals times = floor_divide(a, b);
  return times.low == times.high ? subtract(a, multiply(times, b)) : Reals{0, b.high};
}

DEVICE Reals remainder(Reals a, Reals b) {
  const Reals size = floor_remainder(magnitude(a), b);
  return a.low >= 0 ? size : a.high <= 0 ? negate(size) : join(size, negate(size));
}

DEVICE Reals shift_left(Reals a, Reals b) {
  if (b.low < 0 || b.high > 63) return anything<double>();
  return multiply(a, {double(1ull << int(b.low)), double(1ull << int(b.high))});
}

DEVICE Reals shift_right(Reals a, Reals b) {
  if (b.low < 0 || b.high > 63) return anything<double>();
  return round_down(multiply(shift_left(a, {63 - b.high, 63 - b.low}), {0x1p-63, 0x1p-63}));
}

// The bits that are set in all of some integers, and those that are set in any.
struct Bits {
  i64 all, any;

  DEVICE static Bits of(Reals a) {
    u64 vary = i64(a.low) ^ i64(a.high);
    UNROLL for (int step = 1; step < 64; step *= 2) vary |= vary >> step;
    return {i64(i64(a.low) & ~vary), i64(i64(a.low) | vary)};
  }

  DEVICE Reals reals() const {
    return (all ^ any) < 0 ? anything<double>() : Reals{double(all), double(any)};
  }
};

DEVICE Reals bits_and(Reals a, Reals b) {
  const Bits x = Bits::of(a), y = Bits::of(b);
  return Bits{x.all & y.all, x.any & y.any}.reals();
}
DEVICE Reals bits_or(Reals a, Reals b) {
  const Bits x = Bits::of(a), y = Bits::of(b);
  return Bits{x.all | y.all, x.any | y.any}.reals();
}
DEVICE Reals bits_xor(Reals a, Reals b) {
  const Bits x = Bits::of(a), y = Bits::of(b);
  return Bits{(x.all & ~y.any) | (y.all & ~x.any), (x.any & ~y.all) | (y.any & ~x.all)}.reals();
}

DEVICE Reals less(Reals a, Reals b) { return {double(a.high < b.low), double(a.low < b.high)}; }
DEVICE Reals greater(Reals a, Reals b) { return less(b, a); }
DEVICE Reals at_most(Reals a, Reals b) { return subtract({1, 1}, greater(a, b)); }
DEVICE Reals at_least(Reals a, Reals b) { return at_most(b, a); }
DEVICE Reals unequal(Reals a, Reals b) { return greatest(less(a, b), greater(a, b)); }
DEVICE Reals equal(Reals a, Reals b) { return subtract({1, 1}, unequal(a, b)); }

// Logic, on operands of any type.

using Truth = Interval<bool>;

template <class T>
DEVICE Truth truth(Interval<T> x) {
  const Reals a = to_reals<kFloating<T>>(x);
  return {a.low > 0 || a.high < 0, a.low != 0 || a.high != 0};
}

template <class T>
DEVICE Truth opposite(Interval<T> x) {
  return {!truth(x).high, !truth(x).low};
}

template <class A, class B>
DEVICE Truth both(Interval<A> a, Interval<B> b) {
  return {truth(a).low && truth(b).low, truth(a).high && truth(b).high};
}

template <class A, class B>
DEVICE Truth either(Interval<A> a, Interval<B> b) {
  return opposite(both(opposite(a), opposite(b)));
}

template <class C, class A, class B>
DEVICE auto choose(Interval<C> condition, Interval<A> a, Interval<B> b) {
  const auto convert = [](auto x) { return decltype(true ? A() : B())(x); };
  const auto first = step<same>(convert, a), second = step<same>(convert, b);
  return truth(condition).low ? first : truth(condition).high ? join(first, second) : second;
}

}  // namespace intervals
