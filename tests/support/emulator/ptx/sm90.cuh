// The host's version of kernels_cu/ptx/sm90.cuh. What is only declared is defined in runtime/.
#pragma once
#include "ptx/base.cuh"

struct Mbarrier {
  u64 state;
};

// Filled in by tensor_map.py. Axes run innermost first, and strides[0] is the item size.
struct alignas(64) TensorMap {
  u64 address, shape[5], strides[5];
  u32 box[5], rank, swizzle_bytes;
};

namespace emulator {

// What the 128 threads that issue a wgmma must agree on.
struct WgmmaForm {
  u64 a, b;  // descriptors
  int n;
  bool is_bf16, a_in_registers, transposed_a, transposed_b, accumulate;
};

constexpr bool is_bf16(f16) { return false; }
constexpr bool is_bf16(bf16) { return true; }

void tma_load(void* target, const TensorMap& map, Mbarrier& barrier, const int* corner, u32 rank);
void set_registers(int registers, bool grow);
void wgmma(WgmmaForm form, float* d, const u32* a);
void wgmma_wait(int pending);

}  // namespace emulator

void mbarrier_init(Mbarrier& barrier, int arrivals);
void mbarrier_arrive_expecting(Mbarrier& barrier, u32 bytes);
inline void mbarrier_arrive(Mbarrier& barrier) { mbarrier_arrive_expecting(barrier, 0); }
void mbarrier_wait(Mbarrier& barrier, u32 parity);
bool mbarrier_test(Mbarrier& barrier, u32 parity);

template <class... Coordinates>
void tma_load(void* target, const TensorMap& map, Mbarrier& barrier, Coordinates... coordinates) {
  const int corner[] = {int(coordinates)...};
  emulator::tma_load(target, map, barrier, corner, sizeof...(coordinates));
}

inline void tma_load_once(void* target, const TensorMap& map, Mbarrier& barrier, int x, int y,
                          int z) {
  tma_load(target, map, barrier, x, y, z);
}

template <class... Coordinates>
void tma_prefetch(const TensorMap&, Coordinates...) {}

void bulk_load(void* target, const void* source, u32 bytes, Mbarrier& barrier);
void fence_async_proxy();

inline bool elect_one() { return threadIdx.x % 32 == 0; }

void barrier_wait(int id, int threads);
void barrier_arrive(int id, int threads);

template <int kRegisters>
void shrink_registers() {
  emulator::set_registers(kRegisters, false);
}

template <int kRegisters>
void grow_registers() {
  emulator::set_registers(kRegisters, true);
}

void store_matrices(void* row, const u32* matrices);

inline void wgmma_fence() {}
void wgmma_commit();

template <int kPending>
void wgmma_wait() {
  emulator::wgmma_wait(kPending);
}

inline void pin(float&) {}
inline void pin(u32&) {}

template <class T, int N>
struct Wgmma {
  static_assert(N % 8 == 0 && 8 <= N && N <= 256);
  static constexpr bool kBf16 = emulator::is_bf16(T{});

  template <bool kTransposedA, bool kTransposedB>
  static void from_shared(float (&d)[N / 2], u64 a, u64 b, bool accumulate) {
    emulator::wgmma({a, b, N, kBf16, false, kTransposedA, kTransposedB, accumulate}, d, nullptr);
  }

  template <bool kTransposedB>
  static void from_registers(float (&d)[N / 2], const u32* a, u64 b, bool accumulate) {
    emulator::wgmma({0, b, N, kBf16, true, false, kTransposedB, accumulate}, d, a);
  }
};
