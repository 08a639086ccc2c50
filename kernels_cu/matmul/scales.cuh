// The scales of a product of FP8 operands. They multiply a slab of sums before it is rounded.
#pragma once
#include "matmul/problem.cuh"
#include "tile/fragment.cuh"

// Whether the caller's operands are FP8. Element is f16 if they have been widened (widen.cu).
constexpr bool kScaled = PLANNED_OR(false);

struct Scales {
  Matrix rows, columns;  // broadcast to the result's shape; one without data is all ones
  double number;
};

// A slab's scales. The lanes share out the columns.
template <int kColumns>
class SlabScales {
 public:
  DEVICE SlabScales(const Scales& scales, const Problem& problem, int example, int row,
                    int column) {
    read<8>(rows, scales.rows.at<u8>(problem, example, 0, 0), scales.rows.row, row + slab_row(0),
            scales.rows.data ? problem.rows : 0);
    read<32>(columns, scales.columns.at<u8>(problem, example, 0, 0), scales.columns.column,
             column + lane_index(), scales.columns.data ? problem.columns : 0);
  }

  // A sum lies between 2^-18 and 2^49. It takes up to 2^60 of its row's scale, then its column's,
  // and then any rest of the row's. So no step leaves float's range unless the result does.
  DEVICE void apply(float (&sums)[kColumns / 2], double number) const {
    double top = rows[0] * number, bottom = rows[1] * number;
    scale_rows(sums, take_part(top), take_part(bottom));
    UNROLL for (int i = 0; i < kColumns / 2; ++i) {
      if (half_of(i)) continue;
      const float column = __shfl_sync(kAllLanes, columns[i / 16], slab_column(i) % 32);
      sums[i] *= column, sums[i + 2] *= column;
    }
    NO_UNROLL while (top != 1 || bottom != 1) scale_rows(sums, take_part(top), take_part(bottom));
  }

 private:
  // Returns a factor of `scale` between 2^-60 and 2^60, and leaves the rest.
  static DEVICE float take_part(double& scale) {
    const double whole = scale, size = fabs(scale);
    const bool huge = size > 0x1p60 && size < 0x1p999, tiny = size < 0x1p-60 && size > 0;
    scale = huge ? whole * 0x1p-60 : tiny ? whole * 0x1p60 : 1;
    return huge ? 0x1p60f : tiny ? 0x1p-60f : float(whole);
  }

  // Every kEvery-th of a line's scales from `first` on, and 1 from `end` on.
  template <int kEvery, int kCount>
  static DEVICE void read(float (&values)[kCount], const u8* line, i64 step, int first, int end) {
    line += first * step;
    UNROLL for (int i = 0; i < kCount; ++i, line += kEvery * step) {
      values[i] = first + i * kEvery < end ? *reinterpret_cast<const float*>(line) : 1;
    }
  }

  float rows[2], columns[(kColumns + 31) / 32];
};
