// The tile of rows that a block keeps, as the left side of its products.
//
// Wide heads may leave it no room in shared memory. With kRowsInPlace that holds only where each
// row lies, and the products read the rows from global memory, through the caches.
#pragma once
#include "portable/tile.cuh"

constexpr bool kRowsInPlace = PLANNED_OR(false);

// Like a SharedTile, as far as kept rows need.
template <int kRows, int kColumns>
class alignas(128) RowsInPlace {
  struct Line {
    const Element* start;
    int columns;  // the rest read as zero
  };

 public:
  // Like an Operand.
  struct Left {
    static constexpr int kDepth = kColumns;
    const Line* lines;
    int first;

    DEVICE void read(u32 (&words)[4], int outer, int depth) const {
      UNROLL for (int word = 0; word < 4; ++word) {
        const Line line = lines[outer + slab_row(outer_half(kLeft, word))];
        const int column =
            first + depth + kVector * step_half(kLeft, word) + lane_index() % 4 * (kVector / 4);
        words[word] =
            column < line.columns ? *reinterpret_cast<const u32*>(line.start + column) : 0;
      }
    }

    DEVICE void advance(int depth) { first += depth; }
  };

  template <Side kSide>
  DEVICE Left rows(int first) const {
    static_assert(kSide == kLeft);
    return {lines + first, 0};
  }

  template <class Source>
  DEVICE void load(Source source, int row_count, int column_count) {
    static_assert(kRows <= kThreads);
    const int row = threadIdx.x;
    if (row < kRows) lines[row] = {source(row), row < row_count ? column_count : 0};
  }

 private:
  Line lines[kRows];
};

template <int kRows, int kColumns>
using KeptTile = Either<kRowsInPlace, RowsInPlace<kRows, kColumns>, SharedTile<kRows, kColumns>>;
