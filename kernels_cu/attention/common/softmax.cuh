// The online softmax of the forward pass, for the two rows that a lane holds.
//
// A weight is exp2(score * c - offset), with c the problem's exponent_scale and offset the rounded
// product of c and the row's maximum so far: one FMA and one exponential. The rounding cancels in
// the end, but for huge logits it is itself large enough to overflow. Such "extreme" rows subtract
// their maximum from the scores first, on a branch that ordinary data never takes.
#pragma once
#include "attention/common/long_sums.cuh"
#include "attention/common/precision.cuh"
#include "attention/common/scores.cuh"
#include "attention/features/dropout.cuh"

// What the forward pass saves of a row: its probabilities are exp2((score - shift) * c - log_sum).
// Two numbers, because one float is too coarse to hold a huge maximum and the sum.
struct alignas(2 * sizeof(Real)) RowStats {
  Real shift;    // 0 unless the row is extreme
  Real log_sum;  // plus infinity if the row has no probabilities at all
};

// What the output so far must be multiplied by, now that the maxima have moved.
struct Rescale {
  Real factors[2];

  template <int kValues>
  DEVICE void apply(Real (&output)[kValues]) const {
    if (__any_sync(kAllLanes, factors[0] != 1 || factors[1] != 1))
      scale_rows(output, factors[0], factors[1]);
  }
};

// Clears the weights that dropout takes.
template <class T, int kValues>
DEVICE void drop_weights(T (&weights)[kValues], const Problem& problem, const Slab& slab) {
  UNROLL for (int half = 0; half <= kPacksHeads; ++half) {
    const Position corner = slab.corner<false>(problem, half);
    // A packed row may lie anywhere in its 16.
    const int below = kPacksHeads ? corner.i & 8 : 0;
    const Dropout dropout(problem, corner.moved(-below, 0));
    UNROLL for (int i = 0; i < kValues; ++i) {
      if (corner_of(i) == half &&
          !dropout.keeps(below + slab.apart(queries_on<false>(i)), keys_on<false>(i)))
        weights[i] = 0;
    }
  }
}

class OnlineSoftmax {
 public:
  // Replaces one tile's products Q K^T with the weights that multiply V. With kBare it takes
  // scores that are already made, and leaves the weights without their gain and dropout.
  template <bool kBare = false, int kValues>
  DEVICE Rescale update(Real (&scores)[kValues], const Problem& problem, const Slab& slab) {
    if constexpr (!kBare) make_scores<false>(scores, problem, slab, [](auto...) {});
    const Real c = problem.exponent_scale;
    Real highest[4] = {maximum[0], scores[1], maximum[1], scores[3]};  // two chains a row
    UNROLL for (int i = 0; i < kValues; ++i) highest[i % 4] = fmax(highest[i % 4], scores[i]);
    Real next[2], offset[2];
    Rescale rescale;
    UNROLL for (int half = 0; half < 2; ++half) {
      next[half] = quad_max(fmax(highest[2 * half], highest[2 * half + 1]));
      offset[half] = mul_rn(next[half], c);
      rescale.factors[half] = mul_rn(maximum[half], c) - offset[half];
    }
    if (__any_sync(kAllLanes, is_extreme(offset[0]) || is_extreme(offset[1]))) {
      Real shift[2] = {};
      UNROLL for (int half = 0; half < 2; ++half) {
        if (!is_extreme(offset[half])) continue;
        shift[half] = next[half] == minus_infinity() ? 0 : next[half];
        offset[half] = 0;
        rescale.factors[half] = (maximum[half] - shift[half]) * c;
      }
      UNROLL for (int i = 0; i < kValues; ++i) scores[i] = sub_rn(scores[i], shift[half_of(i)]);
    }
    UNROLL for (int half = 0; half < 2; ++half) {
      maximum[half] = next[half];
      rescale.factors[half] = exp2_approx(rescale.factors[half]);
      sum[half] *= rescale.factors[half];
    }
    UNROLL for (int i = 0; i < kValues; ++i) {
      scores[i] = exp2_approx(fma(scores[i], c, -offset[half_of(i)]));
      sum[half_of(i)] += scores[i];
    }
    if constexpr (kNeedsGain && !kBare) scale_rows(scores, kPeak, kPeak);
    if constexpr (kDropout && !kBare) drop_weights(scores, problem, slab);
    return rescale;
  }

  // All that a row has gathered, for merging with what it gathers from other keys.
  struct alignas(2 * sizeof(Real)) State {
    Real maximum, total;
  };

  DEVICE State state(int half) const { return {maximum[half], quad_sum(sum[half])}; }

