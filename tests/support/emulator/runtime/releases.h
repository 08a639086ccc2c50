// Finds a stage that is released while a product still reads it, whatever the schedule.
//
// Barriers carry vector clocks, which count the products that each warp has waited for. Whoever
// overwrites an operand must have learnt through them that its readers are done, or it is a race.
//
// A copy must learn it from its claim: the waits that its thread has made since its earlier copies.
// Without that rule, an early release passes wherever another ring happens to hold the copy back.
#pragma once
#include <algorithm>
#include <utility>

#include "runtime/threads.h"

namespace emulator {

using FourWarps [[gnu::vector_size(16)]] = int;  // a number for each warp of a warpgroup

FourWarps larger(FourWarps a, FourWarps b) { return a > b ? a : b; }

struct Progress {
  FourWarps waited;   // products
  FourWarps arrived;  // whether the warp said so itself, and not through another
};

using Clock = std::vector<Progress>;  // by warpgroup of the cluster

void clear(Clock& clock) { clock.assign((thread_count + 127) / 128, Progress{}); }

void merge(Clock& clock, const Clock& other) {
  Progress* own = clock.data();
  for (const Progress& news : other) {
    *own = {larger(own->waited, news.waited), own->arrived | news.arrived};
    ++own;
  }
}

struct Claim {
  Clock clock;
  bool used;  // by a copy, so the next wait begins another
};

int products_waited[kMaxThreads];
Claim claims[kMaxThreads];
Clock learnt[kMaxThreads / 32];  // the lanes of a warp share what they learn

// What a barrier passes from those who arrive to those who wait.
class Signal {
 public:
  void arrive() {
    const Clock& known = learnt[self->id / 32];
    open.resize(known.size());
    for (size_t group = 0; group < known.size(); ++group)
      open[group].waited = larger(open[group].waited, known[group].waited);
    Progress& own = open[self->id / 128];
    const int warp = self->id / 32 % 4;
    own.waited[warp] = std::max<int>(own.waited[warp], products_waited[self->id]);
    own.arrived[warp] = true;
  }

  void end_phase() { ended = open; }

  void acquire() const {
    Claim& claim = claims[self->id];
    if (std::exchange(claim.used, false)) clear(claim.clock);
    merge(claim.clock, ended);
    merge(learnt[self->id / 32], ended);
  }

 private:
  Clock open, ended;
};

// For each warpgroup of a block and each 16 bytes of the cluster's shared memory: the last product
// in which each warp read them, counting from 1. Empty until the warpgroup has issued one.
std::vector<FourWarps> last_reads[8];

void reset_releases() {
  for (auto& reads : last_reads) reads.clear();
  std::fill_n(products_waited, thread_count, 0);
  for (int id = 0; id < thread_count; ++id) clear(claims[id].clock);
  for (int warp = 0; warp < thread_count / 32; ++warp) clear(learnt[warp]);
}

// `offset` is into the shared memory of the cluster, and lies in the block of rank `rank`.
inline void check_released(u32 offset, u32 rank, bool by_copy) {
  const u32 id = self->id, groups = u32(block_threads) / 128;
  for (u32 i = 0, group = rank * groups; i < groups; ++i, ++group) {
    if (last_reads[i].empty()) continue;
    const auto refuse = [&](FourWarps warps, const char* problem) {
      if (!__builtin_bit_cast(__int128, warps)) return;
      int warp = 0;
      while (!warps[warp]) ++warp;
      fail("overwrites shared+%u, an operand of a wgmma that warp %u of block %u %s", offset,
           4 * i + warp, block + rank, problem);
    };
    const FourWarps reads = last_reads[i][offset / 16];
    const FourWarps own = FourWarps{0, 1, 2, 3} == int(id / 32 - 4 * group);
    refuse(reads > (own ? products_waited[id] : learnt[id / 32][group].waited),
           "may still have in flight: no barrier follows its wait for it");
    const Progress& claimed = claims[id].clock[group];
    if (by_copy)
      refuse(claimed.arrived && !own && reads > claimed.waited,
             "had in flight when it released the stage");
  }
}

}  // namespace emulator
