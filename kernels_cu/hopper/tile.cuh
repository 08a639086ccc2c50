// Tiles of 8- or 16-bit values in shared memory, as TMA writes them and wgmma reads them.
//
// A tile is cut into panels whose rows have 128, 64 or 32 bytes: the most that divides its own.
// Within a panel the 16-byte pieces of each row are swizzled (XORed with the row number), so that
// reading along either axis meets no bank conflicts. Products leave out the columns from kUsed on,
// which must be zeros. A tile of bytes has only `rows`, `place` and `vector`.
#pragma once
#include "ptx/sm80.cuh"
#include "ptx/sm90.cuh"
#include "tile/fragment.cuh"

constexpr int kGroupThreads = 128;  // a warpgroup
constexpr int kGroupWarps = 4;
constexpr int kGroupRows = 64;  // the M of every wgmma

constexpr int kNoRow = -2147483647 - 1;  // see SharedTile::gather

// One side of a product, over kDepth of the shared axis. That axis runs along the tile's rows in
// memory, or down its columns if kIsTransposed.
template <class Tile, bool kIsTransposed>
struct Operand {
  using Value = typename Tile::Value;
  static constexpr bool kTransposed = kIsTransposed;
  static constexpr int kDepth = kTransposed ? Tile::kRows : Tile::kUsed;
  static constexpr int kWidth = kTransposed ? Tile::kUsed : Tile::kRows;
  static constexpr int kStep = 32 / sizeof(Value);  // what one instruction covers of kDepth
  static_assert(kIs16Bit<Value> || !kTransposed);
  u32 start;  // shared address, in units of 16 bytes

  // The wgmma descriptor of the shared axis from `k` on.
  DEVICE u64 descriptor(int k) const {
    constexpr u32 kPanelStride = kTransposed ? Tile::kPanelBytes / 16 : 1;
    constexpr u32 kEightRowStride = 8 * Tile::kRowBytes / 16;
    constexpr u32 kSwizzle = Tile::kRowBytes == 128 ? 1 : Tile::kRowBytes == 64 ? 2 : 3;
    const u32 offset = kTransposed ? Tile::offset(k, 0) : Tile::offset(0, k);
    return u64(kEightRowStride | kSwizzle << 30) << 32 |
           (start + (offset / 16 + (kPanelStride << 16)));
  }
};

template <class T, int kRowCount, int kColumnCount, int kUsedCount = kColumnCount>
struct alignas(1024) SharedTile {
  using Value = T;
  static constexpr int kRows = kRowCount, kColumns = kColumnCount, kUsed = kUsedCount;
  static constexpr int kPanelColumns = kColumns % 64                   ? 32
                                       : kIs16Bit<T> || kColumns % 128 ? 64
                                                                       : 128;
  static constexpr int kRowBytes = kPanelColumns * sizeof(T), kPanelBytes = kRows * kRowBytes;
  static_assert(sizeof(T) <= 2 && kRows % (8 * sizeof(T)) == 0 && kColumns % 32 == 0);
  u8 bytes[kRows * kColumns * sizeof(T)];

  // Before swizzling.
  static DEVICE constexpr u32 offset(u32 row, u32 column) {
    return column / kPanelColumns * kPanelBytes + row * kRowBytes +
           column % kPanelColumns * sizeof(T);
  }

  // The rows from `first` on, summed over the columns: Q or K in Q K^T.
  DEVICE Operand<SharedTile, false> rows(int first = 0) const {
    return {(shared_address(bytes) + offset(first, 0)) / 16};
  }

  // The columns from `first` on (a panel's edge), summed over the rows: V in P V.
  DEVICE Operand<SharedTile, true> columns(int first = 0) const {
    return {(shared_address(bytes) + offset(0, first)) / 16};
  }

  // Some whole panels, as a tile of their own.
  template <int kFirst, int kWidth>
  DEVICE const auto& part() const {
    using Part = SharedTile<T, kRows, kWidth>;
    static_assert(Part::kPanelColumns == kPanelColumns && kFirst % kPanelColumns == 0);
    return *reinterpret_cast<const Part*>(bytes + offset(0, kFirst));
  }

  // Where an element lies, and with it the rest of its 16 bytes.
  static DEVICE u32 place(int row, int column) { return swizzle(offset(row, column)); }
  DEVICE u8* vector(int row, int column) { return bytes + place(row, column); }

  // A warp writes its packed fragment to the 16 rows from `first` on. It may leave columns over.
  template <int kPairs>
  DEVICE void store(int first, const u32 (&pairs)[kPairs]) {
    static_assert(4 * kPairs <= kColumns);
    const u32 start = swizzle(offset(first + lane_index() % 16, lane_index() / 16 * 8));
    UNROLL for (int column = 0; column < 4 * kPairs; column += 16) {
      store_matrices(moved(start, offset(0, column)), pairs + column / 4);
    }
  }

