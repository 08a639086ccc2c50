// The user's score_mod and mask_mod. The plan supplies the two included bodies: a declaration for
// each named argument, and a return of the user's expression.
#pragma once
#include "attention/common/work.cuh"
#include "attention/features/dual.cuh"
#include "attention/features/numpy.cuh"

#undef INFINITY
#define INFINITY (-minus_infinity())

namespace mods {

template <class T>
DEVICE auto widen(T value) {
  return +value;
}
DEVICE i64 widen(u32 value) { return value; }
DEVICE Real widen(float value) { return value; }
DEVICE Real widen(f16 value) { return to_float(value); }
DEVICE Real widen(bf16 value) { return to_float(value); }

// a / b, for |a| < 2^kBits. The compiler's own 64-bit division is a subroutine, and a call would
// serialise the tensor cores. Each step here takes off a low estimate that is good to 19 bits.
template <int kBits>
DEVICE i64 wide_quotient(i64 a, i64 b) {
  const u64 divisor = b < 0 ? -u64(b) : u64(b);
  const float under = reciprocal_approx(float(divisor)) * (1 - 0x1p-20f);
  u64 rest = a < 0 ? -u64(a) : u64(a), quotient = 0;
  UNROLL for (int bits = 0; bits < kBits; bits += 19) {
    const u64 step = u64(float(rest) * under);
    quotient += step, rest -= step * divisor;
  }
  quotient += rest >= divisor;
  return (a < 0) != (b < 0) ? -quotient : quotient;
}

template <int kBits>
DEVICE i64 wide_remainder(i64 a, i64 b) {
  return a - wide_quotient<kBits>(a, b) * b;
}

// a / b, exact whenever a float can hold it, so that floor(41 / 41.0f) is 1. The compiler's own
// correct division is a subroutine too, so this takes one Newton step from the approximate one.
template <class A, class B>
DEVICE auto quotient(A a, B b) -> decltype(a / b) {
  auto rough = a / b;
  if constexpr (kSameType<decltype(rough), Dual>) {
    rough.value = mods::quotient(Dual(a).value, Dual(b).value);
  } else if constexpr (kSameType<decltype(rough), float>) {
    const float better = fmaf(fmaf(-rough, float(b), float(a)), reciprocal_approx(float(b)), rough);
    if (better == better) return better;  // it is NaN if anything is infinite
  }
  return rough;
}

// The compiler may move such a load far ahead, so the kernels that start early do without it. So do
// those that train: they repeat the mod for each read, and NVRTC takes minutes over so many.
template <class T>
DEVICE T read_only(const T* element) {
  if constexpr (kPacksHeads || kFewestQueries || kTraining || kSameType<T, bool>) {
    return *element;
  } else if constexpr (kIs16Bit<T>) {
    return {__ldg(&element->bits)};
  } else {
    return __ldg(element);
  }
}

// An array argument with kAxis of its kRank indices applied. Each is clamped into its axis. With a
// T of void, it gives an element's place in row-major order instead of the element.
template <class T, int kRank, int kAxis = 0>
struct Indexable {
  const ModArgument& array;
  const u8* data;
  ModIndex offset = 0;  // in elements, which makes for the fewest instructions

  template <class Index>
  DEVICE auto operator[](Index index) const {
    using Wide = decltype(index + ModIndex());
    const ModIndex at = max(min(Wide(index), Wide(array.sizes[kAxis] - 1)), Wide(0));
    const ModIndex chosen =
        kSameType<T, void> ? offset * array.sizes[kAxis] + at : offset + at * array.strides[kAxis];
    if constexpr (kAxis + 1 < kRank) {
      return Indexable<T, kRank, kAxis + 1>{array, data, chosen};
    } else if constexpr (kSameType<T, void>) {
      return u32(chosen);
    } else {
      return widen(read_only(reinterpret_cast<const T*>(data) + chosen));
    }
  }

  template <class Index>
  DEVICE auto operator[](np::FromEnd<Index> from) const {
    return (*this)[from.index + (from.index < 0 ? array.sizes[kAxis] : 0)];
  }
};

// The variables of an expression. The trailing underscores keep clear of the user's names.
struct Scope {
  const Problem& problem_;
  const int batch_index_, example, head, q_pos, kv_pos;

  DEVICE Scope(const Problem& problem, const Position& at)
      : Scope(problem, at, Origin(problem, at.example)) {}

  DEVICE Scope(const Problem& problem, const Position& at, const Origin& origin)
      : problem_(problem),
        batch_index_(at.example),
        example(origin.id + at.id),
        head(origin.head + at.head),
        q_pos(origin.j + at.q_pos()),
        kv_pos(origin.j + at.j) {}

  template <class T, int kRank>
  DEVICE Indexable<T, kRank> array_(int index) const {
    const ModArgument& array = problem_.mod_arguments[index];
    return {array, array.data + problem_.batch_offset(batch_index_, array.batch)};
  }

  DEVICE Dual score_mod(Dual score) const {
#include "plan/score_mod"
  }

  DEVICE bool mask_mod() const {
#include "plan/mask_mod"
  }
};

}  // namespace mods
