// How a row of a fragment rests in scratch, so that each lane moves whole vectors with no shuffle:
// of each 16 columns, lane l has the four values at place l % 4.
#pragma once
#include "tile/fragment.cuh"

// Visits one of each lane's two rows: each four's place in that row, and its values.
template <class T, int kValues, class Visit>
DEVICE void for_each_four(T (&values)[kValues], int half, Visit visit) {
  UNROLL for (int i = 2 * half; i < kValues; i += 8) {
    visit(i / 8 * 4 + lane_index() % 4, values[i], values[i + 1], values[i + 4], values[i + 5]);
  }
}

// A row that does not exist reads as zeros.
template <class Vector, class T, int kValues>
DEVICE void load_fours(const Vector* row, T (&values)[kValues], int half, bool exists = true) {
  for_each_four(values, half, [&](int place, T& x, T& y, T& z, T& w) {
    const Vector four = exists ? row[place] : Vector{};
    x = four.x, y = four.y, z = four.z, w = four.w;
  });
}
