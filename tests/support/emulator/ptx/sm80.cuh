// The host's version of kernels_cu/ptx/sm80.cuh. What is only declared is defined in runtime/.
#pragma once
#include "ptx/base.cuh"

namespace emulator {

void copy_async_wait(int pending);
void load_matrices(u32* matrices, const void* row, bool transposed);

}  // namespace emulator

void copy_async(void* target, const void* source, bool valid);
void copy_async_commit();

template <int kPending>
void copy_async_wait() {
  emulator::copy_async_wait(kPending);
}

template <bool kTransposed>
void load_matrices(u32 (&matrices)[4], const void* row) {
  emulator::load_matrices(matrices, row, kTransposed);
}

template <bool kTransposed>
void load_matrices(u32 (&matrices)[2], const void* row) {
  u32 all[4];
  emulator::load_matrices(all, row, kTransposed);
  matrices[0] = all[0], matrices[1] = all[1];
}

inline u32 transpose_matrix(u32 pair) {
  const int lane = threadIdx.x % 32, column = lane / 4;
  const auto from_row = [&](int row) {
    return __shfl_sync(~0u, pair, 4 * row + column / 2) >> column % 2 * 16 & 0xffff;
  };
  const u32 low = from_row(lane % 4 * 2);
  return low | from_row(lane % 4 * 2 + 1) << 16;
}

template <bool kKeepsNan>
u32 round_to_tf32(float value) {
  return kKeepsNan && value != value ? 0x7fffe000 : (__float_as_uint(value) + 0x1000) & 0xffffe000;
}

void mma(f16, float* d, const u32* a, u32 b0, u32 b1);
void mma(bf16, float* d, const u32* a, u32 b0, u32 b1);
void mma(float, float* d, const u32* a, u32 b0, u32 b1);
void mma(double* d, const double* a, double b0, double b1);
