// Writes a warp's slab of the result (tile/fragment.cuh), whose rows may start anywhere.
#pragma once
#include "matmul/problem.cuh"
#include "tile/fragment.cuh"

// Where a slab goes, and how much of it is inside the result.
template <class T>
struct Slab {
  u8* start;
  i64 pitch;  // of its rows or, without kRowMajorOut, its columns
  int rows, columns;

  static DEVICE Slab of(const Matrix& out, const Problem& problem, const Work& work, int row,
                        int column, int width, int height = kSlabRows) {
    return {out.at<u8>(problem, work.example, row, column, work.split),
            kRowMajorOut ? out.row : out.column,
            column < problem.columns ? min(problem.rows - row, height) : 0,
            min(problem.columns - column, width)};
  }

  // Straight from the registers, two neighbours at a time if they are aligned.
  template <int kValues>
  DEVICE void store(const float (&values)[kValues]) const {
    const bool in_pairs = (u64(start) | pitch | columns * sizeof(T)) % sizeof(Two<T>) == 0;
    UNROLL for (int half = 0; half < 2; ++half) {
      T* row = reinterpret_cast<T*>(start + slab_row(half) * pitch);
      const int end = slab_row(half) < rows ? columns : 0;
      if (in_pairs) {
        UNROLL for (int i = 2 * half; i < kValues; i += 4) {
          const Two<T> pair = {from_float<T>(values[i]), from_float<T>(values[i + 1])};
          if (slab_column(i) < end) *reinterpret_cast<Two<T>*>(row + slab_column(i)) = pair;
        }
      } else {
        UNROLL for (int i = 0; i < kValues; ++i) {
          if (half_of(i) == half && slab_column(i) < end)
            row[slab_column(i)] = from_float<T>(values[i]);
        }
      }
    }
  }
};
