// The band of the score matrix that lengths, `causal` and `window` leave visible.
//
// A block owns a tile of rows and walks over tiles of columns. Rows are queries and columns are
// keys, or the other way round in a transposed band, so one definition serves both.
#pragma once
#include "ptx/base.cuh"

// Indices from `begin` up to, but not including, `end`.
struct Range {
  int begin, end;

  // The tiles of `size` that hold any of them.
  DEVICE Range in_tiles(u32 size) const {
    return begin < end ? Range{int(begin / size), int((end - 1) / size + 1)} : Range{0, 0};
  }

  // One of `pieces` consecutive pieces, whose sizes differ by one at most.
  DEVICE Range piece(int index, u32 pieces) const {
    const int size = (end - begin) / pieces, longer = (end - begin) % pieces;
    const int first = begin + index * size + min(index, longer);
    return {first, first + size + (index < longer)};
  }
};

struct Band {
  int rows, columns;
  int lower, upper;  // visible where lower <= column - row <= upper

  DEVICE Band transposed() const { return {columns, rows, -upper, -lower}; }

  // The columns that at least one of `count` rows from `row` on sees.
  DEVICE Range seen_by_any(int row, int count) const {
    if (row >= rows) return {0, 0};
    return {max(0, row + lower), min(columns, min(row + count, rows) + upper)};
  }

  // Whether `width` columns from `column` on lie wholly before or after those.
  DEVICE bool misses(int row, int count, int column, int width) const {
    const Range seen = seen_by_any(row, count);
    return seen.end <= column || seen.begin >= column + width;
  }

  // The columns that all of those rows see.
  DEVICE Range seen_by_all(int row, int count) const {
    if (row + count > rows) return {0, 0};
    return {max(0, row + count - 1 + lower), min(columns, row + 1 + upper)};
  }
};
