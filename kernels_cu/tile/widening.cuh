// Widens FP8 to a 16-bit type, 16 elements at a time.
#pragma once
#include "ptx/e4m3.cuh"

template <class T>
DEVICE void widen_run(uint4 run, uint4& low, uint4& high) {
  const uint2 x = widen_four(T(), run.x), y = widen_four(T(), run.y);
  low = {x.x, x.y, y.x, y.y};
  const uint2 z = widen_four(T(), run.z), w = widen_four(T(), run.w);
  high = {z.x, z.y, w.x, w.y};
}
