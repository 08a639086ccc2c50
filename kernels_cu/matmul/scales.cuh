// The scales of a product of FP8 operands. They multiply a slab of sums before it is rounded.
#pragma once
#include "matmul/problem.cuh"
#include "tile/fragment.cuh"

// Whether the caller's operands are FP8. Element is f16 if they have been widened (widen.cu).
constexpr bool kScaled = PLANNED_OR(false);

struct Scales {
  Matrix rows, columns;  // broadcast to the result's shape; one without data is all ones
  float number;
};

// A slab's scales. The lanes share out the columns.
template <int kColumns>
class SlabScales {
 public:
  DEVICE void load(const Scales& scales, const Problem& problem, int example, int row, int column) {
    number = scales.number;
    read<8>(rows, scales.rows.at<u8>(problem, example, 0, 0), scales.rows.row, row + slab_row(0),
            scales.rows.data ? problem.rows : 0);
    read<32>(columns, scales.columns.at<u8>(problem, example, 0, 0), scales.columns.column,
             column + lane_index(), scales.columns.data ? problem.columns : 0);
  }

  // The scales meet first, so that a huge one and a tiny one cannot overflow a sum between them.
  DEVICE void apply(float (&sums)[kColumns / 2]) const {
    const float top = rows[0] * number, bottom = rows[1] * number;
    UNROLL for (int i = 0; i < kColumns / 2; ++i) {
      if (half_of(i)) continue;
      const float column = __shfl_sync(kAllLanes, columns[i / 16], slab_column(i) % 32);
      sums[i] *= top * column;
      sums[i + 2] *= bottom * column;
    }
  }

 private:
  // Every kEvery-th of a line's scales from `first` on, and 1 from `end` on.
  template <int kEvery, int kCount>
  static DEVICE void read(float (&values)[kCount], const u8* line, i64 step, int first, int end) {
    line += first * step;
    UNROLL for (int i = 0; i < kCount; ++i, line += kEvery * step) {
      values[i] = first + i * kEvery < end ? *reinterpret_cast<const float*>(line) : 1;
    }
  }

  float number, rows[2], columns[(kColumns + 31) / 32];
};