  // A warp starts copying the whole tile by cp.async. Lane l says how many `unit` bytes from
  // `origin` row l of each 32 lies, or kNoRow for zeros. The columns from `column_count` on are
  // zeros too, and lie in the last panel. If the rows hold a narrower type, each 16 bytes land
  // where their first column belongs.
  template <class Stored = T>
  DEVICE void gather(const u8* origin, int unit, const int (&places)[(kRows + 31) / 32],
                     int column_count) {
    constexpr int kRun = 16 / sizeof(Stored), kLanes = kPanelColumns / kRun,
                  kRowsAtOnce = 32 / kLanes;
    const u32 lane = opaque(lane_index());  // or each target would keep a register for good
    const int own_row = lane / kLanes, own_column = lane % kLanes * kRun;
    const u32 start = swizzle(offset(own_row, own_column));
    origin = reinterpret_cast<const u8*>(opaque(i64(origin + own_column * sizeof(Stored))));
    UNROLL for (int top = 0; top < kRows; top += 16) {
      int own[16 / kRowsAtOnce];  // all are fetched before the first copy waits for one
      UNROLL for (int row = 0; row < 16; row += kRowsAtOnce) {
        own[row / kRowsAtOnce] = __shfl_sync(kAllLanes, places[top / 32], top % 32 + row + own_row);
      }
      UNROLL for (int row = 0; row < 16; row += kRowsAtOnce) {
        const int place = own[row / kRowsAtOnce];
        UNROLL for (int column = 0; column < kColumns; column += kPanelColumns) {
          const bool inside =
              column + kPanelColumns < kColumns || own_column + column < column_count;
          copy_async(moved(start, swizzle(offset(top + row, column))),
                     origin + i64(place) * unit + column * sizeof(Stored),
                     place != kNoRow && inside);
        }
      }
    }
  }

  // A warp copies the first `rows` and `columns` to global memory.
  DEVICE void copy_to(u8* target, i64 row_bytes, int rows, int columns) {
    constexpr int kLanes = kRowBytes / 16, kRowsAtOnce = 32 / kLanes;
    const int own_column = lane_index() % kLanes * 8;
    int row = lane_index() / kLanes;
    target += row * row_bytes + own_column * sizeof(T);
    NO_UNROLL for (; row < min(rows, kRows); row += kRowsAtOnce) {
      const u8* source = bytes + swizzle(offset(row, own_column));
      UNROLL for (int column = 0; column < kColumns; column += kPanelColumns) {
        const uint4 vector = *reinterpret_cast<const uint4*>(source + offset(0, column));
        if (column + own_column < columns)
          *reinterpret_cast<uint4*>(target + column * sizeof(T)) = vector;
      }
      target += kRowsAtOnce * row_bytes;
    }
  }

  // A warp reads the 16 rows from `first` on as a packed fragment or, with kTransposed, the 16
  // columns.
  template <bool kTransposed, int kPairs>
  DEVICE void load(int first, u32 (&pairs)[kPairs]) {
    const u32 lane = lane_index();
    const u32 linear = kTransposed ? offset(lane % 8 + lane / 16 * 8, first + (lane & 8))
                                   : offset(first + lane % 16, lane / 16 * 8);
    UNROLL for (int along = 0; along < 4 * kPairs; along += 16) {
      const u32 step = kTransposed ? offset(along, 0) : offset(0, along);
      u32 square[4];
      load_matrices<kTransposed>(square, moved(swizzle(linear), step));
      UNROLL for (int i = 0; i < 4; ++i) pairs[along / 4 + i] = square[i];
    }
  }

 private:
  static DEVICE constexpr u32 swizzle(u32 linear) {
    return linear ^ (linear >> 3 & (kRowBytes - 16));
  }

  // Both are swizzled offsets, whose sum would carry no bit within 8 rows. A constant `step` leaves
  // a few XORs outside a loop, and the rest to the immediates.
  DEVICE u8* moved(u32 start, u32 step) {
    return bytes + (start ^ step % kRowBytes) + step / kRowBytes * kRowBytes;
  }
};

template <class T, int kCount>
DEVICE void pin(T (&registers)[kCount]) {
  UNROLL for (int i = 0; i < kCount; ++i) pin(registers[i]);
}

// A warpgroup starts d = a x b as one commit group, or if it `adds`, d += a x b. d may be touched
// again after finish_products.
template <class Sum, int kValues, class A, class B>
DEVICE void start_product(Sum (&d)[kValues], A a, B b, bool adds = false) {
  static_assert(A::kDepth == B::kDepth);
  using Instruction = Wgmma<typename B::Value, 2 * kValues>;
  wgmma_fence();
  UNROLL for (int k = 0; k < B::kDepth; k += B::kStep) {
    Instruction::template from_shared<A::kTransposed, B::kTransposed>(
        d, a.descriptor(k), b.descriptor(k), k > 0 || adds);
  }
  wgmma_commit();
}

// The same for d += a x b, where a is a packed fragment of one or more parts, which must also be
// left alone. `restart` drops what d held.
template <class Sum, int kValues, int kPairs, class B>
DEVICE void start_accumulating(Sum (&d)[kValues], u32 (&a)[kPairs], B b, bool restart = false) {
  static_assert(kPairs / 4 * B::kStep % B::kDepth == 0);
  constexpr int kUsed = 2 * kValues < B::kWidth ? kValues : B::kWidth / 2;
  using Instruction = Wgmma<typename B::Value, 2 * kUsed>;
  UNROLL for (int i = kUsed; i < kValues; ++i) d[i] = 0;
  auto& used = reinterpret_cast<Sum(&)[kUsed]>(d);
  pin(used);
  pin(a);
  wgmma_fence();
  UNROLL for (int k = 0; k < kPairs / 4 * B::kStep; k += B::kStep) {
    Instruction::template from_registers<B::kTransposed>(
        used, a + k / B::kStep * 4, b.descriptor(k % B::kDepth), k > 0 || !restart);
  }
  wgmma_commit();
}

// Waits for all but the newest kPending products, and hands back the registers that they used.
template <int kPending, class... Registers>
DEVICE void finish_products(Registers&... registers) {
  wgmma_wait<kPending>();
  (pin(registers), ...);
}
