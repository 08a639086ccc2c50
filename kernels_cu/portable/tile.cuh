// Tiles in shared memory, as cp.async writes them and mma.sync's operands are read from them.
//
// A tile is cut into panels whose rows are 128 bytes, or the largest part of that which divides its
// width. Within a panel the 16-byte vectors of each row are swizzled (XORed with the row number),
// so that reading along either axis meets no bank conflicts.
#pragma once
#include "ptx/sm80.cuh"
#include "tile/element.cuh"
#include "tile/fragment.cuh"

constexpr int kWarps = kThreads / 32;
constexpr int kVector = 16 / sizeof(Element);  // the elements in 16 bytes
constexpr int kStep = 2 * kVector;             // how much of the shared axis one mma.sync sums

DEVICE int warp_index() { return warp_uniform(threadIdx.x / 32); }

// An operand is read in blocks of 16 by kStep, four words a lane. Each word lies in one half of
// the 16 and one half of the step, and the two sides of a product order them differently.
enum Side { kLeft, kRight };
DEVICE constexpr int outer_half(Side side, int word) { return side == kLeft ? word % 2 : word / 2; }
DEVICE constexpr int step_half(Side side, int word) { return side == kLeft ? word / 2 : word % 2; }

// One side of a product, over kDepth of the shared axis. That axis runs along the tile's rows in
// memory, or down its columns if kTransposed.
template <class Tile, Side kSide, bool kTransposed>
class Operand {
 public:
  static constexpr int kDepth = kTransposed ? Tile::kRows : Tile::kColumns;

  DEVICE Operand(const Tile& tile, int first) : bytes(tile.bytes) {
    const int word = lane_index() / 8, line = lane_index() % 8;
    const int outer = first + 8 * outer_half(kSide, word), step = kVector * step_half(kSide, word);
    if constexpr (kScalar) {
      start = Tile::offset(lane_index() % 4 * 2, first + lane_index() / 4);
    } else {
      start = kTransposed ? Tile::offset(step + line, outer) : Tile::offset(outer + line, step);
    }
  }

  DEVICE void read(u32 (&words)[4], int outer, int depth) const {
    if constexpr (kScalar) {
      UNROLL for (int word = 0; word < 4; ++word) {
        const int row = depth + step_half(kSide, word),
                  column = outer + 8 * outer_half(kSide, word);
        words[word] = *reinterpret_cast<const u32*>(Tile::moved(bytes, start, row, column));
      }
    } else {
      const int row = kTransposed ? depth : outer, column = kTransposed ? outer : depth;
      load_matrices<kTransposed>(words, Tile::moved(bytes, start, row, column));
    }
  }

  // Moves on along the shared axis, by whole panels.
  DEVICE void advance(int depth) {
    bytes += kTransposed ? Tile::offset(depth, 0) : Tile::offset(0, depth);
  }

 private:
  // ldmatrix cannot transpose floats. Plain loads can, and they also deal each step out as evens
  // and odds, which is how a fragment lies. Both sides must then be transposed, or a fragment.
  static constexpr bool kScalar = kTransposed && kSameType<Element, float>;
  const u8* bytes;
  u32 start;
};

template <int kRowCount, int kColumnCount, int kMostVectors = 8>
struct alignas(128) SharedTile {
  static constexpr int kRows = kRowCount, kColumns = kColumnCount;
  static constexpr int kPanelVectors = kColumns % (kMostVectors * kVector) == 0 ? kMostVectors
                                       : kColumns % (4 * kVector) == 0          ? 4
                                                                                : 2;
  static constexpr int kPanelColumns = kPanelVectors * kVector, kRowBytes = 16 * kPanelVectors;
  static_assert(kRows % 16 == 0 && kColumns % 16 == 0);
  u8 bytes[kRows * kColumns * sizeof(Element)];

  static DEVICE constexpr u32 offset(u32 row, u32 column) {
    const u32 linear = (column / kPanelColumns * kRows + row) * kRowBytes +
                       column % kPanelColumns * sizeof(Element);
    return linear ^ (linear >> 3 & (kRowBytes - 16));
  }

  // The address of offset `start`, moved by rows and columns that carry no bit within a panel's 8
  // rows. Constant moves leave a few XORs outside the loops, and the rest to the immediates.
  template <class Byte>
  static DEVICE Byte* moved(Byte* bytes, u32 start, int rows, int columns) {
    const u32 move = offset(rows, columns);
    return bytes + (start ^ move % kRowBytes) + move / kRowBytes * kRowBytes;
  }

  // The rows from `first` on, summed over the columns: Q or K in Q K^T.
  template <Side kSide>
  DEVICE Operand<SharedTile, kSide, false> rows(int first = 0) const {
    return {*this, first};
  }

  // The columns from `first` on, summed over the rows: V in P V.
  template <Side kSide>
  DEVICE Operand<SharedTile, kSide, true> columns(int first = 0) const {
    return {*this, first};
  }

  // The block starts copying the whole tile, whose row r is at `source(r)`. What lies past
  // `row_count` or `column_count` reads as zero. The second can cut only the last kCuttable
  // columns.
  template <int kCuttable = 32, class Source>
  DEVICE void load(Source source, int row_count, int column_count) {
    constexpr int kRowsAtOnce = kThreads / kPanelVectors;
    static_assert(kRowsAtOnce % 8 == 0);
    const int own_row = threadIdx.x / kPanelVectors,
              own_column = threadIdx.x % kPanelVectors * kVector;
    const u32 start = offset(own_row, own_column);
    UNROLL for (int row = 0; row < kRows; row += kRowsAtOnce) {
      if (row + kRowsAtOnce > kRows && own_row + row >= kRows) break;
      const Element* line = source(own_row + row) + own_column;
      UNROLL for (int column = 0; column < kColumns; column += kPanelColumns) {
        const bool inside =
            column + kPanelColumns <= kColumns - kCuttable || own_column + column < column_count;
        copy_async(moved(bytes, start, row, column), line + column,
                   own_row + row < row_count && inside);
      }
    }
  }

  // A warp writes its fragment to the 16 rows from `first` on.
  template <class T>
  DEVICE void store(int first, const Real (&values)[kColumns / 2]) {
    const u32 start = offset(first + slab_row(0), slab_column(0));
    UNROLL for (int i = 0; i < kColumns / 2; i += 2) {
      u8* target = moved(bytes, start, 8 * half_of(i), i / 4 * 8);
      if constexpr (kSameType<T, float>) {
        *reinterpret_cast<float2*>(target) = {float(values[i]), float(values[i + 1])};
      } else {
        *reinterpret_cast<u32*>(target) = pack_pair(T(), values[i], values[i + 1]);
      }
    }
  }
};

// The block starts copying a small array, a vector to a thread.
template <class T, int kCount>
DEVICE void copy_whole(T (&target)[kCount], const T* source) {
  constexpr int kVectors = sizeof(target) / sizeof(uint4);
  static_assert(kVectors <= kThreads);
  if (threadIdx.x < kVectors) {
    copy_async(reinterpret_cast<uint4*>(target) + threadIdx.x,
               reinterpret_cast<const uint4*>(source) + threadIdx.x, true);
  }
}
