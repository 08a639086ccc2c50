// The least and the greatest of each 32 neighbours in the rows of an array of integers, and of each
// 1024, so that a few reads bound any run of them. passes/extremes.cu writes them.
#pragma once
#include "attention/features/intervals.cuh"

using Extreme = intervals::Interval<i64>;

struct Extremes {
  Extreme* entries;  // null if the plan does without them
  int by_example;    // whether each has rows of its own
  int blocks;        // of 1024 in a row

  // The most elements that are read one by one.
  static constexpr int kFew = 8;

  // A row's entries: first the 32 of each block, and then the one.
  DEVICE Extreme* of(i64 row, bool coarse) const {
    return entries + (33 * row + 32 * coarse) * blocks;
  }

  // Bounds on `read(first)` to `read(last)`, which lie in `row`.
  template <class Read>
  DEVICE auto between(i64 row, i64 first, i64 last, Read read) const {
    using T = decltype(read(first));
    if (last - first < kFew) {
      auto found = intervals::exactly(read(first));
      NO_UNROLL while (first < last) found = join(found, intervals::exactly(read(++first)));
      return found;
    }
    if (!entries || last - first >= 1024 * kFew) return intervals::anything<T>();
    const bool coarse = last - first >= 32 * kFew;
    const Extreme* own = of(row, coarse);
    first >>= coarse ? 10 : 5, last >>= coarse ? 10 : 5;
    Extreme found = own[first];
    NO_UNROLL while (first < last) found = join(found, own[++first]);
    return intervals::Interval<T>{T(found.low), T(found.high)};
  }
};
