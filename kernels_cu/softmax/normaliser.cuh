// The online normaliser, and how the threads of a block merge theirs.
//
// A Normaliser holds the maximum of the values seen so far, and the sum of exp(value - maximum).
// Any two merge, so each thread makes its own, and a team of kTeam threads merges theirs.
//
// A thread takes kVectors 16-byte vectors at a time. They lie along the axis or, with kAcross,
// across it, and then each of a vector's elements belongs to a softmax of its own.
#pragma once
#include "tile/element.cuh"
#include "tile/fragment.cuh"
#include "tile/vector.cuh"

using Word = PLANNED;                        // an unsigned integer as wide as an element
constexpr int kTeam = PLANNED;               // the threads of a block that share a softmax
constexpr int kVectors = PLANNED;            // how many a thread holds at a time
constexpr bool kAcross = PLANNED_OR(false);  // whether vectors lie across the axis
constexpr bool kSkewed = PLANNED_OR(false);  // and start before their piece (share.cuh)

struct Normaliser {
  float maximum, sum;

  // A finite start keeps -inf - -inf out.
  static DEVICE Normaliser empty() { return {-0x1.fffffep127f, 0}; }

  DEVICE float weight(float value) const { return exp2_approx((value - maximum) * kLog2E); }

  DEVICE void raise_to(float value) {
    const float before = maximum;
    maximum = fmaxf(maximum, value);
    sum *= weight(before);
  }

  DEVICE void merge(const Normaliser& other) {
    raise_to(other.maximum);
    sum += other.sum * weight(other.maximum);
  }

  // The maximum itself adds 1 to the sum, so only a row of -inf has less, and it gives zeros.
  DEVICE float probability(float value) const {
    return weight(value) * reciprocal_approx(sum == 0 ? 1 : sum);
  }
};

constexpr int kRun = Row<Word>::kRun, kOwn = kAcross ? kRun : 1;  // the softmaxes of a thread
constexpr int kTeams = kThreads / kTeam, kSoftmaxes = kTeams * kOwn;
constexpr int kSpacing = kAcross ? kTeams : 1;  // of a team's threads, so that loads coalesce
constexpr int kInWarp = kSpacing >= 32 ? 1 : kTeam < 32 / kSpacing ? kTeam : 32 / kSpacing;

using Vectors = uint4[kVectors];
using Normalisers = Normaliser[kOwn];

struct Shared {
  Normaliser of_warps[kTeam / kInWarp][kSoftmaxes];
  u32 ticket;  // of streamed.cu
};
static_assert(sizeof(Shared) <= kSharedBytes);

DEVICE int team_index() { return kAcross ? threadIdx.x % kTeams : threadIdx.x / kTeam; }
DEVICE int member_index() { return threadIdx.x / kSpacing % kTeam; }

// Which of the block's softmaxes a thread's are. Only with kSkewed do a team's threads differ.
struct Seat {
  int skew;        // how many softmaxes early they start
  int begin, end;  // those that lie inside the row, and the block

  DEVICE bool holds(int own) const { return !kSkewed || (begin <= own && own < end); }

  DEVICE int softmax_index(int own) const {
    const u32 place = team_index() * kOwn + own - skew;
    return place % kOwn * kTeams + place / kOwn % kTeams;
  }
};

// Adds a zero that the compiler cannot see. It would otherwise keep the unpacked values from one
// use to the next, in twice the registers.
DEVICE void keep_packed(Vectors& vectors, u32 zero) {
  if constexpr (kIs16Bit<Element>) {
    UNROLL for (uint4& vector : vectors) {
      vector = {vector.x + zero, vector.y + zero, vector.z + zero, vector.w + zero};
    }
  }
}

DEVICE void clear(Normalisers& normalisers) {
  UNROLL for (Normaliser& normaliser : normalisers) normaliser = Normaliser::empty();
}

