// A warp's matrix instructions: ldmatrix, stmatrix and mma.sync.
//
// Products are summed in float, rounding to nearest. The tensor cores truncate their sums, so the
// last bits differ.
#pragma once
#include "ptx/sm80.cuh"
#include "runtime/memory.h"
#include "runtime/numbers.h"
#include "runtime/warps.h"

namespace emulator {

void load_matrices(u32* matrices, const void* row, bool transposed) {
  check_shared(shared_address(row), 16, kRead, 16);
  struct {
    u16 row[8];
    u32* matrices;
  } mine{{}, matrices};
  memcpy(mine.row, row, 16);
  meet("ldmatrix", mine, [&](auto lanes) {
    for (int lane = 0; lane < 32; ++lane)
      for (int matrix = 0; matrix < 4; ++matrix) {
        const auto at = [&](int i, int j) -> u32 {
          return transposed ? lanes(8 * matrix + j).row[i] : lanes(8 * matrix + i).row[j];
        };
        lanes(lane).matrices[matrix] = at(lane / 4, lane % 4 * 2) | at(lane / 4, lane % 4 * 2 + 1)
                                                                        << 16;
      }
  });
}

// The values in one register of an operand, consecutive along K.
template <class T>
void unpack(T type, u32 word, float* values, int stride) {
  for (u32 i = 0; i < 4 / sizeof(T); ++i)
    values[i * stride] = widen(type, word >> 8 * sizeof(T) * i);
}

void unpack(float, u32 word, float* values, int) { values[0] = __uint_as_float(word & 0xffffe000); }

// Puts a lane's four registers of A into the warp's 16 rows, each of kDepth values.
template <class T, int kDepth>
void unpack_a(int lane, const u32* registers, float (*rows)[kDepth]) {
  for (int i = 0; i < 4; ++i)
    unpack(T{}, registers[i], &rows[lane / 4 + i % 2 * 8][(lane % 4 + i / 2 * 4) * kDepth / 8], 1);
}

// Four neighbouring lanes hold rows 0 and 8 of a x b, for eight columns, in four registers each.
template <int kDepth, int kWidth>
inline void add_products(float* (&d)[4], const float (*a)[kDepth], const float (*b)[kWidth],
                         int column) {
  using Four [[gnu::vector_size(16), gnu::aligned(4)]] = float;
  using Eight [[gnu::vector_size(32), gnu::aligned(4)]] = float;
  Eight top = {}, bottom = {};
  for (int k = 0; k < kDepth; ++k) {
    const Eight row = *reinterpret_cast<const Eight*>(b[k] + column);
    top += a[0][k] * row;
    bottom += a[8][k] * row;
  }
  for (int i = 0; i < 4; ++i)
    *reinterpret_cast<Four*>(d[i]) +=
        Four{top[2 * i], top[2 * i + 1], bottom[2 * i], bottom[2 * i + 1]};
}

template <class T>
void mma(float* d, const u32* a, u32 b0, u32 b1) {
  constexpr int kDepth = 32 / sizeof(T);
  struct {
    float* d;
    const u32* a;
    u32 b[2];
  } mine{d, a, {b0, b1}};
  meet("mma", mine, [](auto lanes) {
    float left[16][kDepth], right[kDepth][8];
    for (int lane = 0; lane < 32; ++lane) {
      unpack_a<T>(lane, lanes(lane).a, left);
      for (int i = 0; i < 2; ++i)
        unpack(T{}, lanes(lane).b[i], &right[(lane % 4 + i * 4) * kDepth / 8][lane / 4], 8);
    }
    for (int quad = 0; quad < 8; ++quad) {
      float* d[4];
      for (int i = 0; i < 4; ++i) d[i] = lanes(4 * quad + i).d;
      add_products(d, left + quad, right, 0);
    }
  });
}

}  // namespace emulator

void mma(f16, float* d, const u32* a, u32 b0, u32 b1) { emulator::mma<f16>(d, a, b0, b1); }
void mma(bf16, float* d, const u32* a, u32 b0, u32 b1) { emulator::mma<bf16>(d, a, b0, b1); }
void mma(float, float* d, const u32* a, u32 b0, u32 b1) { emulator::mma<float>(d, a, b0, b1); }

void mma(double* d, const double* a, double b0, double b1) {
  struct {
    double* d;
    const double* a;
    double b[2];
  } mine{d, a, {b0, b1}};
  emulator::meet("mma", mine, [](auto lanes) {
    for (int lane = 0; lane < 32; ++lane)
      for (int i = 0; i < 4; ++i)
        for (int k = 0; k < 8; ++k)
          lanes(lane).d[i] += lanes(lane / 4 * 4 + k % 4).a[k / 4 * 2 + i / 2] *
                              lanes((lane % 4 * 2 + i % 2) * 4 + k % 4).b[k / 4];
  });
}

void store_matrices(void* row, const u32* matrices) {
  using namespace emulator;
  check_shared(shared_address(row), 16, kWrite, 16);
  struct {
    u32* row;
    const u32* matrices;
  } mine{static_cast<u32*>(row), matrices};
  meet("stmatrix", mine, [](auto lanes) {
    for (int lane = 0; lane < 32; ++lane)
      for (int matrix = 0; matrix < 4; ++matrix)
        lanes(8 * matrix + lane / 4).row[lane % 4] = lanes(lane).matrices[matrix];
  });
}

void store_transposed_matrices(void* column, const u32* matrices) {
  u32 turned[4];
  for (int i = 0; i < 4; ++i) turned[i] = transpose_matrix(matrices[i]);
  store_matrices(column, turned);
}
