// The kernel is compiled for GCC's thread and alignment sanitizers, which put a call before each
// load and store. These functions answer the calls in place of the sanitizers' own libraries.
#pragma once
#include "runtime/memory.h"
#include "runtime/wgmma.h"

extern "C" const char __executable_start, edata;  // from the linker: around the constants

namespace emulator {

inline void check_access(const void* pointer, u64 bytes, Access access) {
  const u64 address = u64(pointer);
  if (address - u64(self->stack) < kStackBytes) return check_registers(address, bytes, access);
  if (is_shared(pointer)) return check_shared(shared_address(pointer), bytes, access);
  const bool constant = address - u64(params) < params_bytes ||
                        (address >= u64(&__executable_start) && address < u64(&edata));
  if (!constant || access == kWrite) check_global(address, bytes, access);
}

}  // namespace emulator

extern "C" {

#define DEFINE_HOOKS(bytes)                                                                 \
  void __tsan_read##bytes(void* at) { emulator::check_access(at, bytes, emulator::kRead); } \
  void __tsan_write##bytes(void* at) { emulator::check_access(at, bytes, emulator::kWrite); }
DEFINE_HOOKS(1)
DEFINE_HOOKS(2)
DEFINE_HOOKS(4)
DEFINE_HOOKS(8)
DEFINE_HOOKS(16)
#undef DEFINE_HOOKS

void __tsan_read_range(void* at, u64 bytes) { emulator::check_access(at, bytes, emulator::kRead); }
void __tsan_write_range(void* at, u64 bytes) {
  emulator::check_access(at, bytes, emulator::kWrite);
}
void __tsan_init() {}

void __ubsan_handle_type_mismatch_v1_abort(void*, void* at) {
  emulator::fail("misaligned access at %p", at);
}
void __ubsan_handle_out_of_bounds_abort(void*, i64 index) {
  emulator::fail("array index %lld is out of bounds", index);
}

}  // extern "C"
