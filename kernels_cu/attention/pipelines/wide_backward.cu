// The backward pass on Hopper for head dims over 256. The formulas are in gradients.cuh.
//
// Algorithm. A pass finds one gradient, which a leader and a follower share (hopper/halves.cuh). A
// block takes one work, keeps its 64 rows and streams the columns past them. See pass.cuh for
// names.
//
//   pass   the leader                     both, each for its own columns
//   dV     P^T, from S^T = K Q^T          dV += P^T dO
//   dK     dS^T, with dP^T = V dO^T too   dK += dS^T Q
//   dQ     dS, from S and dP              dQ += dS K
//
// Tiles. The rows leave room for only one tile of each streamed array. The "summed" one is on the
// right above. The other is freed sooner, so it is loaded and multiplied first.
//
// Barriers. One producer thread fills all rings but the last.
//
//   ring       holds                           released
//   rows       K and V (Q, dO and its stats)   never
//   visit      a Visit, and its Q's stats      after P and dS are known
//   other      a tile of columns               after its product
//   summed     a tile of columns               after both warpgroups' sums
//   handover   P or dS, from the leader        once the follower has read them
//
// Planner. cuflash/_attention/pipelines/wide_backward.py.
#include "attention/common/pass.cuh"
#include "attention/common/schedule.cuh"
#include "attention/sources/tma_tensor.cuh"
#include "hopper/halves.cuh"

constexpr int kSummedStages = PLANNED;  // of the summed ring
constexpr int kOtherStages = PLANNED;   // of the other ring

struct Params {
  TmaTensor score_rows, value_rows, score_columns, value_columns;
  Problem problem;
  Schedule schedule;
  Workspace workspace;
  Tensor score_gradient, dv;  // the first is dK, or dQ in a pass for dQ alone
};

static_assert(kRows == kGroupRows && kDq + kDk + kDv <= 1 && !kSplitGroup);
constexpr int kSummedDim = kDv ? kValueDim : kHeadDim, kOtherDim = kDv ? kHeadDim : kValueDim;
constexpr int kVisitStages = 2;

struct alignas(16) Weights {
  float values[kColumns / 2];
};

struct Shared {
  SharedTile<Element, kRows, kHeadDim> score_rows;
  SharedTile<Element, kColumns, kSummedDim> summed[kSummedStages];
  SharedTile<Element, kColumns, kOtherDim> other[kOtherStages];
  Stages<SharedTile<Element, kRows, kValueDim>, kNeedsDs> value_rows;
  Handover<Weights> handover;
  SlabStats stats[kKeyRows ? kVisitStages : 1][kTileQ / kSlabRows];
  Visit visits[kVisitStages];
  Work work;
  int steps;
  Ring<1> row_ring;
  Ring<kVisitStages> visit_ring;
  Ring<kSummedStages> summed_ring;
  Ring<kOtherStages> other_ring;
};
static_assert(sizeof(Shared) <= kSharedBytes);

// Where a role stands in each ring.
struct Cursors {
  Cursor<1> row, handover;
  Cursor<kVisitStages> visit;
  Cursor<kSummedStages> summed;
  Cursor<kOtherStages> other;
};

DEVICE void produce(const Params& params, Shared& shared) {
  const Problem& problem = params.problem;
  const Work& work = shared.work;
  Walk<kKeyRows, kRows, kColumns> walk(problem, work);
  if (walk.remaining == 0) return;
  Cursors at;
  const auto load_stats = [&](int stage, int head, int query, Mbarrier& full) {
    const u32 slab = params.workspace.slab<kKeyRows>(problem, work, head, query);
    bulk_load(shared.stats[stage], params.workspace.stats + slab, sizeof(shared.stats[0]), full);
  };
  const auto rows_of = [&](const TmaTensor& tensor) {
    return TmaRows(tensor, problem, work.example, work.head, work.row_start, work.band.rows);
  };
  Mbarrier& kept = shared.row_ring.publish(at.row, sizeof(shared.score_rows) +
                                                       kNeedsDs * sizeof(shared.value_rows[0]) +
                                                       !kKeyRows * sizeof(shared.stats[0]));
  rows_of(params.score_rows).load(shared.score_rows, work.row, kept);
  if constexpr (kNeedsDs) rows_of(params.value_rows).load(shared.value_rows[0], work.row, kept);
  if constexpr (!kKeyRows) load_stats(0, work.head, work.row, kept);

  while (walk.remaining) {
    const Visit visit = walk.next();
    const int head = kKeyRows ? visit.head : u32(visit.head) / problem.group;
    const int stage = shared.visit_ring.claim(at.visit);
    shared.visits[stage] = visit;
    Mbarrier& full = shared.visit_ring.publish(at.visit, kKeyRows * sizeof(shared.stats[0]));
    if constexpr (kKeyRows) load_stats(stage, head, visit.column, full);
    const auto load = [&](const TmaTensor& tensor, auto& tiles, auto& ring, auto& cursor) {
      auto& tile = tiles[ring.claim(cursor)];
      TmaRows(tensor, problem, work.example, head, work.column_start, work.band.columns)
          .load(tile, visit.column, ring.publish(cursor, sizeof(tile)));
    };
    load(kDv ? params.score_columns : params.value_columns, shared.other, shared.other_ring,
         at.other);
    load(kDv ? params.value_columns : params.score_columns, shared.summed, shared.summed_ring,
         at.summed);
  }
}

