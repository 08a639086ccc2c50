// Two kinds of tile for FP8 rows of K and V.
//
// Where all warps read the same keys, they share out the widening (WidenedTile). Decoding has no
// bandwidth of shared memory to spare for that, so its products widen as they read (Fp8Tile).
#pragma once
#include "portable/kept.cuh"
#include "tile/widening.cuh"

// The block shares out a tile's runs of 16 columns, each of which is two vectors.
template <class Tile, class Use>
DEVICE void for_each_run(Tile& tile, Use use) {
  constexpr int kRuns = Tile::kColumns / 16;
  UNROLL for (u32 first = 0; first < Tile::kRows * kRuns; first += kThreads) {
    const int row = (first + threadIdx.x) / kRuns, column = (first + threadIdx.x) % kRuns * 16;
    if (first + kThreads > Tile::kRows * kRuns && row >= Tile::kRows) break;
    use(row, column, *reinterpret_cast<uint4*>(tile.bytes + Tile::offset(row, column)),
        *reinterpret_cast<uint4*>(tile.bytes + Tile::offset(row, column + 8)));
  }
}

// Each thread copies its runs into their first vectors, and later widens them in place.
template <int kRows, int kColumns>
struct WidenedTile : SharedTile<kRows, kColumns> {
  template <class Source>
  DEVICE void load(Source source, int row_count, int column_count) {
    for_each_run(*this, [&](int row, int column, uint4& low, uint4&) {
      copy_async(&low, source(row) + column / 2, row < row_count && column < column_count);
    });
  }

  DEVICE void widen() {
    for_each_run(*this,
                 [](int, int, uint4& low, uint4& high) { widen_run<Element>(low, low, high); });
  }
};

// Like a SharedTile, for the right side of products. ldmatrix moves 16-bit words, so it takes two
// neighbouring columns as one, and deals each 16 out differently from what mma.sync expects:
//
//   lane t of a quad has   of 16-bit columns          of FP8 columns
//   in K                   2t, 2t+1, 2t+8, 2t+9       4t to 4t+3
//   in P V                 2t, 2t+1, 2t+8, 2t+9       4t, 4t+2, 4t+1, 4t+3
//
// No step pays to mend that. Q K^T may sum in any order, so Q's columns are stored to match K's.
// P V is put in order once, at the end.
template <int kRowCount, int kColumnCount>
struct Fp8Tile {
  static constexpr int kRows = kRowCount, kColumns = kColumnCount;
  // Products enter a wide tile at any multiple of 64 columns, which must be a panel's edge.
  using Pairs = SharedTile<kRows, kColumns / 2, (kColumns > 256 ? 4 : 8)>;
  Pairs pairs;

  // Like an Operand.
  template <bool kTransposed>
  struct Right {
    static constexpr int kDepth = kTransposed ? kRows : kColumns;
    const u8* bytes;
    u32 start;

    DEVICE void read(u32 (&words)[4], int outer, int depth) const {
      const int row = kTransposed ? depth : outer, column = kTransposed ? outer : depth;
      u32 halves[2];  // of the 16 keys
      load_matrices<kTransposed>(halves, Pairs::moved(bytes, start, row, column / 2));
      UNROLL for (int half = 0; half < 2; ++half) {
        // Transposed, a word has two columns of one key and then of the next.
        const u32 word = kTransposed ? __byte_perm(halves[half], 0, 0x3120) : halves[half];
        const uint2 wide = widen_four(Element(), word);
        words[kTransposed ? half : 2 * half] = wide.x;
        words[kTransposed ? half + 2 : 2 * half + 1] = wide.y;
      }
    }

    DEVICE void advance(int depth) { bytes += Pairs::offset(0, depth / 2); }
  };

  template <Side kSide>
  DEVICE Right<false> rows() const {
    static_assert(kSide == kRight);
    return {pairs.bytes, Pairs::offset(lane_index() % 16, 0)};
  }

  template <Side kSide>
  DEVICE Right<true> columns(int first = 0) const {
    static_assert(kSide == kRight);
    return {pairs.bytes, Pairs::offset(lane_index() % 16, first / 2)};
  }

  template <class Source>
  DEVICE void load(Source source, int row_count, int column_count) {
    pairs.load(source, row_count, column_count / 2);
  }
};

// A tile of Q, whose columns lie so that ldmatrix deals them out as it does an Fp8Tile's.
template <int kRows, int kColumns>
struct TileInFours : SharedTile<kRows, kColumns> {
  // As for a SharedTile, but through registers. Each 16 columns' even pairs go before the odd ones.
  template <class Source>
  DEVICE void load(Source source, int row_count, int column_count) {
    for_each_run(*this, [&](int row, int column, uint4& evens, uint4& odds) {
      const auto vector = [&](int at) {
        const bool inside = row < row_count && at < column_count;
        return inside ? *reinterpret_cast<const uint4*>(source(row) + at) : uint4{};
      };
      const uint4 low = vector(column), high = vector(column + 8);
      evens = {low.x, low.z, high.x, high.z}, odds = {low.y, low.w, high.y, high.w};
    });
  }
};

// Makes a fragment of what a product with an Fp8Tile's columns has summed.
template <int kValues>
DEVICE void put_in_order(Real (&sums)[kValues]) {
  const int quad = lane_index() / 4 * 4, lane = lane_index() % 4;
  UNROLL for (int first = 0; first < kValues; first += 8) {
    Real ordered[8];
    UNROLL for (int i = 0; i < 8; ++i) {
      const Real* const held = sums + first + i % 2 * 4 + 2 * half_of(i);
      const int holder = quad + i / 4 * 2 + lane / 2;
      const Real low = __shfl_sync(kAllLanes, held[0], holder);
      const Real high = __shfl_sync(kAllLanes, held[1], holder);
      ordered[i] = lane % 2 ? high : low;
    }
    UNROLL for (int i = 0; i < 8; ++i) sums[first + i] = ordered[i];
  }
}
