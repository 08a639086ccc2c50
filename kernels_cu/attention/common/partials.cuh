// Partial results: what a slab has summed over some of its keys, and how those are put together.
//
// A part is the online softmax's own state and its output before normalising, as Real. So huge
// logits lose nothing on the way, and sinks enter once, when the merged state is finished.
#pragma once
#include "attention/common/query_tile.cuh"
#include "attention/common/softmax.cuh"

// A lane's share of one part.
template <int kValues>
struct alignas(16) Part {
  OnlineSoftmax::State states[2];
  Real values[kValues];

  DEVICE void add_to(OnlineSoftmax& softmax, Real (&output)[kValues],
                     const Problem& problem) const {
    const Two<Real> factors[2] = {softmax.absorb(0, states[0], problem),
                                  softmax.absorb(1, states[1], problem)};
    UNROLL for (int i = 0; i < kValues; ++i) {
      const bool empty = states[half_of(i)].total == 0;  // its values may then be anything
      output[i] = fma(output[i], factors[half_of(i)].x,
                      empty ? 0 : mul_rn(values[i], factors[half_of(i)].y));
    }
  }
};

// Merges the parts that a block's warps hold. Warp w has slab w % kSlabs, and the first kSlabs
// warps end with the sums, and return true. It has one block barrier.
template <int kSlabs, int kValues>
struct WarpParts {
  static constexpr int kOwners = 32 * kSlabs;
  Part<kValues> parts[kThreads > kOwners ? kThreads - kOwners : 1];

  DEVICE bool merge(OnlineSoftmax& softmax, Real (&output)[kValues], const Problem& problem) {
    const bool owns = threadIdx.x < kOwners;
    if (!owns) {
      Part<kValues>& part = parts[threadIdx.x - kOwners];
      UNROLL for (int half = 0; half < 2; ++half) part.states[half] = softmax.state(half);
      UNROLL for (int i = 0; i < kValues; ++i) part.values[i] = output[i];
    }
    __syncthreads();
    NO_UNROLL for (int other = threadIdx.x; owns && other < kThreads - kOwners; other += kOwners) {
      parts[other].add_to(softmax, output, problem);
    }
    return owns;
  }
};

// The parts that blocks leave in scratch for combine.cu. A slot holds one part of each row of a
// unit (split.cuh). `slab_offset` is the slab's first row, relative to the work's.
struct Partials {
  Real* states;  // (slot, head, row, 2), where with kPacksHeads the heads are key heads
  Real* values;  // (slot, head, row, kValueDim)

  DEVICE void store_states(const OnlineSoftmax& softmax, const Problem& problem, const Work& work,
                           int slab_offset, int slot) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const OnlineSoftmax::State state = softmax.state(half);
      const i64 at = index(problem, work, slab_offset + slab_row(half), slot);
      if (at >= 0 && lane_index() % 4 == 0)
        reinterpret_cast<OnlineSoftmax::State*>(states)[at] = state;
    }
  }

  // `output` holds the columns from `column` on.
  template <int kValues>
  DEVICE void store_values(const Real (&output)[kValues], const Problem& problem, const Work& work,
                           int slab_offset, int slot, int column = 0) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const i64 at = index(problem, work, slab_offset + slab_row(half), slot);
      if (at >= 0) store_row(values + at * kValueDim + column, kValueDim, output, half);
    }
  }

  // The columns from `column` on of a work's first slab. Unless it `exists`, the part is empty.
  template <int kValues>
  DEVICE void load(Part<kValues>& part, const Problem& problem, const Work& work, int slot,
                   int column, bool exists) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const i64 at = index(problem, work, slab_row(half), slot);
      const bool real = exists && at >= 0;
      part.states[half] = real ? reinterpret_cast<const OnlineSoftmax::State*>(states)[at]
                               : OnlineSoftmax::State{minus_infinity(), 0};
      UNROLL for (int i = 2 * half; i < kValues; i += 4) {
        const Two<Real> pair = real ? *reinterpret_cast<const Two<Real>*>(values + at * kValueDim +
                                                                          column + slab_column(i))
                                    : Two<Real>{};
        part.values[i] = pair.x, part.values[i + 1] = pair.y;
      }
    }
  }

 private:
  // Negative for a row that is not real.
  static DEVICE i64 index(const Problem& problem, const Work& work, int row, int slot) {
    row += work.row;
    if (unpack_row(problem, row).row >= work.band.rows) return -1;
    const u32 shared_by = rows_per_query(problem);
    const i64 head = i64(slot) * (problem.heads / shared_by) + work.head / shared_by;
    if constexpr (!kPacksHeads) return head * problem.queries + row;
    return head * min(problem.queries * problem.group, kTileQ) + u32(row) % kTileQ;
  }
};

// The parts of a walk's earlier segments of keys, merged in order just as one warp of combine.cu
// would. So a row's bits are the same whether each segment is a piece or the walk takes them all.
// Like a Total (long_sums.cuh), it lies in local memory and keeps long rows from drifting.
template <int kValues>
class Segments {
 public:
  // Ends a segment. Both then start afresh.
  DEVICE void take(OnlineSoftmax& softmax, Real (&output)[kValues], const Problem& problem,
                   bool first) {
    Part<kValues> part = {{softmax.state(0), softmax.state(1)}};
    UNROLL for (int i = 0; i < kValues; ++i) part.values[i] = output[i];
    Merged& merged = *local;
    if (first) merged = {};
    part.add_to(merged.softmax, merged.values, problem);
    softmax = {};
    clear(output);
  }

  // Ends the last of several segments, and gives back the whole.
  DEVICE void finish(OnlineSoftmax& softmax, Real (&output)[kValues], const Problem& problem) {
    take(softmax, output, problem, false);
    const Merged& merged = *local;
    softmax = merged.softmax;
    UNROLL for (int i = 0; i < kValues; ++i) output[i] = merged.values[i];
  }

 private:
  struct alignas(16) Merged {
    OnlineSoftmax softmax;
    Real values[kValues];
  };

  Local<Merged> local;
};
