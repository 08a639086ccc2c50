// The backward pass for indices whose blocks hold no whole tiles, such as a list for each query.
// The formulas are in gradients.cuh, and the operands have their names from pass.cuh.
//
// Algorithm. A block takes one chunk (lists/gathering.cuh) of the queries that chose a span of
// keys.
//
//   For dK and dV, it keeps kRows of those keys, and gathers Q and dO past them, kColumns queries
//   at a time. Other chunks and heads have the same keys, so it adds its gradients to sums, by
//   atomics.
//
//   For dQ, or to refine delta, the chunk has up to kRows queries. The block keeps those, streams
//   the span past them, and leaves each row as a part, for join_parts.cu.
//
// Tiles and barriers. See steps.cuh. Rows can be gathered only once a barrier has handed over their
// queries, so those are noted one tile further ahead, in a ring of three.
//
// Planner. cuflash/_attention/pipelines/gathered_backward.py.
#include "attention/pipelines/gathered.cuh"

// The gradients that this pass computes, and as in portable_backward.cu, which of their columns.
constexpr bool kDq = PLANNED;
constexpr bool kDk = PLANNED;
constexpr bool kDv = PLANNED;
constexpr int kSpanStart = PLANNED;
constexpr int kSpanWidth = PLANNED;
constexpr int kResident = PLANNED;  // the blocks that a multiprocessor's registers must hold

struct Params {
  Tensor score_rows, value_rows, score_columns, value_columns;
  Problem problem;
  Gathering gathering;
  Workspace workspace;
  Parts parts;
  Tensor dk, dv;  // sums, as Real, from kSpanStart on
};

constexpr bool kKeyRows = kDk || kDv;
constexpr int kQueries = kKeyRows ? kColumns : kRows, kLists = kKeyRows ? 3 : 1;
constexpr int kNoted = kQueries > 32 ? kQueries : 32;  // trained.cuh looks at 32 at a time
static_assert(kKeyRows ? kGatheredColumns && !kDq : kGatheredRows);

struct Shared {
  SharedTile<kColumns, kHeadDim> score_columns[kStages];
  SharedTile<kColumns, kValueDim> value_columns[kStages];
  KeptTile<kRows, kHeadDim> score_rows;
  KeptTile<kRows, kValueDim> value_rows;
  SlabStats stats[kKeyRows ? kStages : 1][kQueries / kSlabRows];
  int queries[kLists][kNoted];
  // Read from here, to spare registers.
  Gathered own;
  Work work;
};
static_assert(sizeof(Shared) <= kSharedBytes);

class Block {
 public:
  DEVICE Block(const Params& params, Shared& shared)
      : params(params),
        problem(params.problem),
        shared(shared),
        own(shared.own),
        work(shared.work) {}

  DEVICE void run() {
    take_steps<kKeyRows>(
        problem, work, kKeyRows ? StraightWalk(own.work.head, {0, own.count}) : walk_over_keys(own),
        [&] {
          kKeyRows ? load_keys(shared.score_rows, shared.value_rows, work.row)
                   : load_queries(shared.score_rows, shared.value_rows, 0, 0);
        },
        [&](const Visit& visit, int stage) { load_columns(visit, stage); },
        [&](const Visit& visit, int stage, auto ahead) { step(visit, stage, ahead); }, [] {});
    if constexpr (!kKeyRows) leave_parts();
  }

 private:
  // Of the tile that starts at the chunk's query `first`.
  DEVICE int* queries(int first) const { return shared.queries[u32(first) / kQueries % kLists]; }

  DEVICE void load_columns(const Visit& visit, int stage) const {
    if constexpr (kKeyRows) {
      load_queries(shared.score_columns[stage], shared.value_columns[stage], visit.column, stage);
      const int next = visit.column + kColumns;
      if (threadIdx.x < kNoted) queries(next)[threadIdx.x] = own.query(next + threadIdx.x);
    } else {
      load_keys(shared.score_columns[stage], shared.value_columns[stage], visit.column);
    }
  }

  template <class Keys, class Values>
  DEVICE void load_keys(Keys& k, Values& v, int first) const {
    const auto load = [&](auto& tile, const Tensor& tensor, int width) {
      Plane{tensor,
            work.example,
            int(u32(work.head) / problem.group),
            own.work.column_start,
            own.work.band.columns,
            width}
          .load(tile, problem, first);
    };
    load(k, kKeyRows ? params.score_rows : params.score_columns, problem.head_dim);
    load(v, kKeyRows ? params.value_rows : params.value_columns, problem.value_dim);
  }

  // With their statistics. A query that is not there has no probabilities.
  template <class Queries, class Gradients>
  DEVICE void load_queries(Queries& q, Gradients& dout, int first, int stage) const {
    const int count = own.count - first;
    gather(q, kKeyRows ? params.score_columns : params.score_rows, problem.head_dim, problem,
           own.work, queries(first), count);
    gather(dout, kKeyRows ? params.value_columns : params.value_rows, problem.value_dim, problem,
           own.work, queries(first), count);
    const int index = threadIdx.x;
    if (index >= kQueries) return;
    const int query = queries(first)[index < count ? index : 0];
    const SlabStats& from =
        params.workspace.stats[params.workspace.slab<false>(problem, own.work, work.head, query)];
    SlabStats& to = shared.stats[stage][index / kSlabRows];
    const int source = SlabStats::place(query % kSlabRows),
              target = SlabStats::place(index % kSlabRows);
    const Real shift = from.shift[source], log_sum = from.log_sum[source],
               delta = from.delta[source];
    to.shift[target] = index < count ? shift : 0;
    to.log_sum[target] = index < count ? log_sum : -minus_infinity();
    to.delta[target] = index < count ? delta : 0;
  }

