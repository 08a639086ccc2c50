// Sums dS into the bias's own shape. If each pair has an element of its own, there is nothing to
// sum, and dS goes straight to dbias.
#pragma once
#include "attention/common/sums.cuh"
#include "attention/common/work.cuh"

class BiasGradient {
 public:
  DEVICE BiasGradient(const Problem& problem, const Position& corner)
      : sums(problem, problem.dbias_sums, corner),
        peaks(problem, problem.dbias_peaks, corner),
        own(problem, problem.dbias_sums, corner),
        queries_left(problem.queries - corner.i),
        keys_left(problem.keys - corner.j) {}

  // Takes the term of the position `di` queries and `dj` keys from the corner. Unless
  // `visible`, that may lie outside the bias.
  DEVICE void add(int di, int dj, Real term, bool visible) const {
    if constexpr (kBiasGradient == kStoreTerms) {  // what no visit covers, the plan has cleared
      if (kRagged ? visible : di < queries_left && dj < keys_left)
        *own.at<true>(di, dj) = from_float<BiasElement>(visible ? term : 0);
    } else {
      add_term<kBiasGradient>(sums.at(di, dj), peaks.at(di, dj), term, visible);
    }
  }

 private:
  const Neighbours<u8> sums;
  const Neighbours<u32> peaks;
  const Neighbours<BiasElement> own;
  const int queries_left, keys_left;
};
