// Checks each access to global and shared memory.
#pragma once
#include <algorithm>

#include "runtime/releases.h"
#include "runtime/threads.h"

namespace emulator {

// An access needs a permission that is at least as high. memory.py writes the same numbers.
enum Access : u8 { kRead = 1, kWrite = 2 };

const char* verb(Access access) { return access == kRead ? "reads" : "writes"; }

// ---- Global memory: all buffers in one mapping, with a permission for each byte.

struct Buffer {
  const char* name;
  u64 address;  // of its first element
};

std::vector<Buffer> buffers;
u64 global_start, global_bytes;
const u8* permissions;

[[noreturn]] void fail_global(u64 address, u64 bytes, Access access, const char* problem) {
  const auto offset = [&](const Buffer& buffer) { return i64(address - buffer.address); };
  const Buffer& nearest = *std::min_element(buffers.begin(), buffers.end(), [&](auto& a, auto& b) {
    return llabs(offset(a)) < llabs(offset(b));
  });
  fail("%s %llu bytes at %s%+lld: %s", verb(access), bytes, nearest.name, offset(nearest), problem);
}

void check_global(u64 address, u64 bytes, Access access, u64 alignment = 1) {
  const u64 offset = address - global_start;
  const bool mapped = offset < global_bytes && bytes <= global_bytes - offset;
  u8 permission = mapped ? kWrite : 0;
  for (u64 i = 0; mapped && i < bytes; ++i)
    permission = std::min(permission, permissions[offset + i]);
  if (permission < access)
    fail_global(address, bytes, access, permission ? "read-only" : "out of bounds");
  if (address % alignment) fail_global(address, bytes, access, "misaligned");
}

// ---- Shared memory, with the last write to each 16 bytes of it.

constexpr u32 kSharedWindow = 1 << 24;  // what shared_address can express
constexpr u32 kSharedBase = 1024;       // the hardware keeps the first kilobyte
constexpr u32 kRankStride = 1 << 18;    // from one block of a cluster to the next

struct Chunk {
  bool incoming;  // a copy to it is in flight
  bool from_tma;  // and so needs no proxy fence
  int writer;
  u64 written_at;
};

alignas(1024) u8 shared_window[kSharedWindow];
std::vector<Chunk> chunks;
u32 shared_bytes;
u64 now = 1, fenced_at[kMaxThreads];  // the clock ticks at each fence and wgmma

void* shared_start() { return shared_window + kSharedBase + own_rank() * kRankStride; }

bool is_shared(const void* pointer) { return u64(pointer) - u64(shared_window) < kSharedWindow; }

Chunk& chunk_at(u32 address) { return chunks[(address - kSharedBase) / 16]; }

void reset_shared() {
  const u32 bytes = (cluster_size - 1) * kRankStride + shared_bytes;
  memset(shared_window + kSharedBase, 0xff, bytes);  // NaN in every floating-point type
  chunks.assign((bytes + 15) / 16, {});
}

void check_shared(u32 address, u32 bytes, Access access, u32 alignment = 1, bool by_copy = false) {
  const i64 offset = i64(address) - kSharedBase;
  const auto refuse = [&](const char* problem) {
    fail("%s %u bytes at shared%+lld: %s", verb(access), bytes, offset, problem);
  };
  if (offset < 0 || offset / kRankStride >= cluster_size ||
      offset % kRankStride + bytes > shared_bytes)
    refuse("out of bounds");
  if (address % alignment) refuse("misaligned");
  for (u32 at = address / 16 * 16; at < address + bytes; at += 16) {
    Chunk& chunk = chunk_at(at);
    if (chunk.incoming) refuse("a copy to there is still in flight");
    if (access == kRead) continue;
    check_released(at - kSharedBase, offset / kRankStride, by_copy);
    chunk = {false, false, self->id, now};
  }
}

// TMA and wgmma exchange the 16-byte chunks of a row by the row's place in each 1024 bytes.
u32 swizzle(u32 address, u32 swizzle_bytes) {
  return swizzle_bytes ? address ^ (address >> 3 & (swizzle_bytes - 16)) : address;
}

}  // namespace emulator

u32 shared_address(const void* pointer) {
  if (!emulator::is_shared(pointer))
    emulator::fail("%p is out of bounds of shared memory", pointer);
  return static_cast<const u8*>(pointer) - emulator::shared_window;
}

void fence_async_proxy() { emulator::fenced_at[emulator::self->id] = emulator::now++; }
