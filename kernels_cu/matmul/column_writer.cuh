// Like late_writer.cuh, for a result whose columns are contiguous.
//
// A warp's slab would give only 32 bytes of each column, so a warpgroup writes its four together.
// 32 columns at a time are turned on their way into one of two buffers, and after a barrier each
// leaves as eight vectors. That barrier also shows that the other buffer has been read. It is
// the named one with the warpgroup's number, which is not 0.
#pragma once
#include "hopper/tile.cuh"
#include "matmul/slab.cuh"
#include "ptx/sm90.cuh"

constexpr bool kWholeVectors = PLANNED_OR(false);  // whether the columns are aligned vectors

template <class T, int kColumns>
class ColumnWriter {
 public:
  static constexpr int kAtOnce = 32, kBatches = (kColumns + kAtOnce - 1) / kAtOnce;
  static constexpr int kWarps = kGroupWarps;  // that share a Slab and a Buffer

  struct Buffer {
    uint4 columns[2][kAtOnce][8];  // a column's vectors are XORed with its number
  };

  DEVICE explicit ColumnWriter(Buffer& buffer) : buffer(buffer) {}

  // The previous slabs must be flushed.
  DEVICE void take(const Slab<T>& target, const float (&values)[kColumns / 2]) {
    UNROLL for (int i = 0; i < kColumns / 4; ++i) {
      pairs[i] = pack_pair(T(), values[2 * i], values[2 * i + 1]);
    }
    slab = target;
    next = 0;
  }

  DEVICE void write_some() {
    if (next >= slab.columns) return;
    auto& columns = buffer.columns[side ^= 1];
    const int thread = threadIdx.x % kGroupThreads, lane = lane_index();
    uint4* own = &columns[lane % 8 + lane / 16 * 8][(thread / 32 * 2 + lane / 8 % 2) ^ lane % 8];
    UNROLL for (int batch = 0; batch < kBatches; ++batch) {
      if (next != batch * kAtOnce) continue;
      store_transposed_matrices(own, pairs + 8 * batch);
      store_transposed_matrices(own + 16 * 8, pairs + 8 * batch + 4);
    }
    barrier_wait(threadIdx.x / kGroupThreads, kGroupThreads);
    UNROLL for (int i = 0; i < kAtOnce; i += 16) {
      const int column = i + thread / 8;
      const Row<u16> target = {slab.start + (next + column) * slab.pitch, sizeof(T), slab.rows};
      const uint4 vector = columns[column][thread % 8 ^ column % 8];
      if (next + column < slab.columns) target.store<kWholeVectors>(thread % 8 * 8, vector);
    }
    next += kAtOnce;
  }

  DEVICE void flush() {
    while (next < slab.columns) write_some();
  }

 private:
  Buffer& buffer;
  Slab<T> slab = {};
  int next = 0, side = 0;  // a column, and a buffer
  u32 pairs[8 * kBatches] = {};
};

// Eight lanes' float32 values fill a sector as they lie.
template <int kColumns>
struct ColumnWriter<float, kColumns> {
  static constexpr int kWarps = 1;

  struct Buffer {};

  DEVICE explicit ColumnWriter(Buffer&) {}
  DEVICE void take(const Slab<float>& target, const float (&values)[kColumns / 2]) {
    UNROLL for (int i = 0; i < kColumns / 2; ++i) {
      const int row = slab_row(half_of(i)), column = slab_column(i);
      if (row < target.rows && column < target.columns)
        reinterpret_cast<float*>(target.start + column * target.pitch)[row] = values[i];
    }
  }
  DEVICE void write_some() {}
  DEVICE void flush() {}
};
