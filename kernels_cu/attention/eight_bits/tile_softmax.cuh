// precision="8bit": the online softmax, with weights in FP8 and no exponential for each score.
//
// FP8 spans only 2^15, so a row's weights are taken relative to the largest in their tile, which
// becomes 448. The tile's P V is then multiplied by that one's true weight, in float32.
//
// The bits of an FP8 number, read as an integer, are nearly 8 times its logarithm. So a weight's
// bits are its score, scaled and rounded. Between powers of two FP8 is linear, which puts such a
// weight off by -3.9% to +1.9%, and by nothing on average, beside the 4.4% of the rounding. The
// denominator sums the same rounded weights.
//
// The sums are in float32, which has range to spare. They follow a `reference` that lags behind the
// row's maximum, and so are rarely rescaled.
#pragma once
#include "attention/eight_bits/rounded.cuh"
#include "attention/common/softmax.cuh"

// What turns a row's integer products into those of q and k, with a tile's own scale.
struct RowScale {
  float unit, offset;
};

class TileSoftmax {
  static constexpr int kValues = kRoundedKeys / 2;

 public:
  using Weights = u32[kValues / 4];

  DEVICE explicit TileSoftmax(const RowScale (&rows)[2]) : rows{rows[0], rows[1]} {}

  // Rounds one tile's weights into `p`, and spoils `products`. It may rescale `output`.
  template <int kSums>
  DEVICE void update(int (&products)[kValues], float key_scale, Weights& p, float (&output)[kSums],
                     const Problem& problem, const Slab& slab) {
    const float units[2] = {rows[0].unit * key_scale, rows[1].unit * key_scale};
    float tops[2];
    if constexpr (kChangesScores) {
      round_scores(products, units, tops, problem, slab);
    } else {
      round_products(products, units, tops, problem, slab);
    }
    pack(p, products);
    follow(tops, output, problem.exponent_scale);
    if constexpr (kDropout) {
      count_before_dropout(p);
      drop_weights(products, problem, slab);
      pack(p, products);
    }
  }

  // What multiplies that tile's P V, where 448 stands for 1 in both.
  DEVICE float factor(int half) const { return factors[half]; }

  // Takes in P times the channels of 448.
  DEVICE void count(float top, float bottom) {
    if constexpr (!kDropout) add(top, bottom);
  }

  // The same rows as an OnlineSoftmax has them. `rescale` brings the output in step with that.
  DEVICE OnlineSoftmax finish(Rescale& rescale, const Problem& problem) const {
    OnlineSoftmax softmax;
    UNROLL for (int half = 0; half < 2; ++half) {
      rescale.factors[half] =
          exp2_approx((reference[half] - maximum[half]) * problem.exponent_scale);
      const float highest = maximum[half] + (kChangesScores ? 0 : rows[half].offset);
      softmax.absorb(
          half, {sum[half] == 0 ? minus_infinity() : highest, sum[half] * rescale.factors[half]},
          problem);
    }
    return softmax;
  }

 private:
  // Plain scores stay integers. A row's offset changes none of its weights, so it waits for the
  // end.
  static DEVICE void round_products(int (&products)[kValues], const float (&units)[2],
                                    float (&tops)[2], const Problem& problem, const Slab& slab) {
    // The least slope leaves a hidden score no weight, and moves no other by half a step.
    constexpr int kHidden = -0x7f000000;
    constexpr float kLeastSlope = 0x1p-24f;
    if (slab.visit.masked) Visibility<false, kValues>(problem, slab).hide(products, kHidden);
    int highest[2];
    float slopes[2];
    find_highest(products, highest);
    UNROLL for (int half = 0; half < 2; ++half) {
      tops[half] =
          highest[half] == kHidden ? minus_infinity() : mul_rn(float(highest[half]), units[half]);
      slopes[half] = fmax(units[half] * (kOctave * problem.exponent_scale), kLeastSlope);
    }
    UNROLL for (int i = 0; i < kValues; ++i) {
      products[i] =
          fma_to_integer(highest[half_of(i)] - products[i], -slopes[half_of(i)], kLargestFp8Bits);
    }
  }

