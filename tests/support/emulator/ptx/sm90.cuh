// The host's version of kernels_cu/ptx/sm90.cuh. What is only declared is defined in runtime/.
#pragma once
#include "ptx/e4m3.cuh"

struct Mbarrier {
  u64 state;
};

// Filled in by tensor_map.py. Axes run innermost first, and strides[0] is the item size.
struct alignas(64) TensorMap {
  u64 address, shape[5], strides[5];
  u32 box[5], rank, swizzle_bytes;
};

namespace emulator {

enum class Type { kF16, kBf16, kE4m3, kS8 };

// What the 128 threads that issue a wgmma must agree on.
struct WgmmaForm {
  u64 a, b;  // descriptors
  int n;
  Type type;
  bool a_in_registers, transposed_a, transposed_b, accumulate;
};

constexpr Type type_of(f16) { return Type::kF16; }
constexpr Type type_of(bf16) { return Type::kBf16; }
constexpr Type type_of(e4m3) { return Type::kE4m3; }
constexpr Type type_of(s8) { return Type::kS8; }

float sum_of(...);
int sum_of(s8);

void tma_load(void* target, const TensorMap& map, Mbarrier& barrier, const int* corner, u32 rank);
void set_registers(int registers, bool grow);
void wgmma(WgmmaForm form, void* d, const u32* a);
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
void store_transposed_matrices(void* column, const u32* matrices);

inline int fma_to_integer(int a, float b, int c) {
  const double exact = double(a) * b + c;
  return exact < 0 ? -0x7fffffff : exact < 0x1p24 ? int(__builtin_rint(exact)) : 0x7fffffff;
}

inline u32 pack_saturated(int a, int b, int c, int d) {
  const auto byte = [](int x) -> u32 { return min(max(x, 0), 255); };
  return byte(a) | byte(b) << 8 | byte(c) << 16 | byte(d) << 24;
}

inline void wgmma_fence() {}
void wgmma_commit();

template <int kPending>
void wgmma_wait() {
  emulator::wgmma_wait(kPending);
}

inline void pin(float&) {}
inline void pin(int&) {}
inline void pin(u32&) {}

template <class T, int N>
struct Wgmma {
  static_assert(N % 8 == 0 && 8 <= N && N <= 256);
  static constexpr emulator::Type kType = emulator::type_of(T{});
  static_assert(kType != emulator::Type::kS8 || N <= 32 || N % 16 == 0);
  using Sum = decltype(emulator::sum_of(T{}));

  template <bool kTransposedA, bool kTransposedB>
  static void from_shared(Sum (&d)[N / 2], u64 a, u64 b, bool accumulate) {
    static_assert(sizeof(T) == 2 || !(kTransposedA || kTransposedB));
    emulator::wgmma({a, b, N, kType, false, kTransposedA, kTransposedB, accumulate}, d, nullptr);
  }

  template <bool kTransposedB>
  static void from_registers(Sum (&d)[N / 2], const u32* a, u64 b, bool accumulate) {
    static_assert(sizeof(T) == 2 || !kTransposedB);
    emulator::wgmma({0, b, N, kType, true, false, kTransposedB, accumulate}, d, a);
  }
};
