// Dropout, from a counter-based generator: both passes work the bits out, and none are stored.
//
// One call of Philox2x32-7 decides the four entries (i, j), (i, j + 8), (i + 8, j), (i + 8, j + 8)
// with 16 bits each. A lane holds all four whether or not its fragment is transposed.
#pragma once
#include "attention/common/work.cuh"

DEVICE uint2 philox(uint2 counter, u32 key) {
  UNROLL for (int round = 0; round < 7; ++round, key += 0x9e3779b9) {
    const u64 product = u64(0xd256d193) * counter.x;
    counter = {u32(product >> 32) ^ key ^ counter.y, u32(product)};
  }
  return counter;
}

// The entries at some distances from a position in the first 8 x 8 of a 16 x 16 block.
class Dropout {
 public:
  DEVICE Dropout(const Problem& problem, const Position& at) : drop_below(problem.drop_below) {
    if constexpr (kDropout) {
      uint2 seed = {u32(problem.host_seed), u32(problem.host_seed >> 32)};
      if (problem.seed.data)
        seed = {problem.at<u32>(problem.seed, at.example, 0),
                problem.at<u32>(problem.seed, at.example, 1)};
      const Origin origin(problem, at.example);
      stream = philox(philox(seed, origin.id + at.id), origin.head + at.head);
      i = origin.i + at.i, j = origin.j + at.j;
      if constexpr (kGathered) further = j % 16, j -= further;
    }
  }

  // The compiler shares one call of the generator among its four entries.
  DEVICE bool keeps(int di, int dj) const {
    if constexpr (kGathered) dj += further;
    const uint2 words = philox({stream.x ^ u32(i + (di & ~8)), stream.y ^ u32(j + (dj & ~8))}, 0);
    const u32 word = di & 8 ? words.y : words.x;
    return (dj & 8 ? word : word << 16) >= drop_below;  // the threshold is in the high half
  }

 private:
  const u32 drop_below;
  int i, j;
  int further;  // with kGathered, whose tiles start at any key: how far the position lies past j
  uint2 stream;
};