DEVICE void measure(Normalisers& normalisers, Vectors& vectors, u32 zero) {
  const auto value = [&](int i) { return element<Element>(vectors[i / kRun], i % kRun); };
  float highest[kOwn], sums[kOwn] = {};
  UNROLL for (int i = 0; i < kVectors * kRun; ++i) {
    highest[i % kOwn] = i < kOwn ? value(i) : fmaxf(highest[i % kOwn], value(i));
  }
  UNROLL for (int i = 0; i < kOwn; ++i) normalisers[i].raise_to(highest[i]);
  keep_packed(vectors, zero);
  UNROLL for (int i = 0; i < kVectors * kRun; ++i) {
    sums[i % kOwn] += normalisers[i % kOwn].weight(value(i));
  }
  UNROLL for (int i = 0; i < kOwn; ++i) normalisers[i].sum += sums[i];
  keep_packed(vectors, zero);
}

DEVICE uint4 normalise(const Normalisers& normalisers, const uint4& vector) {
  float values[kRun];
  UNROLL for (int i = 0; i < kRun; ++i) {
    values[i] = normalisers[i % kOwn].probability(element<Element>(vector, i));
  }
  return pack_vector<Element>(values);
}

DEVICE void merge_over_warp(Normaliser& normaliser) {
  float highest = normaliser.maximum;
  UNROLL for (int flip = 1; flip < kInWarp; flip *= 2) {
    highest = fmaxf(highest, __shfl_xor_sync(kAllLanes, highest, flip * kSpacing));
  }
  normaliser.raise_to(highest);
  UNROLL for (int flip = 1; flip < kInWarp; flip *= 2) {
    normaliser.sum += __shfl_xor_sync(kAllLanes, normaliser.sum, flip * kSpacing);
  }
}

// Of kCount normalisers that lie kSoftmaxes apart.
template <int kCount>
DEVICE Normaliser merged(const Normaliser* first) {
  Normaliser each[kCount], result = Normaliser::empty();
  UNROLL for (int i = 0; i < kCount; ++i) {
    each[i] = first[i * kSoftmaxes];
    result.maximum = fmaxf(result.maximum, each[i].maximum);
  }
  UNROLL for (const Normaliser& other : each) {
    result.sum += other.sum * result.weight(other.maximum);
  }
  return result;
}

// A normaliser for each of the block's softmaxes, once the warps' have been merged.
DEVICE Normaliser* of_block() { return shared_memory<Shared>().of_warps[0]; }

// Merges each team's normalisers into `totals`, a thread for each. It has a block-wide barrier.
DEVICE void gather(Normaliser* totals, Normalisers& normalisers, const Seat& seat) {
  auto& of_warps = shared_memory<Shared>().of_warps;
  UNROLL for (Normaliser& normaliser : normalisers) merge_over_warp(normaliser);
  if (member_index() % kInWarp == 0) {
    UNROLL for (int i = 0; i < kOwn; ++i) {
      if (seat.holds(i)) of_warps[member_index() / kInWarp][seat.softmax_index(i)] = normalisers[i];
    }
  }
  __syncthreads();
  NO_UNROLL for (int i = threadIdx.x; i < kSoftmaxes; i += kThreads) {
    totals[i] = merged<kTeam / kInWarp>(&of_warps[0][i]);
  }
}

// After a block-wide barrier, each thread takes its own from `of_block`.
DEVICE void take_totals(Normalisers& normalisers, const Seat& seat) {
  __syncthreads();
  UNROLL for (int i = 0; i < kOwn; ++i) normalisers[i] = of_block()[seat.softmax_index(i)];
}

DEVICE void merge_over_team(Normalisers& normalisers, const Seat& seat) {
  if constexpr (kTeam == kInWarp) {
    UNROLL for (Normaliser& normaliser : normalisers) merge_over_warp(normaliser);
  } else {
    gather(of_block(), normalisers, seat);
    take_totals(normalisers, seat);
  }
}
