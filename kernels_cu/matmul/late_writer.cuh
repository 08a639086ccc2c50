// Writes a warp's finished slab a few rows at a time, while its next tile is being multiplied.
//
// A 16-bit slab waits in registers, packed. Eight rows at a time pass through the warp's own shared
// memory, from where each row leaves as aligned 16-byte vectors, whatever its address; only the
// elements before the first vector and after the last go singly. A float32 slab is too large to
// keep, and is written at once.
//
// A kernel that has no registers to spare lets kWaitingRows wait in shared memory instead.
#pragma once
#include "matmul/slab.cuh"
#include "ptx/sm90.cuh"

template <class T, int kColumns, int kWaitingRows>
class LateWriter {
 public:
  static constexpr int kVectors = (kColumns + 31) / 32 * 4;
  static constexpr int kWarps = 1;  // that share a Slab and a Buffer

  static constexpr int kBufferRows = kWaitingRows ? kWaitingRows : 8;

  struct Buffer {
    uint4 rows[kBufferRows][kVectors + 1];  // an odd pitch spreads the rows over the banks
  };

  DEVICE explicit LateWriter(Buffer& buffer) : buffer(buffer) {}

  // The previous slab must be flushed.
  DEVICE void take(const Slab<T>& target, const float (&values)[kColumns / 2]) {
    UNROLL for (int i = 0; i < kColumns / 2; i += 2) {
      pairs[half_of(i)][i / 4] = pack_pair(T(), values[i], values[i + 1]);
    }
    slab = target;
    next = 0;
    if constexpr (kWaitingRows > 0) {
      stage(pairs[0]);
      while (next < min(kSlabRows - kWaitingRows, slab.rows)) write_some();
      stage(pairs[1], kWaitingRows - 8);
    }
  }

  DEVICE void write_some() {
    if (next >= slab.rows) return;
    if (!kWaitingRows && next == 0) stage(pairs[0]);
    if (!kWaitingRows && next == 8) stage(pairs[1]);
    if ((u64(slab.start) | slab.pitch | slab.columns * sizeof(T)) % kVectorBytes == 0) {
      write_rows<true>();
    } else {
      write_rows<false>();
    }
    next += kRowsAtOnce;
  }

  DEVICE void flush() {
    while (next < slab.rows) write_some();
  }

 private:
  static constexpr int kRowsAtOnce = 2;

  DEVICE void stage(const u32 (&half)[kVectors], int first = 0) {
    __syncwarp();
    UNROLL for (int i = 0; i < kVectors; i += 4) {
      store_matrices(&buffer.rows[first + lane_index() % 8][i + lane_index() / 8], half + i);
    }
    __syncwarp();
  }

  template <bool kAligned>
  DEVICE void write_rows() const {
    const int lane = lane_index();
    UNROLL for (int i = 0; i < kRowsAtOnce; ++i) {
      const uint4* source = buffer.rows[next % kBufferRows + i];
      u8* target = slab.start + (next + i) * slab.pitch;
      const int bytes = next + i < slab.rows ? slab.columns * sizeof(T) : 0;
      const int head = kAligned ? 0 : min(-misalignment(target) & (kVectorBytes - 1), bytes);
      const int vectors = u32(bytes - head) / kVectorBytes;
      if (lane < vectors) {
        reinterpret_cast<uint4*>(target + head)[lane] =
            kAligned ? source[lane] : realign(source[lane], source[lane + 1], head);
      }
      // Lanes 0 to 7 take the elements before the vectors, and the next lanes those after them.
      const int single = lane < 8 ? lane : head / 2 + 8 * vectors + lane - 8;
      if (!kAligned && 2 * single < (lane < 8 ? head : bytes)) {
        reinterpret_cast<u16*>(target)[single] = reinterpret_cast<const u16*>(source)[single];
      }
    }
  }

  Buffer& buffer;
  Slab<T> slab = {};
  int next = 0;  // row
  u32 pairs[2][kVectors] = {};
};

template <int kColumns, int kWaitingRows>
struct LateWriter<float, kColumns, kWaitingRows> {
  static constexpr int kWarps = 1;

  struct Buffer {};

  DEVICE explicit LateWriter(Buffer&) {}
  DEVICE void take(const Slab<float>& target, const float (&values)[kColumns / 2]) {
    target.store(values);
  }
  DEVICE void write_some() {}
  DEVICE void flush() {}
};
