// Warp specialisation: warpgroup 0 is the producer, and the others do the math.
#pragma once
#include "hopper/tile.cuh"

// The blocks on a multiprocessor. One math warpgroup alone would leave the tensor cores idle during
// its exponentials.
constexpr int kResident = kThreads == 2 * kGroupThreads ? 2 : 1;

// Runs `produce()` on one thread and `compute(group)` on each math warpgroup, having moved nearly
// all the block's registers to the second. The producer's other warps, 1 to 3, run `assist(warp)`.
template <int kMathGroups, int kProducerRegisters, bool kAllAssist = false, class Produce,
          class Compute, class Assist>
DEVICE void specialise(Produce produce, Compute compute, Assist assist) {
  static_assert(kThreads == (1 + kMathGroups) * kGroupThreads);
  // The registers of one thread from each group, at launch.
  constexpr int kPool = 512 / kResident / (1 + kMathGroups) / 8 * 8 * (1 + kMathGroups);
  const int group = warp_uniform(threadIdx.x / kGroupThreads);
  if (group == 0) {
    shrink_registers<kProducerRegisters>();
    const int warp = warp_uniform(threadIdx.x / 32);
    if (warp || kAllAssist) assist(warp);
    if (warp == 0 && elect_one()) produce();
  } else {
    grow_registers<(kPool - kProducerRegisters) / kMathGroups>();
    compute(group - 1);
  }
}

template <int kMathGroups, int kProducerRegisters, class Produce, class Compute>
DEVICE void specialise(Produce produce, Compute compute) {
  specialise<kMathGroups, kProducerRegisters>(produce, compute, [](int) {});
}

// The same with `produce(warp)` on each of the producer's warps.
template <int kMathGroups, int kProducerRegisters, class Produce, class Compute>
DEVICE void specialise_by_warps(Produce produce, Compute compute) {
  specialise<kMathGroups, kProducerRegisters, true>([] {}, compute, produce);
}

// The first row of a math warp's slab, where each warpgroup has rows of its own.
DEVICE int math_slab_offset(u32 thread = threadIdx.x) {
  return (thread / 32 - kGroupWarps) * kSlabRows;
}

// Makes math warpgroups take turns at the tensor cores, so that each one's arithmetic runs under
// another's products. Group g waits on named barrier 1 + g, where group g - 1 arrives.
template <int kGroups, bool kEnabled>
struct Turns {
  int group;

  DEVICE explicit Turns(int group) : group(group) {
    if (group == kGroups - 1) pass();
  }

  DEVICE void take() const {
    if constexpr (kEnabled) barrier_wait(1 + group, 2 * kGroupThreads);
  }

  DEVICE void pass() const {
    if constexpr (kEnabled) barrier_arrive(group == kGroups - 1 ? 1 : 2 + group, 2 * kGroupThreads);
  }
};