template <bool kLeads>
class MathGroup {
  using Own = Half<kLeads, kSummedDim>;
  static constexpr bool kSums = Own::kWidth > 0 && !kRefinesDelta;

 public:
  DEVICE MathGroup(const Params& params, Shared& shared)
      : params(params), problem(params.problem), shared(shared), work(shared.work) {}

  DEVICE void run() {
    Total<Own::kValues> total;
    total.reset();
    clear(sums);
    int steps = warp_uniform(shared.steps);
    if (steps) shared.row_ring.acquire(at.row);
    NO_UNROLL while (steps--) {
      Weights terms;
      if constexpr (kLeads) {
        find(terms);
        if constexpr (kRefinesDelta) delta_errors.add(terms.values);
        if constexpr (!kRefinesDelta) shared.handover.give(at.handover, terms);
      } else if constexpr (kSums) {
        shared.handover.take(at.handover, terms);
      }
      const int stage = shared.summed_ring.acquire(at.summed);
      if constexpr (kSums) add(terms, shared.summed[stage]);
      shared.summed_ring.release(at.summed);
      if (kSums && ends_gradient_run(problem, work, steps)) end_run(total, sums, gains);
    }
    if constexpr (kLeads && kRefinesDelta)
      delta_errors.store(params.workspace, problem, work, slab_offset());
    if constexpr (kSums) {
      gains.remove(sums);
      total.add_to(sums);
      if constexpr (!kDv) scale_rows(sums, problem.scale, problem.scale);
      Tensor gradient = kDv ? params.dv : params.score_gradient;
      gradient.data += Own::kFirst * sizeof(Element);
      const int columns = (kDv ? problem.value_dim : problem.head_dim) - Own::kFirst;
      store_gradient(gradient, min(columns, Own::kWidth), sums, problem, work, slab_offset());
    }
  }

 private:
  // P in the pass for dV, and otherwise dS.
  DEVICE void find(Weights& terms) {
    float spare[kColumns / 2];
    auto &s = kDv ? terms.values : spare, &dp = kDv ? spare : terms.values;
    const auto other = shared.other[shared.other_ring.acquire(at.other)].rows();
    if constexpr (kDv) {
      start_product(s, shared.score_rows.rows(), other);
      finish_products<0>(s);
      shared.other_ring.release(at.other);
      clear(dp);
    } else {
      // If the summed tile is late, the other is free by then, and its next load should not wait.
      start_product(dp, shared.value_rows[0].rows(), other);
      finish_products<0>(dp);
      shared.other_ring.release(at.other);
      start_product(s, shared.score_rows.rows(),
                    shared.summed[shared.summed_ring.acquire(at.summed)].rows());
      finish_products<0>(s);
    }
    const int stage = shared.visit_ring.acquire(at.visit);
    const SlabStats* stats =
        kKeyRows ? shared.stats[stage] : shared.stats[0] + slab_offset() / kSlabRows;
    softmax_gradient<kKeyRows, !kRefinesDelta>(s, dp, stats, problem,
                                               Slab{work, shared.visits[stage], slab_offset()});
    if constexpr (kKeyRows) pin(terms.values);  // so that the stats have been read
    shared.visit_ring.release(at.visit);
  }

  template <class Tile>
  DEVICE void add(Weights& terms, const Tile& tile) {
    u32 pairs[kWeightParts * kColumns / 4];
    gains.apply(terms.values, sums);
    pack_fragment<Element>(pairs, terms.values);
    start_accumulating(sums, pairs, tile.columns(Own::kFirst));
    finish_products<0>(sums, pairs);
  }

  const Params& params;
  const Problem& problem;
  Shared& shared;
  const Work& work;
  Cursors at;
  float sums[Own::kValues];
  RowGains gains;
  DeltaErrors delta_errors;
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention_wide_backward(const __grid_constant__ Params params) {
  Shared& shared = shared_memory<Shared>();
  const Work work = params.schedule.work<kKeyRows, kRows>(params.problem, blockIdx.x);
  if (kRagged && work.row >= work.room) return;
  if (threadIdx.x == 0) {
    shared.work = work;
    shared.steps = Walk<kKeyRows, kRows, kColumns>(params.problem, work).remaining;
    shared.row_ring.init(1, 1);
    shared.visit_ring.init(1, kGroupWarps);
    shared.other_ring.init(1, kGroupWarps);
    shared.summed_ring.init(1, 2 * kGroupWarps);
    shared.handover.init();
    fence_async_proxy();
  }
  __syncthreads();
  specialise<2, 40>([&] { produce(params, shared); },
                    [&](int group) __attribute__((always_inline)) {
                      if (group == 0) return MathGroup<true>(params, shared).run();
                      MathGroup<false>(params, shared).run();
                    });
}