  DEVICE void round_scores(int (&products)[kValues], const float (&units)[2], float (&tops)[2],
                           const Problem& problem, const Slab& slab) const {
    float scores[kValues];
    UNROLL for (int i = 0; i < kValues; ++i) {
      scores[i] = fma(float(products[i]), units[half_of(i)], rows[half_of(i)].offset);
    }
    make_scores<false>(scores, problem, slab, [](auto...) {});
    find_highest(scores, tops);
    UNROLL for (int i = 0; i < kValues; ++i) {
      const float below = sub_rn(scores[i], fmax(tops[half_of(i)], kLowest));
      products[i] = fma_to_integer(kOctave, below * problem.exponent_scale, kLargestFp8Bits);
    }
  }

  template <class T>
  static DEVICE void find_highest(const T (&values)[kValues], T (&highest)[2]) {
    const auto higher = [](T a, T b) -> T {
      if constexpr (kSameType<T, int>)
        return max(a, b);
      else
        return fmax(a, b);
    };
    T chains[4] = {values[0], values[1], values[2], values[3]};  // two a row
    UNROLL for (int i = 4; i < kValues; ++i) chains[i % 4] = higher(chains[i % 4], values[i]);
    UNROLL for (int half = 0; half < 2; ++half) {
      T top = higher(chains[2 * half], chains[2 * half + 1]);
      top = higher(top, __shfl_xor_sync(kAllLanes, top, 1));
      highest[half] = higher(top, __shfl_xor_sync(kAllLanes, top, 2));
    }
  }

  // A word has a row's four weights of 16 keys. Negative bits become 0, and a NaN's stay one.
  static DEVICE void pack(Weights& p, const int (&bits)[kValues]) {
    UNROLL for (int word = 0; word < kValues / 4; ++word) {
      const int i = word / 2 * 8 + word % 2 * 2;
      p[word] = pack_saturated(bits[i], bits[i + 1], bits[i + 4], bits[i + 5]);
    }
  }

  template <int kSums>
  DEVICE void follow(const float (&tops)[2], float (&output)[kSums], float c) {
    const auto rises = [&](int half) { return (tops[half] - reference[half]) * c > kLag; };
    if (__any_sync(kAllLanes, rises(0) || rises(1))) {
      float shrink[2];
      UNROLL for (int half = 0; half < 2; ++half) {
        const float next = rises(half) ? tops[half] : reference[half];
        shrink[half] = exp2_approx((reference[half] - next) * c);
        reference[half] = next, sum[half] *= shrink[half];
      }
      scale_rows(output, shrink[0], shrink[1]);
    }
    UNROLL for (int half = 0; half < 2; ++half) {
      maximum[half] = fmax(maximum[half], tops[half]);
      factors[half] =
          exp2_approx((tops[half] - reference[half]) * c) * (1 / (kLargestFp8 * kLargestFp8));
    }
  }

  DEVICE void count_before_dropout(const Weights& p) {
    float totals[2] = {};
    UNROLL for (int i = 0; i < kValues / 2; ++i) {
      const float2 pair = unpack_pair(f16(), widen_pair(f16(), p[i / 2] >> i % 2 * 16));
      totals[half_of(i)] += pair.x + pair.y;
    }
    add(kLargestFp8 * quad_sum(totals[0]), kLargestFp8 * quad_sum(totals[1]));
  }

  DEVICE void add(float top, float bottom) {
    sum[0] = fma(factors[0], top, sum[0]), sum[1] = fma(factors[1], bottom, sum[1]);
  }

  static constexpr int kOctave = 8;                   // of FP8's steps
  static constexpr float kLag = 12;                   // in octaves
  static constexpr float kLowest = -0x1.fffffep127f;  // a finite start keeps -inf - -inf out

  const RowScale rows[2];
  float maximum[2] = {kLowest, kLowest}, reference[2] = {kLowest, kLowest};
  float sum[2] = {}, factors[2];
};
