// Wide heads on Hopper. A warpgroup's registers hold the sums of 64 rows by 256 columns, so two
// share each result by its columns:
//
//   the leader     computes the scores, hands their terms over, and sums the first columns
//   the follower   takes the terms, and sums the last 256 columns, or all if there are no more
#pragma once
#include "hopper/ring.cuh"
#include "hopper/roles.cuh"

constexpr int kWidestHalf = 256;

// One warpgroup's columns of a result that has kAll.
template <bool kLeads, int kAll>
struct Half {
  static constexpr int kCut = kAll > kWidestHalf ? kAll - kWidestHalf : 0;
  static constexpr int kFirst = kLeads ? 0 : kCut, kWidth = kLeads ? kCut : kAll - kCut;
  static constexpr int kValues = kWidth ? kWidth / 2 : 16;  // of a fragment, which cannot be empty
};

// The slab of either math warpgroup's warp.
DEVICE int slab_offset() { return threadIdx.x / 32 % kGroupWarps * kSlabRows; }

// A ring of one stage, through which each of the leader's threads gives a T to its counterpart.
template <class T>
class Handover {
 public:
  DEVICE void init() { ring.init(kGroupWarps, kGroupWarps); }

  DEVICE void give(Cursor<1>& at, const T& item) {
    ring.claim(at);
    UNROLL for (int i = 0; i < kVectors; ++i) own(i) = reinterpret_cast<const uint4*>(&item)[i];
    ring.publish_warp(at);
  }

  DEVICE void take(Cursor<1>& at, T& item) { read(at, item), release(at); }

  // The same in two steps. The leader can give no more until the second.
  DEVICE void read(Cursor<1> at, T& item) {
    ring.acquire(at);
    UNROLL for (int i = 0; i < kVectors; ++i) reinterpret_cast<uint4*>(&item)[i] = own(i);
  }

  DEVICE void release(Cursor<1>& at) { ring.release(at); }

 private:
  static_assert(alignof(T) == sizeof(uint4));
  static constexpr int kVectors = sizeof(T) / sizeof(uint4);

  DEVICE uint4& own(int i) { return vectors[i][threadIdx.x % kGroupThreads]; }

  uint4 vectors[kVectors][kGroupThreads];
  Ring<1> ring;
};
