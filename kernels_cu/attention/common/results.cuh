// The end of the forward pass: normalises a slab and writes everything that the call asked for.
#pragma once
#include "attention/common/partials.cuh"
#include "attention/common/residual.cuh"

// Whether the pipeline writes the rounded output itself, from shared memory.
constexpr bool kStagesOutput = PLANNED_OR(false);

// `slab_offset` is always the slab's first row, relative to the work's. With kSplitKeys, a slab is
// left as it is in `partials` instead.
struct Results {
  Tensor out, lse, max, stats, residual;
  Partials partials;

  // Writes what is known once the last scores are in, which is before the last product ends.
  // Returns what normalises the output.
  DEVICE Rescale store_statistics(const OnlineSoftmax& softmax, const Problem& problem,
                                  const Work& work, int slab_offset) const {
    if constexpr (kSplitKeys) {
      partials.store_states(softmax, problem, work, slab_offset,
                            work.example * work.pieces + work.piece);
      return {1, 1};
    }
    Rescale scales;
    OnlineSoftmax::Row rows[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      const HeadAndRow own = unpack_row(problem, work.row + slab_offset + slab_row(half));
      const bool has_sink = kSinks && own.row < work.band.rows;
      rows[half] = softmax.finish(
          half, problem,
          has_sink ? sink_logit(problem, work.example, work.head + own.head) : minus_infinity());
      if constexpr (kNeedsGain) rows[half].output_scale *= 1 / kPeak;
      scales.factors[half] = rows[half].empty ? 0 : rows[half].output_scale;
    }
    if (!lse.data && !stats.data && !kReturnsMax) return scales;
    const int half = lane_index() % 4;  // a quad's first two lanes write a row each
    const OnlineSoftmax::Row done = half ? rows[1] : rows[0];
    const HeadAndRow own = unpack_row(problem, work.row + slab_offset + slab_row(half));
    if (half < 2 && own.row < work.room) {
      const int example = work.example, head = work.head + own.head, row = work.row_start + own.row;
      if (lse.data) *lse.at<float>(problem, example, head, row) = done.lse;
      if constexpr (kReturnsMax) *max.at<float>(problem, example, head, row) = done.largest;
      if (stats.data) *stats.at<RowStats>(problem, example, head, row) = done.stats;
    }
    return scales;
  }

  // Follows the normalisers. Beside a large sink, its product with one of those could be flushed.
  template <int kValues>
  DEVICE void apply_value_scale(Real (&output)[kValues], const Problem& problem,
                                const Work& work) const {
    if constexpr (kFp8 && !kSplitKeys) {
      const Real scale = value_scale(problem, work.example, work.head);
      scale_rows(output, scale, scale);
    }
  }

  // `output` has had all that applied, and holds the columns from `column` on.
  template <class T, int kValues>
  DEVICE void store_output(const Real (&output)[kValues], Rescale scales, const Problem& problem,
                           const Work& work, int slab_offset, int column = 0) const {
    if constexpr (kSplitKeys)
      return partials.store_values(output, problem, work, slab_offset,
                                   work.example * work.pieces + work.piece);
    if (kStagesOutput && !residual.data) return;
    const int first = work.row + slab_offset + slab_row(0);
    const HeadAndRow top = unpack_row(problem, first), bottom = unpack_row(problem, first + 8);
    const HeadAndRow down =
        kPacksHeads ? HeadAndRow{bottom.head - top.head, bottom.row - top.row} : HeadAndRow{0, 8};
    const int example = work.example, head = work.head + top.head;
    const int rows = work.room - top.row, row = work.row_start + top.row;
    u8* const target = out.at<u8>(problem, example, head, row);
    UNROLL for (int half = 0; half < 2; ++half) {
      T* const line =
          reinterpret_cast<T*>(target + down.row * half * out.row + down.head * half * out.head) +
          column;
      const int columns = down.row * half < rows ? problem.value_dim - column : 0;
      const bool blank = scales.factors[half] == 0;  // must be 0, even beside a NaN in V
      if constexpr (!kStagesOutput) {
        store_row(line, blank ? 0 : columns, output, half);
        if (blank) clear_row(line, 2 * kValues < kValueDim ? min(columns, 2 * kValues) : columns);
      }
      if constexpr (kIs16Bit<T>) {
        if (residual.data && down.row * half < rows)
          store_residuals<T>(
              residual.at<u8>(problem, example, head + down.head * half, row + down.row * half) +
                  column,
              output, half);
      }
    }
  }

  // All three at once. It spoils `output`.
  template <class T, int kValues>
  DEVICE void store(Real (&output)[kValues], const OnlineSoftmax& softmax, const Problem& problem,
                    const Work& work, int slab_offset, int column = 0) const {
    const Rescale scales = store_statistics(softmax, problem, work, slab_offset);
    scale_rows(output, scales.factors[0], scales.factors[1]);
    apply_value_scale(output, problem, work);
    store_output<T>(output, scales, problem, work, slab_offset, column);
  }
};
