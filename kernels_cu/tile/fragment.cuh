// Fragments: how a warp holds a slab of 16 rows by N columns in its registers.
//
// mma.sync and wgmma agree on the layout. Each lane has N / 2 values, in two rows 8 apart, and the
// four lanes of a quad share those rows:
//
//   value i of lane l:   row l / 4 + 8 * (i / 2 % 2),   column 8 * (i / 4) + 2 * (l % 4) + i % 2
//
// Rounded and packed in pairs as they lie, the values are the A operand of the next product.
#pragma once
#include "tile/numbers.cuh"

constexpr int kSlabRows = 16;
constexpr u32 kAllLanes = 0xffffffff;

DEVICE int lane_index() { return threadIdx.x % 32; }

// For a value that a warp's lanes agree on: tells the compiler so, which frees a register.
DEVICE int warp_uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// Which of its lane's two rows value i is in, and that row's and value's place in the slab.
DEVICE constexpr int half_of(int i) { return i / 2 % 2; }
DEVICE int slab_row(int half) { return lane_index() / 4 + 8 * half; }
DEVICE int slab_column(int i) { return 8 * (i / 4) + 2 * (lane_index() % 4) + i % 2; }

DEVICE Real quad_max(Real value) {
  value = fmax(value, __shfl_xor_sync(kAllLanes, value, 1));
  return fmax(value, __shfl_xor_sync(kAllLanes, value, 2));
}

DEVICE Real quad_sum(Real value) {
  value += __shfl_xor_sync(kAllLanes, value, 1);
  return value + __shfl_xor_sync(kAllLanes, value, 2);
}

DEVICE Real warp_sum(Real value) {
  UNROLL for (int step = 1; step < 32; step *= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

template <int kValues>
DEVICE void clear(Real (&values)[kValues]) {
  UNROLL for (int i = 0; i < kValues; ++i) values[i] = 0;
}

template <int kValues>
DEVICE void scale_rows(Real (&values)[kValues], Real top, Real bottom) {
  UNROLL for (int i = 0; i < kValues; ++i) values[i] *= half_of(i) ? bottom : top;
}

// What rounding two values to `pair` took from them.
template <class T>
DEVICE u32 pack_remainders(u32 pair, float low, float high) {
  const float2 rounded = unpack_pair(T(), pair);
  return pack_pair(T(), low - rounded.x, high - rounded.y);
}

// If `pairs` has room for a second part, that takes the remainders.
template <class T, int kPairs, int kValues>
DEVICE void pack_fragment(u32 (&pairs)[kPairs], const float (&values)[kValues]) {
  static_assert(2 * kPairs == kValues || kPairs == kValues);
  UNROLL for (int i = 0; i < kValues / 2; ++i) {
    pairs[i] = pack_pair(T(), values[2 * i], values[2 * i + 1]);
    if constexpr (kPairs == kValues)
      pairs[kValues / 2 + i] = pack_remainders<T>(pairs[i], values[2 * i], values[2 * i + 1]);
  }
}

// Transposes the 4 x 4 words that a quad holds: word w of lane l goes to word l of lane w.
DEVICE void quad_transpose(u32 (&words)[4]) {
  UNROLL for (int step = 1; step <= 2; ++step) {
    const bool upper = lane_index() & step;
    UNROLL for (int low = 0; low < 4; ++low) {
      if (low & step) continue;
      const u32 got = __shfl_xor_sync(kAllLanes, upper ? words[low] : words[low + step], step);
      words[low] = upper ? got : words[low];
      words[low + step] = upper ? words[low + step] : got;
    }
  }
}

// Writes the first `columns` of one of each lane's two rows to global memory. They fill whole
// 16-byte vectors, and may be none. Every lane of the warp must call it.
template <class T, int kValues>
DEVICE void store_row(T* row, int columns, const Real (&values)[kValues], int half) {
  if constexpr (!kIs16Bit<T>) {
    UNROLL for (int i = 2 * half; i < kValues; i += 4) {
      if (slab_column(i) < columns)
        *reinterpret_cast<Two<T>*>(row + slab_column(i)) = {T(values[i]), T(values[i + 1])};
    }
  } else {
    static_assert(kValues % 16 == 0, "a quad trades 32 columns at a time, to write 8 a lane");
    UNROLL for (int i = 2 * half; i < kValues; i += 16) {
      u32 words[4];
      UNROLL for (int w = 0; w < 4; ++w) {
        words[w] = pack_pair(T(), values[i + 4 * w], values[i + 4 * w + 1]);
      }
      quad_transpose(words);
      const int column = i / 16 * 32 + lane_index() % 4 * 8;
      if (column < columns)
        *reinterpret_cast<uint4*>(row + column) = {words[0], words[1], words[2], words[3]};
    }
  }
}

// A quad writes zeros to its row instead.
template <class T>
DEVICE void clear_row(T* row, int columns) {
  constexpr int kVector = sizeof(uint4) / sizeof(T);
  NO_UNROLL for (int column = lane_index() % 4 * kVector; column < columns; column += 4 * kVector) {
    *reinterpret_cast<uint4*>(row + column) = {};
  }
}