  // Takes in another state of the row. Returns the factors for this one's output, and the other's.
  DEVICE Two<Real> absorb(int half, State other, const Problem& problem) {
    const Real next = fmax(maximum[half], other.maximum);
    const Two<Real> factors = {shrinkage(maximum[half], next, problem),
                               shrinkage(other.maximum, next, problem)};
    maximum[half] = next;
    // A quarter of the other's total goes to each lane.
    sum[half] = fma(sum[half], factors.x, mul_rn(other.total / 4, factors.y));
    return factors;
  }

  // For a sum that was in step with the `earlier` maxima. Brings those up to date.
  DEVICE Rescale since(Real (&earlier)[2], const Problem& problem) const {
    Rescale rescale;
    UNROLL for (int half = 0; half < 2; ++half) {
      rescale.factors[half] = shrinkage(earlier[half], maximum[half], problem);
      earlier[half] = maximum[half];
    }
    return rescale;
  }

  struct Row {
    bool empty;         // it saw no key
    Real output_scale;  // normalises the output, but for the gain of `update`
    Real lse;
    RowStats stats;
    Real largest;  // logit. `fmax` passes over a NaN, but the total does not
  };

  // `sink` is one more logit for the denominator, if the call has sinks.
  DEVICE Row finish(int half, const Problem& problem, Real sink) const {
    const Real total = quad_sum(sum[half]), offset = mul_rn(maximum[half], problem.exponent_scale);
    Row row = {total == 0,
               reciprocal_approx(total),
               0,
               {0, log2_approx(total)},
               total == total || maximum[half] == -minus_infinity()
                   ? maximum[half] * problem.logit_scale
                   : total};
    row.stats.log_sum += is_extreme(offset) ? 0 : offset;
    row.stats.shift = is_extreme(offset) && !row.empty ? maximum[half] : 0;
    row.lse = fma(row.stats.shift, problem.logit_scale, row.stats.log_sum * kLn2);
    if (kSinks && sink != minus_infinity()) add_sink(row, problem, sink);
    if constexpr (kDropout) row.output_scale *= problem.keep_scale;
    if (row.stats.log_sum == minus_infinity()) row.stats.log_sum = -minus_infinity();
    return row;
  }

 private:
  // Up to here the offset is off by 2^-15 at most. Rows that have seen nothing yet count as
  // extreme.
  static DEVICE bool is_extreme(Real offset) { return !(fabs(offset) < 1024); }

  // What multiplies a row's sums when its maximum rises from `earlier` to `next`.
  static DEVICE Real shrinkage(Real earlier, Real next, const Problem& problem) {
    const Real c = problem.exponent_scale, offset = mul_rn(next, c);
    return earlier == next ? 1
                           : exp2_approx(is_extreme(offset) ? (earlier - next) * c
                                                            : mul_rn(earlier, c) - offset);
  }

  static DEVICE void add_sink(Row& row, const Problem& problem, Real sink) {
    const Real keys = row.stats.log_sum, extra = sink_exponent(problem, sink, row.stats.shift);
    const Real ratio = exp2_approx(-fabs(keys - extra));  // of the smaller to the larger
    const Real growth = row.empty ? 0 : log2_approx(1 + ratio);
    row.output_scale *= (keys < extra ? ratio : 1) * reciprocal_approx(1 + ratio);
    row.stats.log_sum = fmax(keys, extra) + growth;
    row.lse = fma(growth, kLn2, fmax(row.lse, sink));
  }

  Real maximum[2] = {minus_infinity(), minus_infinity()};
  Real sum[2] = {};  // over this lane's columns only, until the end
};

// The Total (long_sums.cuh) of a slab's output, which must follow the softmax's maxima.
template <int kValues>
class OutputTotal {
 public:
  DEVICE OutputTotal() { reset(); }

  // Ends a run. `output` must then start afresh.
  DEVICE void take(Real (&output)[kValues], const OnlineSoftmax& softmax, const Problem& problem) {
    follow(softmax, problem);
    add_to(output);
    total.set(output);
  }

  // These two end a walk: once its last scores are in, and once its last product is.
  DEVICE void follow(const OnlineSoftmax& softmax, const Problem& problem) {
    if constexpr (kLongSums) (*frame).rescale = softmax.since((*frame).maxima, problem);
  }

  DEVICE void add_to(Real (&output)[kValues]) {
    if constexpr (kLongSums)
      total.add_to(output, (*frame).rescale.factors[0], (*frame).rescale.factors[1]);
  }

  DEVICE void reset() {
    if constexpr (kLongSums) total.reset(), *frame = {{minus_infinity(), minus_infinity()}, {1, 1}};
  }

 private:
  struct Frame {
    Real maxima[2];
    Rescale rescale;
  };

  Total<kValues> total;
  Local<Frame> frame;
};
