// Order between kernels (programmatic dependent launch), and between the blocks of one.
#pragma once
#include "ptx/base.cuh"

// In a kernel that its plan marks `starts_early`, every thread calls this before it touches global
// memory. It waits until the stream's earlier work is done, then lets the next kernel start early.
// A kernel that needs nothing of the one before it may leave that to one block, as decode.cu does.
// And what a kernel before that one wrote may be read sooner, as in combine.cu.
DEVICE void follow_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Whoever then sees the count also sees what this block wrote before its last barrier.
DEVICE void count_up(int& count) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(&count) : "memory");
}

DEVICE int read_count(const int& count) {
  int seen;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(&count) : "memory");
  return seen;
}

// The blocks that it waits for must be running already.
DEVICE void wait_for_count(const int& count, int wanted) {
  while (read_count(count) < wanted) {}
}

// The same for a long wait, which it gives up once `stop` is set. Returns whether `stop` is not.
DEVICE bool wait_for_count_unless(const int& count, int wanted, const volatile int& stop) {
  for (; !stop; __nanosleep(500)) {
    if (*static_cast<const volatile int*>(&count) >= wanted) return read_count(count), true;
  }
  return false;
}
