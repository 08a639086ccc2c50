// The features that change a score, in their order: scale, soft cap, bias and ALiBi, score_mod.
//
// Each rounding is spelled out, so that the backward pass rebuilds the forward pass's very bits.
#pragma once
#include "attention/features/mods.cuh"

// Without any, softmax works on the bare products and folds the scale into its exponent.
constexpr bool kChangesScores = kScales || kSoftcap || kBias || kAlibi || kScoreMod;

struct Logit {
  Real value;
  Real cap_slope;  // the derivative of the steps before the bias, over problem.scale
  Real mod_slope;
  Real before_mod = 0;
  Real head_slope = 0;  // its derivative by the head's own parameter, which is ALiBi's slope
  Real cap_bend = 0;    // the derivative of cap_slope by the product, over cap_slope
  Real mod_curve = 0;   // the derivative of mod_slope
};

// The hardware's tanh is good to 11 bits, which a cap of 30 would turn into errors of 1% in P.
DEVICE Real capping_tanh(Real x) {
  if constexpr (kSameType<Element, float> || kHighPrecision) return tanh(x);
  const Real y = fma(Real(-2), reciprocal_approx(1 + exp2_approx(2 * kLog2E * x)), Real(1));
  return fabs(x) < 1.0f / 256 ? x : y;  // near 0, the difference above cancels
}

// What multiplies the products beside problem.scale. Unless kScalesVary, a head has one number.
template <bool kVary>
struct Scales {
  Real of_head = 1;

  DEVICE Scales(const Problem& problem, const Position& corner) {
    if constexpr (kScales) of_head = problem.at<float>(problem.scales, corner.example, corner.head);
  }

  DEVICE Real at(int, int, bool) const { return of_head; }
};

template <>
struct Scales<true> {
  Neighbours<float> of_pairs;

  DEVICE Scales(const Problem& problem, const Position& corner)
      : of_pairs(problem, problem.scales, corner) {}

  DEVICE Real at(int di, int dj, bool visible) const { return visible ? *of_pairs.at(di, dj) : 0; }
};

// The logits at distances from one position, which are small constants unless kGathered.
class Logits {
 public:
  DEVICE Logits(const Problem& problem, const Position& corner)
      : problem(problem),
        corner(corner),
        bias(problem, problem.bias, corner),
        scales(problem, corner) {
    if constexpr (kDeviceCap) {
      const Real factor = problem.at<float>(problem.cap, corner.example, 0);
      cap = mul_rn(cap, factor), scale_over_cap = mul_rn(scale_over_cap, reciprocal_approx(factor));
    }
    if constexpr (kAlibi) {
      alibi_slope = problem.at<float>(problem.alibi_slopes, corner.example, corner.head);
      distance = corner.q_pos() - corner.j;
    }
  }

  // Unless `visible`, the position may lie outside the arrays, and the result means nothing. With
  // kScoreTiles, `tiled` is the bits of its bias.
  DEVICE Logit at(int di, int dj, Real product, bool visible, u16 tiled) const {
    const Real factor = scales.at(di, dj, visible);
    if constexpr (kScales) product = mul_rn(product, factor);
    Logit logit = {mul_rn(product, problem.scale), 1, 1};
    if constexpr (kSoftcap) {
      const Real capped = capping_tanh(mul_rn(product, scale_over_cap));
      logit = {mul_rn(cap, capped), fma(-capped, capped, Real(1)), 1};
      logit.cap_bend = -2 * capped * scale_over_cap * factor;
    }
    if constexpr (kScales) logit.cap_slope *= factor;
    if constexpr (kScoreTiles) {
      logit.value += kSameType<BiasElement, f16> ? to_float(f16{tiled}) : to_float(bf16{tiled});
    } else if constexpr (kBias) {
      logit.value += to_float(visible ? *bias.at<kBiasIsContiguous>(di, dj) : BiasElement());
    }
    if constexpr (kAlibi) {
      logit.head_slope =
          -fabs(kGathered ? Real(corner.q_pos() + di - corner.j - dj) : distance + Real(di - dj));
      logit.value = fma(alibi_slope, logit.head_slope, logit.value);
    }
    logit.before_mod = logit.value;
    if constexpr (kScoreMod) {
      const mods::Dual changed =
          mods::Scope(problem, corner.moved(di, dj)).score_mod({logit.value, 1});
      const bool hidden = kBias && logit.value == minus_infinity();  // no mod brings that key back
      logit.value = hidden ? logit.value : changed.value, logit.mod_slope = changed.slope;
      logit.mod_curve = changed.curve;
    }
    return logit;
  }

 private:
  const Problem& problem;
  const Position corner;
  const Neighbours<BiasElement> bias;
  const Scales<kScalesVary> scales;
  Real cap = problem.softcap, scale_over_cap = problem.scale_over_softcap;
  Real alibi_slope, distance;
};

// The one more logit in the denominator of each of a head's rows.
DEVICE Real sink_logit(const Problem& problem, int example, int head) {
  return to_float(problem.at<SinkElement>(problem.sinks, example, head));
}

// A sink as a finite exponent of 2, in a row whose scores have `shift` taken off.
DEVICE Real sink_exponent(const Problem& problem, Real sink, Real shift) {
  const Real exponent = mul_rn(fma(-shift, problem.logit_scale, sink), kLog2E);
  return exponent > 3e38f ? 3e38f : exponent;
}
