// One pass of either family's backward kernel, which computes the gradients that kDq, kDk and kDv
// choose. Wide heads leave no room for all three at once.
//
// A pass for dQ alone is the pass for dK with the roles swapped: it keeps Q and dO, and streams K
// and V. Hence the kernels' names: a block keeps rows, streams columns, and has each as a "score"
// operand (Q or K) and a "value" operand (dO or V).
//
// A pass for none of them refines delta, for precision="high". It is the pass for dQ without the
// last product.
#pragma once
#include "attention/common/gradients.cuh"
#include "attention/common/group_sums.cuh"
#include "attention/common/query_tile.cuh"

constexpr int kTileK = PLANNED;  // the keys in a tile
// The gradients that this pass computes.
constexpr bool kDq = PLANNED_OR(false);
constexpr bool kDk = PLANNED_OR(false);
constexpr bool kDv = PLANNED_OR(false);

constexpr bool kKeyRows = kDk || kDv;
constexpr bool kFusedDq = kDq && kKeyRows;
constexpr bool kRefinesDelta = !kDq && !kKeyRows;
constexpr bool kMultipliesDs = kDq || kDk, kNeedsDs = kMultipliesDs || kRefinesDelta;
constexpr int kRows = kKeyRows ? kTileK : kTileQ, kColumns = kKeyRows ? kTileQ : kTileK;
static_assert(!kFusedDq || kWeightParts == 1);
static_assert(!kSplitGroup || kKeyRows);

// The head of the arrays that a work keeps.
DEVICE int kept_head(const Problem& problem, const Work& work) {
  return kSplitGroup ? u32(work.head) / problem.group : work.head;
}

// `store_gradient`, or with kSplitGroup a share of one.
template <int kValues>
DEVICE void deliver_gradient(const Tensor& tensor, int columns, const Real (&values)[kValues],
                             const Problem& problem, const Work& work, int slab_offset) {
  if constexpr (kSplitGroup) {
    UNROLL for (int half = 0; half < 2; ++half) {
      const int row = work.row + slab_offset + slab_row(half);
      float4* sums =
          tensor.at<float4>(problem, work.example, kept_head(problem, work), work.row_start + row);
      if (row < work.band.rows) add_group_sums<kVectorSums>(sums, values, half);
    }
  } else {
    store_gradient(tensor, columns, values, problem, work, slab_offset);
  }
}

// Nothing magnifies a gradient's error, as delta does the output's. So where P and dS are rounded
// to 16 bits, a run (long_sums.cuh) may be as long as a plain sum.
DEVICE bool ends_gradient_run(const Problem& problem, const Work& work, u32 visits) {
  constexpr int kRun = kSameType<Element, float> || kHighPrecision ? kRunColumns : kLongestPlainSum;
  return visits && ends_run<kColumns, kRun>(work, visits, heads_visited<kKeyRows>(problem));
}

// Ends a run of a gradient's sums, which then start afresh with the same gains.
template <int kValues>
DEVICE void end_run(Total<kValues>& total, Real (&sums)[kValues], const RowGains& gains) {
  __syncwarp();  // or two totals would be loaded at once, into registers that are not there
  gains.remove(sums);
  total.add_to(sums);
  total.set(sums);
  clear(sums);
}

// A row of dS sums to what its delta lacks. Found from the very dP that the later passes compute,
// that cancels even in a row that is nearly one-hot. backward_prepare.cu takes it from delta's
// place.
class DeltaErrors {
 public:
  template <int kValues>
  DEVICE void add(const Real (&ds)[kValues]) {
    UNROLL for (int i = 0; i < kValues; ++i) sums[half_of(i)] += ds[i];
  }

  DEVICE void store(const Workspace& workspace, const Problem& problem, const Work& work,
                    int slab_offset) const {
    store_delta_errors({quad_sum(sums[0]), quad_sum(sums[1])}, workspace, problem, work,
                       slab_offset);
  }

 private:
  Real sums[2] = {};
};
