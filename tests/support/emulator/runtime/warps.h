// What a warp's lanes do together: shuffles, votes, barriers and setmaxnreg.
#pragma once
#include <algorithm>

#include "ptx/sm90.cuh"
#include "runtime/releases.h"
#include "runtime/threads.h"

namespace emulator {

struct Warp {
  int live_lanes, registers;
  int arrived = 0;  // at `instruction`
  u64 meetings = 0;
  const char* instruction = nullptr;
  void* operands[32] = {};  // null for a lane that has exited
};

// The hardware counts whole warps at a barrier, however many of their lanes are left.
struct NamedBarrier {
  int arrived, expected;
  u64 phase;
  Signal signal;
};

Warp warps[kMaxThreads / 32];

struct BlockState {
  int live_warps, spare_registers;
  NamedBarrier named_barriers[16];
};

std::vector<BlockState> block_states;  // by rank

void reset_warps() {
  // A kernel that uses setmaxnreg starts with this many, given the kResident of hopper/roles.cuh.
  const int resident = block_threads == 256 ? 2 : 1;
  const int registers = std::min(256, 65536 / resident / block_threads / 8 * 8);
  std::fill_n(warps, thread_count / 32, Warp{32, registers});
  block_states.assign(cluster_size, {block_threads / 32});
}

void retire(const Thread& thread) {
  Warp& warp = warps[thread.id / 32];
  warp.operands[thread.id % 32] = nullptr;
  block_states[thread.id / block_threads].live_warps -= --warp.live_lanes == 0;
  --live_threads;
}

// Waits for the warp's live lanes. One of them then calls `execute` on the operands of all.
template <class Operands, class Execute>
void meet(const char* instruction, Operands& mine, Execute execute) {
  Warp& warp = warps[self->id / 32];
  if (warp.arrived++ && warp.instruction != instruction)
    fail("reaches %s while other lanes of its warp are at %s", instruction, warp.instruction);
  warp.instruction = instruction;
  warp.operands[self->id % 32] = &mine;
  const u64 meeting = warp.meetings;
  wait_until({"the rest of their warp"},
             [&] { return warp.meetings != meeting || warp.arrived == warp.live_lanes; });
  if (warp.meetings != meeting) return;
  execute([&](int lane) -> Operands& {
    if (!warp.operands[lane]) fail("%s needs lane %d, which has exited", instruction, lane);
    return *static_cast<Operands*>(warp.operands[lane]);
  });
  warp.arrived = 0;
  ++warp.meetings;
}

template <class Visit>
void for_live_lanes(Visit visit) {
  for (int lane = 0; lane < 32; ++lane)
    if (warps[self->id / 32].operands[lane]) visit(lane);
}

void require_full_mask(u32 mask) {
  if (mask != ~0u) fail("the lane mask is %#x; only full masks are emulated", mask);
}

u64 shuffle(u32 mask, u64 value, int lane) {
  require_full_mask(mask);
  struct {
    u64 value;
    int source;
    u64 result;
  } mine{value, lane & 31};
  meet("a shuffle", mine, [](auto lanes) {
    for_live_lanes([&](int i) { lanes(i).result = lanes(lanes(i).source).value; });
  });
  return mine.result;
}

// `expected` is 0 for __syncthreads, which expects the warps that have not exited.
void join_barrier(int id, int expected, bool wait) {
  BlockState& state = block_states[own_rank()];
  NamedBarrier& barrier = state.named_barriers[id];
  const auto try_release = [&] {
    if (barrier.arrived != (expected ? expected : 32 * state.live_warps)) return;
    barrier.arrived = 0;
    ++barrier.phase;
    barrier.signal.end_phase();
  };
  struct {
    int id;
    u64 phase;
  } mine{id};
  meet("a barrier", mine, [&](auto lanes) {
    if (barrier.arrived && barrier.expected != expected)
      fail("barrier %d is given %d threads here and %d elsewhere", id, expected, barrier.expected);
    for_live_lanes([&](int i) {
      if (lanes(i).id != id) fail("lanes of one warp are at barriers %d and %d", id, lanes(i).id);
      lanes(i).phase = barrier.phase;
    });
    barrier.expected = expected;
    barrier.arrived += 32;
    barrier.signal.arrive();
    try_release();
  });
  if (!wait) return;
  wait_until({id ? "barrier %d, of %d threads" : "__syncthreads", id, expected}, [&] {
    if (barrier.phase == mine.phase) try_release();  // a warp may have exited since
    return barrier.phase != mine.phase;
  });
  barrier.signal.acquire();
}

void join_named_barrier(int id, int expected, bool wait) {
  if (id < 1 || id > 15) fail("there is no named barrier %d", id);
  if (expected % 32 || expected < 32 || expected > block_threads)
    fail("barrier %d cannot count %d threads", id, expected);
  join_barrier(id, expected, wait);
}

void set_registers(int registers, bool grow) {
  Warp& warp = warps[self->id / 32];
  if (registers % 8 || registers < 24 || registers > 256 ||
      (grow ? registers < warp.registers : registers > warp.registers))
    fail("setmaxnreg cannot %s from %d to %d", grow ? "grow" : "shrink", warp.registers, registers);
  if (warp.live_lanes < 32) fail("setmaxnreg needs all the lanes of a warp");
  __syncwarp();
  if (self->id % 32 == 0) {
    int& spare_registers = block_states[own_rank()].spare_registers;
    const int more = registers - warp.registers;
    wait_until({"registers, to grow from %d to %d", warp.registers, registers},
               [&] { return more <= spare_registers; });
    spare_registers -= more;
    warp.registers = registers;
  }
  __syncwarp();
}

}  // namespace emulator

void __syncwarp() {
  int nothing;
  emulator::meet("__syncwarp", nothing, [](auto) {});
}

u32 __ballot_sync(u32 mask, bool vote) {
  emulator::require_full_mask(mask);
  u32 mine = vote;
  emulator::meet("a vote", mine, [](auto lanes) {
    u32 ballot = 0;
    emulator::for_live_lanes([&](int i) { ballot |= lanes(i) << i; });
    emulator::for_live_lanes([&](int i) { lanes(i) = ballot; });
  });
  return mine;
}

void __syncthreads() { emulator::join_barrier(0, 0, true); }
void barrier_wait(int id, int threads) { emulator::join_named_barrier(id, threads, true); }
void barrier_arrive(int id, int threads) { emulator::join_named_barrier(id, threads, false); }
