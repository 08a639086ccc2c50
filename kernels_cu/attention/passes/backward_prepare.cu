// First step of the backward pass: each query's delta = rowsum(dO * O) - dlse, written beside its
// saved statistics, and each slab's share of dsinks. It also clears the dQ sums and the schedules'
// counters. With kRefines it runs for the second time, and adds what a pass found delta to lack.
//
// A warp takes a slab of 16 queries, and a quad two of its rows. There are no barriers.
#include "attention/common/gradients.cuh"
#include "attention/common/residual.cuh"

constexpr bool kHasResidual = PLANNED_OR(false);  // whether the forward pass saved one
constexpr bool kRefines = PLANNED_OR(false);      // whether this is the second run

struct Params {
  Problem problem;
  Workspace workspace;
  Tensor out, residual, stats, dout, dlse;
  int* counters;
  int counter_count, examples;
};

// The 8 values from `column` on, or zeros where they lie past the row's `columns`.
template <class T>
DEVICE void load_eight(float (&values)[8], const T* row, int column, int columns) {
  constexpr int kVector = 16 / sizeof(T);
  UNROLL for (int first = 0; first < 8; first += kVector) {
    // Loading the row's last vector again keeps branches from coming between the loads.
    const uint4 loaded =
        *reinterpret_cast<const uint4*>(row + min(column + first, columns - kVector));
    const u32 kept = column + first < columns ? ~0u : 0;
    const u32 words[4] = {loaded.x & kept, loaded.y & kept, loaded.z & kept, loaded.w & kept};
    UNROLL for (int w = 0; w < 4; ++w) {
      if constexpr (kSameType<T, float>) {
        values[first + w] = __uint_as_float(words[w]);
      } else {
        const float2 pair = unpack_pair(T(), words[w]);
        values[2 * w] = pair.x, values[2 * w + 1] = pair.y;
      }
    }
  }
}

// This lane's share of rowsum(dO * O), over kWidth columns from `start` on.
template <class T, int kWidth>
DEVICE Real partial_delta(const Params& params, const Work& work, int row, int start) {
  const Problem& problem = params.problem;
  Real sum = 0;
  UNROLL for (int first = 0; first < kWidth; first += 32) {
    const int column = start + first + lane_index() % 4 * 8;
    float out[8], dout[8];
    load_eight(out, params.out.at<T>(problem, work.example, work.head, row), column,
               problem.value_dim);
    load_eight(dout, params.dout.at<T>(problem, work.example, work.head, row), column,
               problem.value_dim);
    if constexpr (kHasResidual) {
      restore_residuals<T>(out, params.residual.at<u8>(problem, work.example, work.head, row),
                           column);
    }
    UNROLL for (int i = 0; i < 8; ++i) sum = fma(Real(out[i]), Real(dout[i]), sum);
  }
  return sum;
}

// Asking for few blocks lets the compiler spend registers on having every load in flight at once.
extern "C" __global__ void __launch_bounds__(kThreads, 4)
    attention_backward_prepare(const __grid_constant__ Params params) {
  const Problem& problem = params.problem;
  if (blockIdx.x == 0 && int(threadIdx.x) < params.counter_count) params.counters[threadIdx.x] = 0;
  const WarpSlab own(problem, params.workspace);
  if (own.example >= params.examples) return;
  const Work work = own.work(problem, params.workspace);
  const u32 slab = params.workspace.slab<false>(problem, work, work.head, work.row);

  RowStats saved[2];
  Real delta[2];
  UNROLL for (int half = 0; half < 2; ++half) {
    // Rows past the end read the last one, which keeps the loads free of branches.
    const int row = min(work.row_start + work.row + slab_row(half), problem.queries - 1);
    saved[half] = *params.stats.at<RowStats>(problem, work.example, work.head, row);
    // A whole row in flight would spill doubles, or a wide head.
    constexpr int kWidth = kDoubles ? 32 : kValueDim > 256 ? 128 / sizeof(Element) : kValueDim;
    delta[half] = partial_delta<Element, kWidth>(params, work, row, 0);
    NO_UNROLL for (int start = kWidth; start < kValueDim; start += kWidth) {
      delta[half] += partial_delta<Element, kWidth>(params, work, row, start);
    }
  }
  Real dsinks = 0;
  UNROLL for (int half = 0; half < 2; ++half) {
    // A row without probabilities has no gradient, whatever its dout and dlse hold.
    Real total = quad_sum(delta[half]);
    const bool live =
        work.row + slab_row(half) < work.band.rows && saved[half].log_sum != -minus_infinity();
    if (lane_index() % 4) continue;
    SlabStats& stats = params.workspace.stats[slab];
    const int place = SlabStats::place(slab_row(half));
    const auto sink_weight = [&] {
      const Real logit = sink_logit(problem, work.example, work.head);
      return exp2_approx(sink_exponent(problem, logit, saved[half].shift) - saved[half].log_sum);
    };
    if constexpr (kRefines)
      total += stats.delta[place] - (kSinks ? sink_weight() * total : 0);  // a sink's dP is 0
    if (live && params.dlse.data) {
      const int row = work.row_start + work.row + slab_row(half);
      total -= *params.dlse.at<float>(problem, work.example, work.head, row);
    }
    // A row of NaN has no maximum, and taking minus infinity off would unhide its hidden scores.
    stats.shift[place] = live && saved[half].shift != minus_infinity() ? saved[half].shift : 0;
    stats.log_sum[place] = live ? saved[half].log_sum : -minus_infinity();
    stats.delta[place] = live ? total : 0;
    if (kSinks && live) dsinks -= sink_weight() * total;
  }
  if (kSinks && params.workspace.dsinks) {
    dsinks = warp_sum(dsinks);
    if (lane_index() == 0) params.workspace.dsinks[slab] = dsinks;
  }
  if (params.workspace.progress) {
    if (lane_index() == 0) params.workspace.progress[slab] = {};
  } else if (params.workspace.dq_sums) {
    params.workspace.clear_dq(slab);
  }
}
