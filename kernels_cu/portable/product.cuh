// A warp's matrix products on mma.sync, into the fragments of one or more slabs.
//
// The tensor cores read only 11 bits of a float (TF32). With kSplitFloats each float is therefore
// split into a TF32 high part and the rest, and
//
//   a b = a_high b_high + (a_high b_low + a_low b_high)
//
// The bracket is 2^-11 of the whole, so bfloat16 is fine enough for it, and has float's range. Its
// two terms lie side by side along the shared axis of one bfloat16 mma.sync. A product thus costs
// two instructions, and is off by 2^-21 or so, and by 2^-17 at worst.
//
// With kDoubles, floats are widened as they are read, and multiplied on the float64 tensor cores.
#pragma once
#include "portable/kept.cuh"

constexpr bool kSplitFloats = PLANNED_OR(false);  // whether floats take two instructions, as above

// A block of an operand, ready for the tensor cores.
template <Side kSide>
struct Factor {
  u32 words[4];
  u32 corrections[4];  // with kSplitFloats, or a fragment's second part
  Real wide[4];        // with kDoubles, in place of both

  // Call it once `words` holds the elements.
  DEVICE void prepare() {
    UNROLL for (int word = 0; word < 4; ++word) {
      const float value = __uint_as_float(words[word]);
      if constexpr (kDoubles) {
        wide[word] = value;
      } else if constexpr (kSplitFloats) {
        words[word] = round_to_tf32<false>(value);  // the low part keeps a NaN
        const float high = __uint_as_float(words[word]), low = value - high;
        corrections[word] =
            kSide == kLeft ? pack_pair(bf16(), high, low) : pack_pair(bf16(), low, high);
      } else if constexpr (kSameType<Element, float>) {
        words[word] = round_to_tf32<true>(value);
      }
    }
  }
};

template <Side kSide, class AnyOperand>
DEVICE Factor<kSide> read_factor(const AnyOperand& operand, int outer, int depth) {
  Factor<kSide> factor;
  operand.read(factor.words, outer, depth);
  factor.prepare();
  return factor;
}

// One step of the left side, from the fragment that an earlier product left in registers.
template <class T>
DEVICE Factor<kLeft> fragment_factor(const Real* values) {
  Factor<kLeft> factor;
  UNROLL for (int word = 0; word < 4; ++word) {
    if constexpr (kIs16Bit<T>) {
      factor.words[word] = pack_pair(T(), values[2 * word], values[2 * word + 1]);
      factor.corrections[word] =
          pack_remainders<T>(factor.words[word], values[2 * word], values[2 * word + 1]);
    } else {  // even columns, then odd ones
      factor.wide[word] = values[2 * outer_half(kLeft, word) + step_half(kLeft, word)];
      factor.words[word] = __float_as_uint(factor.wide[word]);
    }
  }
  if constexpr (!kDoubles) factor.prepare();
  return factor;
}

template <int kSlabs, int kValues>
DEVICE void clear(Real (&values)[kSlabs][kValues]) {
  UNROLL for (int slab = 0; slab < kSlabs; ++slab) clear(values[slab]);
}

// d += left x b, over the step at `depth` and for the columns of b from `first` on.
template <int kLeftParts = 1, int kSlabs, int kValues, class B>
DEVICE void add_step(Real (&d)[kSlabs][kValues], const Factor<kLeft> (&left)[kSlabs], const B& b,
                     int depth, int first = 0) {
  UNROLL for (int column = 0; column < 2 * kValues; column += 16) {
    const Factor<kRight> right = read_factor<kRight>(b, first + column, depth);
    UNROLL for (int i = 0; i < 2 * kSlabs; ++i) {
      const int slab = i / 2, word = i % 2 * 2;
      Real* sums = d[slab] + column / 2 + 2 * word;
      if constexpr (kDoubles) {
        mma(sums, left[slab].wide, right.wide[word], right.wide[word + 1]);
      } else {
        mma(Element(), sums, left[slab].words, right.words[word], right.words[word + 1]);
      }
      if constexpr (kLeftParts == 2) {
        mma(Element(), sums, left[slab].corrections, right.words[word], right.words[word + 1]);
      } else if constexpr (kSplitFloats) {
        mma(bf16(), sums, left[slab].corrections, right.corrections[word],
            right.corrections[word + 1]);
      }
    }
  }
}

// d = a x b, from two tiles. Floats take so many instructions that their loop is not unrolled
// whole. Nor are the deepest ones, whose loads would run ahead until they spill. With
// kAdds, d += a x b.
template <bool kAdds = false, int kSlabs, int kValues, class A, class B>
DEVICE void multiply(Real (&d)[kSlabs][kValues], A a, B b) {
  static_assert(A::kDepth == B::kDepth);
  constexpr int kUnrolled = kSameType<Element, float>          ? 32
                            : B::kDepth > 256                  ? 64
                            : B::kDepth == 256 && kValues == 8 ? 128
                                                               : B::kDepth;
  if constexpr (!kAdds) clear(d);
  NO_UNROLL for (int done = 0; done < B::kDepth; done += kUnrolled) {
    UNROLL for (int depth = 0; depth < kUnrolled; depth += kStep) {
      Factor<kLeft> left[kSlabs];
      UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
        left[slab] = read_factor<kLeft>(a, slab * kSlabRows, depth);
      }
      add_step(d, left, b, depth);
    }
    a.advance(kUnrolled);
    b.advance(kUnrolled);
  }
}

// d += a x b, for a sum that goes on over any number of tiles. a is fragments, which 16-bit types
// round to kParts parts. The tensor cores truncate their sums, which would cost a long row
// float32's accuracy, so with kSplitFloats each tile's is added outside them.
template <int kParts, int kSlabs, int kValues, int kFragmentValues, class B>
DEVICE void accumulate(Real (&d)[kSlabs][kValues], const Real (&a)[kSlabs][kFragmentValues], B b) {
  static_assert(2 * kFragmentValues == B::kDepth);
  constexpr int kSteps = B::kDepth / kStep;
  Factor<kLeft> left[kSteps][kSlabs];
  UNROLL for (int step = 0; step < kSteps; ++step) {
    UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      left[step][slab] = fragment_factor<Element>(a[slab] + step * kStep / 2);
    }
    if constexpr (!kSplitFloats) add_step<kParts>(d, left[step], b, step * kStep);
  }
  if constexpr (kSplitFloats) {
    constexpr int kPart = 16 / kSlabs;  // four independent chains of mma.sync
    UNROLL for (int first = 0; first < kValues; first += kPart) {
      Real part[kSlabs][kPart] = {};
      UNROLL for (int step = 0; step < kSteps; ++step) {
        add_step(part, left[step], b, step * kStep, 2 * first);
      }
      UNROLL for (int i = 0; i < kSlabs * kPart; ++i) {
        d[i / kPart][first + i % kPart] += part[i / kPart][i % kPart];
      }
    }
  }
}
