// Walks two strided arrays row by row, for kernels that read one and write the other.
#pragma once
#include "tile/vector.cuh"

constexpr int kOuterAxes = PLANNED;  // before the last, once those that can be are merged
using Index = PLANNED;               // an unsigned integer that can count the grid's threads

struct Strided {
  u8* data;
  i64 strides[kOuterAxes], step;  // in bytes; `step` is that of the last axis
  i64 columns;
};

struct RowPairs {
  Strided source, target;
  i64 shape[kOuterAxes];
  i64 pieces;  // of each row

  template <class SourceWord, class TargetWord>
  struct Piece {
    Row<SourceWord> source;
    Row<TargetWord> target;
    i64 index;    // within the row
    bool exists;  // false for the spare threads of the last block
  };

  // Pieces are numbered along each row, and then from row to row.
  template <class SourceWord, class TargetWord = SourceWord>
  DEVICE Piece<SourceWord, TargetWord> piece(Index number) const {
    Index rest = number / Index(pieces);
    u8 *from = source.data, *to = target.data;
    UNROLL for (int axis = kOuterAxes - 1; axis >= 0; --axis) {
      const i64 index = axis ? rest % Index(shape[axis]) : rest;
      if (axis) rest /= Index(shape[axis]);
      from += index * source.strides[axis];
      to += index * target.strides[axis];
    }
    return {{from, source.step, source.columns},
            {to, target.step, target.columns},
            i64(number % Index(pieces)),
            rest < Index(shape[0])};
  }
};

DEVICE Index grid_thread() { return Index(blockIdx.x) * kThreads + threadIdx.x; }
