// What the kernels of forward mode and of second derivatives share: how logits move.
//
// A direction gives each of q, k, v, the bias and the sinks a tangent, written with a prime. With
// x = Q K^T and a bias b, the features (features/logits.cuh) make each logit z in two steps:
//
//   u = cap(x) + b      u' = cap'(x) x' + b'      x' = Q' K^T + Q K'^T
//   z = mod(u)          z' = mod'(u) u'
#pragma once
#include "attention/common/gradients.cuh"

// The tangents of the inputs. One that the call lacks is a row of zeros, repeated.
struct Direction {
  Tensor q, k, v;
  Array bias, sinks;
  SlabStats* stats;  // the tangents of lse, in place of `log_sum`, and of delta
};

// The derivatives of any logit, unless kChangesScores.
DEVICE Logit plain_logit() { return {0, 1, 1}; }

struct LogitTangent {
  Real product, before_mod, value;  // x', u' and z'
};

// Those of a fragment's values, in one direction.
template <bool kKeyRows>
class LogitTangents {
 public:
  DEVICE LogitTangents(const Problem& problem, const Direction& direction, const Slab& slab)
      : problem(problem),
        corner(slab.corner<kKeyRows>(problem)),
        band(kKeyRows ? slab.work.band.transposed() : slab.work.band),
        bias(problem, direction.bias, corner) {}

  DEVICE LogitTangent at(int i, const Logit& logit, Real product) const {
    Real before_mod = product * (problem.scale * logit.cap_slope);
    if constexpr (kBias) {
      const int di = queries_on<kKeyRows>(i), dj = keys_on<kKeyRows>(i);
      const bool real = di < band.rows - corner.i && dj < band.columns - corner.j;
      before_mod += to_float(real ? *bias.at(di, dj) : BiasElement());
    }
    return {product, before_mod, before_mod * logit.mod_slope};
  }

 private:
  const Problem& problem;
  const Position corner;
  const Band band;
  const Neighbours<BiasElement> bias;
};

// A logit's second derivative along two directions, given that of its product.
DEVICE Real second_tangent(const Problem& problem, const Logit& logit, const LogitTangent& a,
                           const LogitTangent& b, Real product) {
  if constexpr (kSoftcap) product += logit.cap_bend * a.product * b.product;
  const Real straight = product * (problem.scale * logit.cap_slope * logit.mod_slope);
  return kScoreMod ? straight + logit.mod_curve * a.before_mod * b.before_mod : straight;
}

// The tangent of a head's sink.
DEVICE Real sink_tangent(const Problem& problem, const Direction& direction, const Work& work) {
  return to_float(problem.at<SinkElement>(direction.sinks, work.example, work.head));
}
