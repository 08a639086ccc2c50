// Sums dS into the bias's own shape.
#pragma once
#include "attention/common/sums.cuh"
#include "attention/common/work.cuh"

class BiasGradient {
 public:
  DEVICE BiasGradient(const Problem& problem, const Position& corner)
      : sums(problem, problem.dbias_sums, corner), peaks(problem, problem.dbias_peaks, corner) {}

  // Adds the term of the position `di` queries and `dj` keys from the corner. Unless
  // `visible`, that may lie outside the bias.
  DEVICE void add(int di, int dj, Real term, bool visible) const {
    add_term<kBiasGradient>(sums.at(di, dj), peaks.at(di, dj), term, visible);
  }

 private:
  const Neighbours<u8> sums;
  const Neighbours<u32> peaks;
};
