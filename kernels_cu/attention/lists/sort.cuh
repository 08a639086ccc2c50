// A block sorts integers in place, by a bitonic network.
#pragma once
#include "tile/fragment.cuh"

struct Sorter {
  static constexpr int kRoom = kSharedBytes / sizeof(int);
  int buffer[kRoom];

  // Where to put so many items that are to end at `items`: in shared memory, if they fit.
  DEVICE int* place_for(int* items, int count) { return count <= kRoom ? buffer : items; }

  // It starts and ends with a barrier. Each merge first pairs the mirror images in its run, so that
  // every exchange goes upwards, and the items past `count` need not exist.
  static DEVICE void sort(int* items, u32 count) {
    __syncthreads();
    for (u32 half = 1; half < count; half *= 2) {
      for (u32 gap = half; gap; gap /= 2) {
        for (u32 pair = threadIdx.x; pair < count; pair += kThreads) {
          const u32 low = 2 * pair - (pair & (gap - 1)),
                    high = low ^ (gap == half ? 2 * gap - 1 : gap);
          if (low >= count) break;
          if (high >= count) continue;
          const int a = items[low], b = items[high];
          if (a > b) items[low] = b, items[high] = a;
        }
        __syncthreads();
      }
    }
  }
};
