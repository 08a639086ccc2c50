// With kSplitGroup, each query head of a group is a work of its own, and the works sum dK and dV by
// atomics on float32 scratch. group_finish.cu rounds the sums.
//
// A row of sums is in fragment order: of each 16 columns, lane l % 4 has the float4 at l % 4.
#pragma once
#include "tile/fragment.cuh"

// Adds one of each lane's two rows.
template <bool kVectors, int kValues>
DEVICE void add_group_sums(float4* row, const float (&values)[kValues], int half) {
  UNROLL for (int i = 2 * half; i < kValues; i += 8) {
    float4* target = row + i / 8 * 4 + lane_index() % 4;
    if constexpr (kVectors) {
      reduce_add(target, {values[i], values[i + 1], values[i + 4], values[i + 5]});
    } else {
      UNROLL for (int j = 0; j < 4; ++j) reduce_add(&target->x + j, values[i + j / 2 * 4 + j % 2]);
    }
  }
}

template <int kValues>
DEVICE void read_group_sums(const float4* row, float (&values)[kValues], int half) {
  UNROLL for (int i = 2 * half; i < kValues; i += 8) {
    const float4 sum = row[i / 8 * 4 + lane_index() % 4];
    values[i] = sum.x, values[i + 1] = sum.y, values[i + 4] = sum.z, values[i + 5] = sum.w;
  }
}
