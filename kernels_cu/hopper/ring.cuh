// A lock-free ring of shared-memory stages, after the LMAX Disruptor.
//
// The stages are allocated once, beside the ring. Writers and readers never share a counter: each
// walks the same sequence with a Cursor of its own, and every reader sees every item. Two mbarriers
// guard a stage:
//
//   writer:  claim (waits on `empty`)   ->  fill the stage  ->  publish (arrives on `full`)
//   reader:  acquire (waits on `full`)  ->  use the stage   ->  release (arrives on `empty`)
//
// `empty` counts every reading warp, so the slowest one gates reuse. A barrier's phase flips once a
// lap, which makes the lap's parity all that a cursor must remember.
#pragma once
#include "ptx/sm90.cuh"
#include "tile/fragment.cuh"

// Like T[kCount], but kCount may be zero.
template <class T, int kCount>
struct Stages {
  alignas(kCount ? alignof(T) : 1) u8 bytes[kCount ? kCount * sizeof(T) : 1];

  DEVICE T& operator[](int stage) { return reinterpret_cast<T*>(bytes)[stage]; }
};

template <int kStages>
struct Cursor {
  u32 sequence = 0;  // modulo two laps

  DEVICE int stage() const { return sequence % kStages; }
  DEVICE u32 parity() const { return sequence / kStages % 2; }
  DEVICE void advance() { sequence = (sequence + 1) % (2 * kStages); }
};

template <int kStages>
struct Ring {
  Mbarrier full[kStages], empty[kStages];

  // One thread calls this, ahead of a block-wide barrier.
  DEVICE void init(int writers, int reading_warps) {
    UNROLL for (int stage = 0; stage < kStages; ++stage) {
      mbarrier_init(full[stage], writers);
      mbarrier_init(empty[stage], reading_warps);
    }
  }

  // Waits for the previous lap's readers, and returns the stage.
  DEVICE int claim(Cursor<kStages> cursor) {
    mbarrier_wait(empty[cursor.stage()], cursor.parity() ^ 1);
    return cursor.stage();
  }

  // For a single writing thread. The stage becomes readable once `bytes` of TMA copies have
  // reported to the returned barrier.
  DEVICE Mbarrier& publish(Cursor<kStages>& cursor, u32 bytes) {
    Mbarrier& barrier = full[cursor.stage()];
    mbarrier_arrive_expecting(barrier, bytes);
    cursor.advance();
    return barrier;
  }

  // For a whole warp, which counts as one writer.
  DEVICE void publish_warp(Cursor<kStages>& cursor) { arrive_as_warp(full, cursor); }

  // The same, once `bytes` of its TMA copies have reported to the stage's `full`.
  DEVICE void publish_warp(Cursor<kStages>& cursor, u32 bytes) {
    __syncwarp();
    if (lane_index() == 0) mbarrier_arrive_expecting(full[cursor.stage()], bytes);
    cursor.advance();
  }

  // Waits for the item, and returns its stage.
  DEVICE int acquire(Cursor<kStages> cursor) {
    mbarrier_wait(full[cursor.stage()], cursor.parity());
    return cursor.stage();
  }

  // Whether the item is there already. If so, this has acquired it.
  DEVICE bool peek(Cursor<kStages> cursor) {
    return mbarrier_test(full[cursor.stage()], cursor.parity());
  }

  DEVICE void release(Cursor<kStages>& cursor) { arrive_as_warp(empty, cursor); }

 private:
  static DEVICE void arrive_as_warp(Mbarrier (&barriers)[kStages], Cursor<kStages>& cursor) {
    __syncwarp();
    if (lane_index() == 0) mbarrier_arrive(barriers[cursor.stage()]);
    cursor.advance();
  }
};
