// Rounds rows to FP8, 16 elements at a time.
#pragma once
#include "ptx/e4m3.cuh"
#include "tile/vector.cuh"

constexpr int kRun = Row<u8>::kRun;

// The elements of a row of T from `first` on, with zeros for those outside it.
template <class T, bool kAligned = false, class Word>
DEVICE void load_run(float (&values)[kRun], const Row<Word>& row, i64 first) {
  UNROLL for (int done = 0; done < kRun; done += Row<Word>::kRun) {
    const uint4 vector = row.template load<kAligned>(first + done, 0);
    UNROLL for (int i = 0; i < Row<Word>::kRun; ++i) values[done + i] = element<T>(vector, i);
  }
}

// Each value over `scale(i)`, as to_e4m3 in cuflash/_core/formats.py rounds it.
template <class Scale>
DEVICE uint4 round_run(const float (&values)[kRun], Scale scale) {
  const auto scaled = [&](int i) {
    return values[i] == 0 ? values[i] : __fdiv_rn(values[i], scale(i));
  };
  u32 words[4] = {};
  UNROLL for (int i = 0; i < kRun; i += 2) {
    words[i / 4] |= u32(pack_pair(e4m3(), scaled(i), scaled(i + 1))) << i % 4 * 8;
  }
  return {words[0], words[1], words[2], words[3]};
}
