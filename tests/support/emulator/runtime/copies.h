// Asynchronous copies and mbarriers. A copy lands only when a thread cannot go on without it.
#pragma once
#include <deque>

#include "ptx/sm80.cuh"
#include "ptx/sm90.cuh"
#include "runtime/memory.h"

namespace emulator {

// 16 bytes on their way to shared memory.
struct Piece {
  u32 target;
  u8 data[16];
};

// Claims the target, and takes `bytes` from the source with zeros after them.
Piece start_piece(u32 target, u64 source, u32 bytes) {
  Piece piece{target};
  check_shared(target, 16, kWrite, 16, true);
  claims[self->id].used = true;
  chunk_at(target).incoming = true;
  if (bytes) {
    check_global(source, bytes, kRead, 16);
    memcpy(piece.data, reinterpret_cast<const void*>(source), bytes);
  }
  return piece;
}

void land(const Piece& piece, bool from_tma) {
  memcpy(shared_window + piece.target, piece.data, 16);
  Chunk& chunk = chunk_at(piece.target);
  chunk = {false, from_tma, chunk.writer, now};
}

// ---- cp.async: each thread's committed groups, oldest first, then its open one.

std::vector<std::vector<Piece>> copy_groups[kMaxThreads];

void copy_async_wait(int pending) {
  auto& groups = copy_groups[self->id];
  for (; int(groups.size()) - 1 > pending; groups.erase(groups.begin()))
    for (const Piece& piece : groups.front()) land(piece, false);
}

// ---- mbarrier

struct Phase {
  int arrivals, missing_arrivals;
  i64 missing_bytes = 0;
  u32 parity = 0;
  int waiters = 0;  // for this phase to end
  Signal signal;

  void end_if_complete() {
    if (missing_arrivals || missing_bytes) return;
    missing_arrivals = arrivals;
    parity ^= 1;
    waiters = 0;
    signal.end_phase();
  }
};

std::map<u32, Phase> mbarriers;

Phase& phase_of(Mbarrier& barrier) {
  const u32 address = shared_address(&barrier);
  const auto found = mbarriers.find(address);
  if (found == mbarriers.end())
    fail("the mbarrier at shared+%u is not initialised", address - kSharedBase);
  if (barrier.state != address)
    fail("the mbarrier at shared+%u was overwritten", address - kSharedBase);
  return found->second;
}

// ---- TMA

struct BulkCopy {
  Phase* phase;
  std::vector<Piece> pieces;
};

std::deque<BulkCopy> bulk_copies;

void tma_load(void* target, const TensorMap& map, Mbarrier& barrier, const int* corner, u32 rank) {
  if (rank != map.rank) fail("a TMA load of rank %u uses a tensor map of rank %u", rank, map.rank);
  const u32 start = shared_address(target), itemsize = map.strides[0], per_piece = 16 / itemsize;
  if (start % 128) fail("the TMA target shared+%u is misaligned", start - kSharedBase);
  if (corner[0] % int(per_piece))
    fail("the TMA box is misaligned: it starts at element %d", corner[0]);
  u32 elements = 1;
  for (u32 axis = 0; axis < rank; ++axis) elements *= map.box[axis];
  BulkCopy copy{&phase_of(barrier)};
  copy.pieces.reserve(elements / per_piece);
  u32 place[5] = {};  // in the box
  for (u32 element = 0; element < elements; element += per_piece) {
    u64 source = map.address, inside = per_piece;
    for (u32 axis = 0; axis < rank; ++axis) {
      const u64 index = i64(corner[axis]) + place[axis];
      source += index * map.strides[axis];
      if (index >= map.shape[axis])
        inside = 0;
      else if (axis == 0)
        inside = std::min(inside, map.shape[0] - index);
    }
    const u32 address = swizzle(start + element * itemsize, map.swizzle_bytes);
    copy.pieces.push_back(start_piece(address, source, inside * itemsize));
    place[0] += per_piece;
    for (u32 axis = 0; axis + 1 < rank && place[axis] == map.box[axis]; ++place[++axis])
      place[axis] = 0;
  }
  bulk_copies.push_back(std::move(copy));
}

// Lands the oldest copy whose mbarrier is being waited for, if there is one.
bool finish_bulk_copy() {
  const auto copy = std::find_if(bulk_copies.begin(), bulk_copies.end(),
                                 [](const BulkCopy& copy) { return copy.phase->waiters; });
  if (copy == bulk_copies.end()) return false;
  for (const Piece& piece : copy->pieces) land(piece, true);
  copy->phase->missing_bytes -= 16 * copy->pieces.size();
  copy->phase->end_if_complete();
  bulk_copies.erase(copy);
  return true;
}

void reset_copies() {
  std::fill_n(copy_groups, thread_count, std::vector<std::vector<Piece>>(1));
  mbarriers.clear();
}

}  // namespace emulator

void copy_async(void* target, const void* source, bool valid) {
  using namespace emulator;
  copy_groups[self->id].back().push_back(
      start_piece(shared_address(target), u64(source), 16 * valid));
}

void copy_async_commit() { emulator::copy_groups[emulator::self->id].emplace_back(); }

void mbarrier_init(Mbarrier& barrier, int arrivals) {
  using namespace emulator;
  const u32 address = shared_address(&barrier);
  check_shared(address, 8, kWrite, 8);
  if (arrivals < 1 || arrivals >= 1 << 20) fail("an mbarrier cannot count %d arrivals", arrivals);
  barrier.state = address;
  mbarriers[address] = {arrivals, arrivals};
}

void mbarrier_arrive_expecting(Mbarrier& barrier, u32 bytes) {
  emulator::Phase& phase = emulator::phase_of(barrier);
  if (!phase.missing_arrivals--)
    emulator::fail("one arrival too many at an mbarrier of %d", phase.arrivals);
  phase.missing_bytes += bytes;
  phase.signal.arrive();
  phase.end_if_complete();
}

void mbarrier_wait(Mbarrier& barrier, u32 parity) {
  using namespace emulator;
  if (parity > 1) fail("an mbarrier has no parity %u", parity);
  Phase& phase = phase_of(barrier);
  phase.waiters += phase.parity == parity;
  const int offset = shared_address(&barrier) - kSharedBase;
  wait_until({"the mbarrier at shared+%d, parity %d", offset, int(parity)},
             [&] { return phase.parity != parity; });
  phase.signal.acquire();
}

bool mbarrier_test(Mbarrier& barrier, u32 parity) {
  const emulator::Phase& phase = emulator::phase_of(barrier);
  if (phase.parity != parity) phase.signal.acquire();
  return phase.parity != parity;
}

void bulk_load(void* target, const void* source, u32 bytes, Mbarrier& barrier) {
  using namespace emulator;
  if (bytes % 16) fail("a bulk load of %u bytes is misaligned", bytes);
  BulkCopy copy{&phase_of(barrier)};
  for (u32 offset = 0; offset < bytes; offset += 16)
    copy.pieces.push_back(start_piece(shared_address(target) + offset, u64(source) + offset, 16));
  bulk_copies.push_back(std::move(copy));
}
