// What every backward kernel shares: P and dS from recomputed scores.
//
//   P = softmax(S)     dV = P^T dO          dP = dO V^T
//   dS = P * (dP - delta),  where delta = rowsum(dO * O) - dlse
//   dQ = scale * dS K                       dK = scale * dS^T Q
#pragma once
#include "attention/common/softmax.cuh"
#include "attention/common/workspace.cuh"
#include "attention/features/bias_gradient.cuh"
#include "attention/features/trained.cuh"

// The statistics of a fragment's queries, which are its columns with kKeyRows, or else its rows.
template <bool kKeyRows, int kValues>
struct FragmentStats {
  const SlabStats* slabs;

  // Of value i.
  DEVICE Real shift(int i) const { return read(slab_of(i).shift, i); }
  DEVICE Real log_sum(int i) const { return read(slab_of(i).log_sum, i); }
  DEVICE Real delta(int i) const { return read(slab_of(i).delta, i); }

  // Whether any query is extreme (see softmax.cuh).
  DEVICE bool any_shifted() const {
    constexpr int kSlabs = kKeyRows ? kValues / 8 : 1;
    constexpr int kLanes = sizeof(SlabStats::shift) / sizeof(uint4);  // for each slab
    static_assert(kSlabs * kLanes <= 32);
    const uint4 shifts = reinterpret_cast<const uint4*>(
        slabs[lane_index() / kLanes % kSlabs].shift)[lane_index() % kLanes];
    return __any_sync(kAllLanes, shifts.x | shifts.y | shifts.z | shifts.w);
  }

  // Takes an extreme query's maximum off its score. Rounding must not leave that positive.
  DEVICE Real shifted(Real score, int i) const {
    const Real difference = sub_rn(score, shift(i));
    return shift(i) != 0 && difference > 0 ? 0 : difference;
  }

  // P, from a score that has been shifted.
  DEVICE Real weight(Real score, int i, const Problem& problem) const {
    return exp2_approx(fma(score, problem.exponent_scale, -log_sum(i)));
  }

 private:
  DEVICE const SlabStats& slab_of(int i) const { return slabs[kKeyRows ? i / 8 : 0]; }

  // The compiler shares one load among the values that need it.
  static DEVICE Real read(const Real (&field)[kSlabRows], int i) {
    if constexpr (!kKeyRows) return field[SlabStats::place(slab_row(half_of(i)))];
    const Four<Real> four = reinterpret_cast<const Four<Real>*>(field)[lane_index() % 4];
    return i % 8 < 4 ? (i % 2 ? four.y : four.x) : (i % 2 ? four.w : four.z);
  }
};

// dS, from P and dP - delta.
DEVICE Real score_gradient_of(Real p, Real difference) { return p * difference; }

// Dropout, by the numbers of a fragment's values.
template <bool kKeyRows>
struct FragmentDropout {
  const Problem& problem;
  const Slab& slab;
  const Dropout dropout = {problem, slab.corner<kKeyRows>(problem)};

  DEVICE bool keeps(int i) const {
    return !kDropout || dropout.keeps(slab.apart(queries_on<kKeyRows>(i)), keys_on<kKeyRows>(i));
  }
  DEVICE Real of(Real x, bool kept) const {
    return !kDropout ? x : kept ? x * problem.keep_scale : 0;
  }
};

// `softmax_gradient` in a pass that trains arrays. Their terms need both P and the score as the mod
// got it, so each value is finished at once.
template <bool kKeyRows, int kValues>
DEVICE void training_gradient(Real (&s)[kValues], Real (&dp)[kValues], const SlabStats* slab_stats,
                              const Problem& problem, const Slab& slab) {
  const FragmentStats<kKeyRows, kValues> stats = {slab_stats};
  const Position corner = slab.corner<kKeyRows>(problem);
  const FragmentDropout<kKeyRows> dropout = {problem, slab};
  const Visibility<kKeyRows, kValues> visible(problem, slab);
  BiasGradient dbias(problem, corner);
  Training<kKeyRows, kValues> training(problem, slab);
  const auto finish_values = [&](bool is_plain) __attribute__((always_inline)) {
    for_each_logit(s, visible, problem, slab, [&](int i, const Logit& logit) {
      if (!is_plain && i % 4 == 0) __syncwarp();  // or statistics would be loaded far ahead
      const Real score = is_plain ? logit.value : stats.shifted(logit.value, i);
      const Real weight = stats.weight(score, i, problem), p = is_plain || visible[i] ? weight : 0;
      const Real dlogit =
          score_gradient_of(p, dropout.of(dp[i], dropout.keeps(i)) - stats.delta(i));
      training.for_each([&](auto& terms) { terms.set(i, logit, dlogit); });
      dp[i] = through(logit.mod_slope, dlogit);
      dbias.add(slab.apart(queries_on<kKeyRows>(i)), keys_on<kKeyRows>(i), dp[i],
                is_plain || visible[i]);
      dp[i] *= logit.cap_slope;
      s[i] = dropout.of(p, dropout.keeps(i));
    });
  };
  // Most fragments have nothing hidden and no extreme query, and get code that asks about neither.
  // With many reads, that second copy would gain little and double a long compilation.
  if (kReads <= 2 && !stats.any_shifted() && !slab.visit.masked) {
    finish_values(true);
  } else {
    finish_values(false);
  }
  training.for_each([](auto& terms) { terms.add_all(); });
}

