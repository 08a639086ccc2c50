// The host's version of kernels_cu/ptx/grid.cuh. Launches never overlap here.
#pragma once
#include "ptx/base.cuh"

inline void follow_previous_kernel() {}

inline void count_up(int& count) { ++count; }

inline int read_count(const volatile int& count) { return count; }

// Blocks run one after another, so a wait for a later one is reported as an endless loop.
inline void wait_for_count(const volatile int& count, int wanted) {
  while (count < wanted) {}
}

bool wait_for_count_unless(const int& count, int wanted, const volatile int& stop);
