// With kSplitGroup, each query head of a group is a work of its own, and the works sum dK and dV by
// atomics on float32 scratch, whose rows lie in fours. group_finish.cu rounds the sums.
#pragma once
#include "tile/fours.cuh"

// Adds one of each lane's two rows.
template <bool kVectors, int kValues>
DEVICE void add_group_sums(float4* row, const float (&values)[kValues], int half) {
  for_each_four(values, half, [&](int place, float x, float y, float z, float w) {
    if constexpr (kVectors) {
      reduce_add(row + place, {x, y, z, w});
    } else {
      const float four[] = {x, y, z, w};
      UNROLL for (int j = 0; j < 4; ++j) reduce_add(&row[place].x + j, four[j]);
    }
  });
}