// Turns the products S into the P that multiplies dO, and dP into dS, in place. kCrowded keeps
// each slab's statistics from being loaded ahead, into registers that are not there. Without
// kThroughFeatures, dS is the gradient of the final logits.
template <bool kKeyRows, bool kThroughFeatures, bool kCrowded = false, int kValues>
DEVICE void softmax_gradient(Real (&s)[kValues], Real (&dp)[kValues], const SlabStats* slab_stats,
                             const Problem& problem, const Slab& slab) {
  if constexpr (kTraining != kNoSums)
    return training_gradient<kKeyRows>(s, dp, slab_stats, problem, slab);
  const FragmentStats<kKeyRows, kValues> stats = {slab_stats};
  const Position corner = slab.corner<kKeyRows>(problem);
  const FragmentDropout<kKeyRows> dropout = {problem, slab};

  // No register is free to hold a logit's derivatives until P is known, so they go into dP at once.
  // Only dbias, which `cap_slope` does not reach, makes that one wait.
  constexpr bool kHasSlopes = kThroughFeatures && (kScales || kSoftcap || kScoreMod),
                 kCapWaits = (kScales || kSoftcap) && kBiasGradient != kNoSums;
  Real cap_slopes[kValues];
  u64 kept_bits = 0;
  make_scores<kKeyRows>(s, problem, slab, [&](int i, const Logit& logit) {
    if constexpr (!kHasSlopes) return;
    kept_bits |= u64(dropout.keeps(i)) << i;
    cap_slopes[i] = logit.cap_slope;
    dp[i] = (dropout.of(dp[i], dropout.keeps(i)) - stats.delta(i)) *
            (logit.mod_slope * (kCapWaits ? 1 : logit.cap_slope));
  });
  if (stats.any_shifted()) {
    UNROLL for (int i = 0; i < kValues; ++i) s[i] = stats.shifted(s[i], i);
  }
  BiasGradient dbias(problem, corner);
  UNROLL for (int i = 0; i < kValues; ++i) {
    if (kCrowded && i % 8 == 0) __syncwarp();
    const bool visible = s[i] != minus_infinity(),
               kept = kHasSlopes ? kept_bits >> i & 1 : dropout.keeps(i);
    const Real p = stats.weight(s[i], i, problem);
    dp[i] = score_gradient_of(p, kHasSlopes ? dp[i] : dropout.of(dp[i], kept) - stats.delta(i));
    if (kScoreMod && p == 0) dp[i] = 0;  // a mod may be singular where nothing is visible
    dbias.add(slab.apart(queries_on<kKeyRows>(i)), keys_on<kKeyRows>(i), dp[i], visible);
    if constexpr (kCapWaits) dp[i] *= cap_slopes[i];
    s[i] = dropout.of(p, kept);
  }
}

// Writes a slab of dQ, dK or dV, whose first row is `slab_offset` after the work's.
template <int kValues>
DEVICE void store_gradient(const Tensor& tensor, int columns, const Real (&values)[kValues],
                           const Problem& problem, const Work& work, int slab_offset) {
  UNROLL for (int half = 0; half < 2; ++half) {
    const int row = work.row + slab_offset + slab_row(half);
    Element* target = tensor.at<Element>(problem, work.example, work.head, work.row_start + row);
    store_row(target, row < (kRagged ? work.band.rows : work.room) ? columns : 0, values, half);
    if (kRagged && row >= work.band.rows && row < work.room) clear_row(target, columns);
  }
}

// Leaves what the deltas of a lane's two rows lack (see pass.cuh) in their place.
DEVICE void store_delta_errors(const Real (&errors)[2], const Workspace& workspace,
                               const Problem& problem, const Work& work, int slab_offset) {
  const int first = work.row + slab_offset;
  SlabStats& stats = workspace.stats[workspace.slab<false>(problem, work, work.head, first)];
  UNROLL for (int half = 0; half < 2; ++half) {
    if (first + slab_row(half) < work.band.rows && lane_index() % 4 == 0)
      stats.delta[SlabStats::place(slab_row(half))] = errors[half];
  }
}

// Scales the sums of a work of one slab, and rounds them into place, kWidth columns at a time.
template <int kWidth>
DEVICE void round_dq(const Tensor& dq, const Workspace& workspace, const Problem& problem,
                     const Work& work, u32 slab) {
  const int row = work.row + slab_row(0), rows = work.room - row, real = work.band.rows - row;
  u8* const top = dq.at<u8>(problem, work.example, work.head, work.row_start + row);
  NO_UNROLL for (int column = 0; column < kHeadDim; column += kWidth) {
    float sums[kWidth / 2];
    workspace.read_dq(slab, column, sums);
    UNROLL for (int i = 0; i < kWidth / 2; ++i) {
      sums[i] = !kRagged || 8 * half_of(i) < real ? sums[i] * problem.scale : 0;
    }
    UNROLL for (int half = 0; half < 2; ++half) {
      store_row(reinterpret_cast<Element*>(top + 8 * half * dq.row) + column,
                8 * half < rows ? problem.head_dim - column : 0, sums, half);
    }
  }
}
