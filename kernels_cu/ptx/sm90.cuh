// Hopper's instructions (sm_90a): mbarrier, TMA, named barriers, setmaxnreg and wgmma.
#pragma once
#include "ptx/e4m3.cuh"

// ---- mbarrier: a phase ends when all arrivals are in and all expected bytes have landed.

struct Mbarrier {
  u64 state;
};

DEVICE void mbarrier_init(Mbarrier& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)),
               "r"(arrivals)
               : "memory");
}

DEVICE void mbarrier_arrive(Mbarrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&barrier))
               : "memory");
}

DEVICE void mbarrier_arrive_expecting(Mbarrier& barrier, u32 bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)),
      "r"(bytes)
      : "memory");
}

// Waits until the phase of this parity has ended. On a new barrier, parity 1 passes at once.
DEVICE void mbarrier_wait(Mbarrier& barrier, u32 parity) {
  asm volatile(
      "{.reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again;}" ::"r"(shared_address(&barrier)),
      "r"(parity)
      : "memory");
}

// Whether that wait would pass at once.
DEVICE bool mbarrier_test(Mbarrier& barrier, u32 parity) {
  u32 done;
  asm volatile(
      "{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
      : "=r"(done)
      : "r"(shared_address(&barrier)), "r"(parity)
      : "memory");
  return done;
}

// ---- TMA: copies that one thread starts and that report their bytes to an mbarrier.

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// Loads the box whose corner is (x, y, z), innermost axis first. Outside the tensor it reads zeros.
DEVICE void tma_load(void* target, const TensorMap& map, Mbarrier& barrier, int x, int y, int z) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5}], [%2];" ::"r"(shared_address(target)),
      "l"(&map), "r"(shared_address(&barrier)), "r"(x), "r"(y), "r"(z)
      : "memory");
}

DEVICE void tma_load(void* target, const TensorMap& map, Mbarrier& barrier, int x, int y, int z,
                     int u, int v) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(shared_address(target)),
      "l"(&map), "r"(shared_address(&barrier)), "r"(x), "r"(y), "r"(z), "r"(u), "r"(v)
      : "memory");
}

// The same, for data that L2 should evict first.
DEVICE void tma_load_once(void* target, const TensorMap& map, Mbarrier& barrier, int x, int y,
                          int z) {
  asm volatile(
      "{.reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;\n"
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, %5}], [%2], policy;}" ::"r"(shared_address(target)),
      "l"(&map), "r"(shared_address(&barrier)), "r"(x), "r"(y), "r"(z)
      : "memory");
}

// Brings the same box into L2. It is only a hint.
DEVICE void tma_prefetch(const TensorMap& map, int x, int y, int z) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map), "r"(x),
               "r"(y), "r"(z));
}

DEVICE void tma_prefetch(const TensorMap& map, int x, int y, int z, int u, int v) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map),
               "r"(x), "r"(y), "r"(z), "r"(u), "r"(v));
}

// Loads contiguous memory. Both addresses and the size are multiples of 16 bytes.
DEVICE void bulk_load(void* target, const void* source, u32 bytes, Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(target)),
      "l"(source), "r"(bytes), "r"(shared_address(&barrier))
      : "memory");
}

// Lets wgmma and TMA see what this thread has written to shared memory.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// ---- Warps and warpgroups.

// True in one lane of the warp. Unlike a test of the lane's index, it tells the compiler that what
// follows is uniform, which TMA's operands must be.
DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// Named barriers 1 to 15; __syncthreads uses 0. `threads` counts those who wait and who arrive.
DEVICE void barrier_wait(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

DEVICE void barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// A whole warpgroup gives registers to the block's pool, or waits to take them from it.
template <int kRegisters>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Stores four 8 x 8 matrices of 16-bit values. Lane l points at row l % 8 of matrix l / 8.
DEVICE void store_matrices(void* row, const u32* matrices) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
      "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
      : "memory");
}

// The same, but lane l points at where column l % 8 of matrix l / 8 goes.
DEVICE void store_transposed_matrices(void* column, const u32* matrices) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(column)),
               "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
               : "memory");
}

// ---- Integers.

// a * b + c, rounded to the nearest integer, for a and c from 0 to 2^24. It is one FMA, for the
// bits of such an integer are a float in proportion to it. A negative result is only some negative
// number, and NaN is a large one. A greater a, up to 0x7f7fffff, counts as at least what it is.
DEVICE int fma_to_integer(int a, float b, int c) {
  int result;
  asm("fma.rn.f32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "f"(b), "r"(c));
  return result;
}

// Four integers, each clamped to a byte, the first in the lowest.
DEVICE u32 pack_saturated(int a, int b, int c, int d) {
  u32 word;
  asm("{.reg .b32 high; cvt.pack.sat.u8.s32.b32 high, %4, %3, 0;"
      " cvt.pack.sat.u8.s32.b32 %0, %2, %1, high;}"
      : "=r"(word)
      : "r"(a), "r"(b), "r"(c), "r"(d));
  return word;
}

// ---- wgmma: asynchronous 64 x N products over 32 bytes of K, issued by a warpgroup's four warps.

// Orders earlier register accesses before the products that follow.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most kPending of this warp's committed groups are unfinished.
template <int kPending>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving accesses to a register across a fence or a wait.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin(int& value) { asm volatile("" : "+r"(value)::"memory"); }
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

// d = a x b + (accumulate ? d : 0), with operands of type T. A descriptor names shared memory, and
// "transposed" means that its contiguous axis is M or N rather than K.
//
//   template <bool kTransposedA, bool kTransposedB>
//   static void from_shared(float (&d)[N / 2], u64 a, u64 b, bool accumulate);
//   template <bool kTransposedB>
//   static void from_registers(float (&d)[N / 2], const u32* a, u64 b, bool accumulate);
//
// T is f16, bf16, e4m3 or s8. The last two cannot be transposed, and a register of A holds four
// neighbours along K. With s8, d is of int, and an N over 32 is a multiple of 16. With e4m3, the
// terms and d are cut off 13 bits below the largest, so a long sum must move to other registers.
//
// The instruction spells out each of its registers, so cuflash/_cuda/source.py writes the next
// header, with one specialisation for each N that the kernel uses.
template <class T, int N>
struct Wgmma;
#include "ptx/wgmma.cuh"
