// Takes dS to dbias, in one of three ways:
//
//   kStoreTerms   each pair has an element of its own, so dS goes straight there
//   kAddSquares   examples or heads share a T x S bias. Its sums lie in squares of 16 x 16, in the
//                 order of a fragment whose rows are keys, so that one atomic adds four terms
//   otherwise     the sums have the bias's own shape (common/sums.cuh)
#pragma once
#include "attention/common/sums.cuh"
#include "attention/common/work.cuh"

class BiasGradient {
 public:
  DEVICE BiasGradient(const Problem& problem, const Position& corner)
      : problem(problem),
        corner(corner),
        sums(problem, problem.dbias_sums, corner),
        peaks(problem, problem.dbias_peaks, corner) {}

  // Takes the term of the position `di` queries and `dj` keys from the corner, in the order of the
  // fragment's values. Unless `visible`, that may lie outside the bias.
  DEVICE void add(int di, int dj, Real term, bool visible) {
    if constexpr (kBiasGradient == kStoreTerms) {  // what no visit covers, the plan has cleared
      if (kRagged || kGathered ? visible
                               : di < problem.queries - corner.i && dj < problem.keys - corner.j)
        *reinterpret_cast<BiasElement*>(sums.at<true>(di, dj * sizeof(BiasElement))) =
            from_float<BiasElement>(visible ? term : 0);
    } else if constexpr (kBiasGradient == kAddSquares) {
      four[dj / 4 + di % 2] = visible ? term : 0;
      if (dj && di % 2) reduce_add(squares() + di / 8 * 32, {four[0], four[1], four[2], four[3]});
    } else {
      add_term<kBiasGradient>(sums.at(di, dj), peaks.at(di, dj), term, visible);
    }
  }

 private:
  // This lane's first in its slab's. Squares follow each other along the queries. A tile that
  // overhangs the bias adds zeros to the next squares, and the plan leaves room after the last.
  DEVICE float4* squares() const {
    const int query = u32(corner.i) / kSlabRows, key = u32(corner.j) / kSlabRows;
    return &problem.at<float4>(problem.dbias_sums, corner.example, corner.head, query, key) +
           lane_index();
  }

  const Problem& problem;
  const Position corner;
  const Neighbours<u8> sums;
  const Neighbours<u32> peaks;
  float four[4];
};