  template <class Ahead>
  DEVICE void step(const Visit& visit, int stage, Ahead ahead) {
    const auto& scores = shared.score_columns[stage];
    const auto& values = shared.value_columns[stage];
    Real s[kColumns / 2], dp[kColumns / 2];
    if constexpr (kDv && !kDk) {
      run_products(ahead, assign(s, shared.score_rows, scores));
      clear(dp);
    } else {
      run_products(ahead, assign(s, shared.score_rows, scores),
                   assign(dp, shared.value_rows, values));
    }
    const SlabStats* stats =
        kKeyRows ? shared.stats[stage] : shared.stats[0] + slab_offset() / kSlabRows;
    softmax_gradient<kKeyRows, kDq || kKeyRows>(
        s, dp, stats, problem,
        Slab{work, visit, slab_offset(), nullptr, queries(kKeyRows * visit.column)});
    if constexpr (kDv) p_gains.apply(s, dv);
    if constexpr (kDq || kDk) ds_gains.apply(dp, score_gradient);
    LeftSide p(s), ds(dp);
    const auto by_p = add(dv, p, values, kSpanStart);
    const auto by_ds = add(score_gradient, ds, scores, kSpanStart);
    if constexpr (kDk && kDv) {
      run_products([] {}, by_p, by_ds);
    } else if constexpr (kDv) {
      run_products([] {}, by_p);
    } else if constexpr (kDq || kDk) {
      run_products([] {}, by_ds);
    } else {
      UNROLL for (int i = 0; i < kColumns / 2; ++i) delta_errors[half_of(i)] += dp[i];
    }
    // A long chunk adds several times, for the reason in long_sums.cuh.
    const int done = visit.column + kColumns;
    if (kKeyRows && (done >= own.count || done % kRunColumns == 0)) {
      if constexpr (kDk)
        add_to_sums(params.dk, problem.head_dim, score_gradient, ds_gains, problem.scale);
      if constexpr (kDv) add_to_sums(params.dv, problem.value_dim, dv, p_gains, 1);
    }
  }

  // The gradient then starts afresh.
  template <int kValues>
  DEVICE void add_to_sums(const Tensor& sums, int columns, Real (&gradient)[kValues],
                          const RowGains& gains, Real scale) const {
    gains.remove(gradient);
    UNROLL for (int half = 0; half < 2; ++half) {
      const int row = work.row + slab_offset() + slab_row(half);
      Real* line = sums.at<Real>(problem, work.example, u32(work.head) / problem.group,
                                 work.row_start + row);
      UNROLL for (int i = 0; i < kValues; ++i) {
        const bool real = row < work.band.rows && kSpanStart + slab_column(i) < columns;
        if (half_of(i) == half) reduce_add_if(real, line + slab_column(i), gradient[i] * scale);
      }
    }
    clear(gradient);
  }

  DEVICE void leave_parts() {
    ds_gains.remove(score_gradient);
    UNROLL for (int half = 0; half < 2; ++half) {
      const Real error = quad_sum(delta_errors[half]);
      const int row = slab_offset() + slab_row(half);
      if (row >= own.count) continue;
      if constexpr (kDq) {
        params.parts.store(own.part(row), score_gradient, half);
      } else if (lane_index() % 4 == 0) {
        params.parts.state(own.part(row)) = {0, error};
      }
    }
  }

  const Params& params;
  const Problem& problem;
  Shared& shared;
  const Gathered& own;
  const Work& work;
  Real score_gradient[(kSpanWidth ? kSpanWidth : kHeadDim) / 2] = {};
  Real dv[(kSpanWidth ? kSpanWidth : kValueDim) / 2] = {};
  Real delta_errors[2] = {};
  RowGains p_gains, ds_gains;
};

extern "C" __global__ void __launch_bounds__(kThreads, kResident)
    attention_gathered_backward(const __grid_constant__ Params params) {
  const u32 tiles = kKeyRows ? (params.gathering.span - 1) / kRows + 1 : 1;  // of keys, in a span
  const Gathered own(params.gathering, params.problem, blockIdx.x / tiles);
  if (own.count == 0) return;
  Work work = own.work;
  if constexpr (kKeyRows) {
    work.band = work.band.transposed(), work.row = own.first_key + blockIdx.x % tiles * kRows;
    work.row_start = own.work.column_start, work.column_start = own.work.row_start;
    if (work.row >= work.band.rows) return;
  }
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) shared.own = own, shared.work = work;
  if (threadIdx.x < kNoted) shared.queries[0][threadIdx.x] = own.query(threadIdx.x);
  __syncthreads();
  Block(params, shared).run();
}
