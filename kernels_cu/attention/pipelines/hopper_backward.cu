// The backward pass on Hopper. The formulas are in gradients.cuh.
//
// Algorithm. Persistent blocks take works: kTileK keys of one key head. The block keeps its K and
// V, and streams Q and dO past them, kTileQ queries at a time. It does so for every head of the
// group or, with kSplitGroup, for one of them (group_sums.cuh):
//
//   S^T = K Q^T     dP^T = V dO^T     dV += P^T dO     dK += dS^T Q     dQ sums += dS K
//
// A pass may compute only some of these, and pass.cuh explains the names that it then needs.
//
// Tiles. Each math warpgroup owns 64 rows, with their S, dP and gradients in registers. Where dQ is
// fused in, they also write dS to shared memory, and each multiplies half of it by K and adds that
// to the sums in global memory. They do so a step late, so neither waits for the other's dS, and
// one's exponentials can run under the other's products.
//
// In a long launch the producer's idle warps also clear and round those sums (upkeep.cuh).
//
// Under blocks of 64 there is one math warpgroup, and two blocks share a multiprocessor.
//
// Barriers. One producer thread fills all rings but ds, and every math warp reads all but the last:
//
//   ring            holds                       released
//   work            the work, and its length    after its results are stored
//   score_rows      K (Q and its stats)         after the work's last product
//   value_rows      V (dO)                      after the work's last dP
//   score_columns   Q and its stats (K), Visit  after dK (dQ)
//                   and any ScoreTiles
//   value_columns   dO (V)                      after dV, or else after dP
//   ds              dS^T, from the math warps   after dS K, in the next step
//   errand          the work's plane of sums    by the porter, once that is clear. The producer
//                                               waits for this before the work's second step
//
// Words. A work is the tile of rows that a block keeps (work.cuh). Its walk is the tiles of columns
// that it sees, and a visit is one of them (walk.cuh). A slab is 16 rows in a warp's registers
// (tile/fragment.cuh). A ticket is a work's number (schedule.cuh).
//
// Planner. cuflash/_attention/pipelines/hopper_backward.py.
#include "attention/common/pass.cuh"
#include "attention/common/schedule.cuh"
#include "attention/common/upkeep.cuh"
#include "attention/sources/score_tiles.cuh"
#include "attention/sources/tma_tensor.cuh"
#include "hopper/ring.cuh"
#include "hopper/roles.cuh"

constexpr int kRowStages = PLANNED;    // of the score_rows ring
constexpr int kScoreStages = PLANNED;  // of the score_columns ring
constexpr int kValueStages = PLANNED;  // of the value_columns ring

struct Params {
  TmaTensor score_rows, value_rows, score_columns, value_columns;
  Problem problem;
  Schedule schedule;
  Workspace workspace;
  Tensor score_gradient, dv;  // the first is dK, or dQ in a pass for dQ alone
  TmaTensor scores;
  Upkeep upkeep;
};

constexpr int kMathGroups = kRows / kGroupRows, kMathWarps = kMathGroups * kGroupWarps;
constexpr bool kCrowded = kTransposedDq;  // its fragments leave a thread only 32 other registers
constexpr int kWorkStages = 2, kDsStages = 2;
static_assert(!kFusedDq || (kDk && kDv && kMathGroups == 2 && kRowStages > 1), "see FusedDq");

// Where a step's dS K belongs.
struct alignas(8) Destination {
  static constexpr u32 kNowhere = ~0u;

  u32 slab;  // of the workspace
  int ends_work;
};

struct Shared {
  SharedTile<Element, kRows, kHeadDim, kHeadUsed> score_rows[kRowStages];
  SharedTile<Element, kColumns, kHeadDim, kHeadUsed> score_columns[kScoreStages];
  SharedTile<Element, kColumns, kValueDim, kValueUsed> value_columns[kValueStages];
  Stages<SharedTile<Element, kRows, kValueDim, kValueUsed>, kNeedsDs> value_rows;
  Stages<SharedTile<Element, kRows, (kColumns + 31) / 32 * 32>, kFusedDq * kDsStages> ds;
  ScoreTiles<kKeyRows, kTileQ, kTileK, kScoreStages> scores;
  SlabStats stats[kKeyRows ? kScoreStages : kRowStages][kTileQ / kSlabRows];  // travel with Q
  Visit visits[kScoreStages];
  Destination destinations[kScoreStages], ds_destinations[kDsStages];
  Walk<kKeyRows, kRows, kColumns> walk;  // the producer's, which has too few registers for it
  Work works[kWorkStages];
  int steps[kWorkStages];  // of each work; negative ends the kernel
  Ring<kWorkStages> work_ring;
  Ring<kRowStages> score_row_ring;
  Ring<1> value_row_ring;
  Ring<kScoreStages> score_column_ring;
  Ring<kValueStages> value_column_ring;
  Ring<kDsStages> ds_ring;
  Ring<1> errand_ring;
  Errand errand;
  int closed;
};
static_assert(sizeof(Shared) <= kSharedBytes);

// Where a role stands in each ring.
struct Cursors {
  Cursor<kWorkStages> work;
  Cursor<kRowStages> score_row;
  Cursor<1> value_row;
  Cursor<kScoreStages> score_column;
  Cursor<kValueStages> value_column;
  Cursor<1> errand;
};

DEVICE bool has_upkeep(const Params& params) { return kFusedDq && params.workspace.progress; }

class Producer {
 public:
  DEVICE Producer(const Params& params, Shared& shared) : params(params), shared(shared) {}

  DEVICE void run() {
    for (int ticket = blockIdx.x; ticket < params.schedule.works;
         ticket = params.schedule.draw_ticket()) {
      Work& work = shared.works[shared.work_ring.claim(at.work)];
      work = params.schedule.work<kKeyRows, kRows>(params.problem, ticket);
      if (kRagged && work.row >= work.room) {
        send_errand({plane_of(work), false});
        continue;
      }
      auto& walk = shared.walk = {params.problem, work};
      shared.steps[at.work.stage()] = walk.remaining;
      shared.work_ring.publish(at.work, 0);
      send_errand({plane_of(work), walk.remaining});
      if (walk.remaining == 0) continue;
      load_score_rows(work);
      for (bool first = true; walk.remaining; first = false) {
        load_columns(work, walk.next());
        if (kNeedsDs && first) load_value_rows(work);  // last, since its only stage frees up last
        if (first && has_upkeep(params)) shared.errand_ring.claim(at.errand);
      }
    }
    shared.steps[shared.work_ring.claim(at.work)] = -1;
    shared.work_ring.publish(at.work, 0);
    send_errand({Errand::kClosing, true});  // the flush then makes the last addition
  }

 private:
  DEVICE void send_errand(const Errand& errand) {
    if (!has_upkeep(params)) return;
    shared.errand_ring.claim(at.errand);
    shared.errand = errand;
    shared.errand_ring.publish(at.errand, 0);
  }

  DEVICE u32 plane_of(const Work& work) const {
    const u32 heads = u32(params.problem.heads) / heads_visited<kKeyRows>(params.problem);
    return work.example * heads + work.head;
  }

  DEVICE void load_score_rows(const Work& work) {
    if constexpr (kNeedsDs)
      rows_of(params.value_rows, work).prefetch(shared.value_rows[0], work.row);
    const int stage = shared.score_row_ring.claim(at.score_row);
    auto& tile = shared.score_rows[stage];
    Mbarrier& full = shared.score_row_ring.publish(
        at.score_row, sizeof(tile) + !kKeyRows * sizeof(shared.stats[0]));
    rows_of(params.score_rows, work).load(tile, work.row, full);
    if constexpr (!kKeyRows) load_stats(stage, work, work.head, work.row, full);
  }

  DEVICE void load_value_rows(const Work& work) {
    auto& tile = shared.value_rows[shared.value_row_ring.claim(at.value_row)];
    Mbarrier& full = shared.value_row_ring.publish(at.value_row, sizeof(tile));
    rows_of(params.value_rows, work).load(tile, work.row, full);
  }

  DEVICE void load_columns(const Work& work, const Visit& visit) {
    const int head = kKeyRows ? visit.head : u32(visit.head) / params.problem.group;
    const int stage = shared.score_column_ring.claim(at.score_column);
    shared.visits[stage] = visit;
    if constexpr (kFusedDq)
      shared.destinations[stage] = {slab(work, head, visit.column), shared.walk.remaining == 0};
    auto& scores = shared.score_columns[stage];
    Mbarrier& full = shared.score_column_ring.publish(
        at.score_column,
        sizeof(scores) + kKeyRows * sizeof(shared.stats[0]) + shared.scores.kBytes);
    columns_of(params.score_columns, work, head).load(scores, visit.column, full);
    if constexpr (kKeyRows) load_stats(stage, work, head, visit.column, full);
    shared.scores.load(stage, params.scores, params.problem, work, visit, full);

    auto& values = shared.value_columns[shared.value_column_ring.claim(at.value_column)];
    columns_of(params.value_columns, work, head)
        .load(values, visit.column,
              shared.value_column_ring.publish(at.value_column, sizeof(values)));
  }

  DEVICE void load_stats(int stage, const Work& work, int head, int query, Mbarrier& full) {
    bulk_load(shared.stats[stage], params.workspace.stats + slab(work, head, query),
              sizeof(shared.stats[0]), full);
  }

  DEVICE u32 slab(const Work& work, int head, int query) const {
    return params.workspace.slab<kKeyRows>(params.problem, work, head, query);
  }

  DEVICE TmaRows rows_of(const TmaTensor& tensor, const Work& work) const {
    return {tensor,         params.problem, work.example, kept_head(params.problem, work),
            work.row_start, work.band.rows};
  }

  DEVICE TmaRows columns_of(const TmaTensor& tensor, const Work& work, int head) const {
    return {tensor, params.problem, work.example, head, work.column_start, work.band.columns};
  }

  const Params& params;
  Shared& shared;
  Cursors at;
};

// The porter of upkeep.cuh. A work's last addition comes in the first step of the next that has
// any, and the release of its K then tells the porter so.
DEVICE void run_errands(const Params& params, Shared& shared) {
  Cursor<1> at;
  Cursor<kRowStages> keys = {kRowStages};  // a lap ahead, as if to claim the stage again
  for (u32 pending = Errand::kClosing;;) {
    shared.errand_ring.acquire(at);
    const u32 plane = warp_uniform(shared.errand.plane), adds = warp_uniform(shared.errand.adds);
    if (plane != Errand::kClosing) params.upkeep.clear(params.workspace, plane);
    shared.errand_ring.release(at);
    if (!adds) {
      params.upkeep.count_work(params.workspace, plane);
      continue;
    }
    if (pending != Errand::kClosing) {
      shared.score_row_ring.claim(keys), keys.advance();
      params.upkeep.count_work(params.workspace, pending);
    }
    if ((pending = plane) == Errand::kClosing) break;
  }
  shared.closed = true;
}

// A math warpgroup's half of dQ += dS K. Each step shares its dS, and multiplies the step's before,
// which may belong to the previous work. The halves are of the queries if there are 128, or else of
// the columns, where the two products overlap if they must to start on a panel's edge.
// wgmma's height is always 64, so other numbers of queries take dQ^T += K^T dS^T (kTransposedDq).
class FusedDq {
  static constexpr bool kSplitsQueries = kTileQ == 2 * kGroupRows;
  static constexpr int kWidth = kSplitsQueries || kHeadDim < 64 ? kHeadDim : 64;
  static constexpr int kShare = kSplitsQueries ? kHeadDim : kHeadDim / 2;
  static_assert(!kTransposedDq || kHeadDim == 2 * kGroupRows);

 public:
  using Product = float[kTransposedDq ? kTileQ / 2 : kWidth / 2];

  // The first step multiplies whatever the stages hold, and its result goes nowhere.
  DEVICE FusedDq(const Params& params, Shared& shared, int group)
      : params(params), shared(shared), group(group) {
    if constexpr (kFusedDq) publish({Destination::kNowhere, false});
  }

  DEVICE void claim() { shared.ds_ring.claim(writing); }

  template <int kPairs>
  DEVICE void write(const u32 (&ds)[kPairs], int slab_offset) {
    shared.ds[writing.stage()].store(slab_offset, ds);
  }

  DEVICE void publish(const Destination& destination) {
    if (threadIdx.x == kGroupThreads) shared.ds_destinations[writing.stage()] = destination;
    fence_async_proxy();
    shared.ds_ring.publish_warp(writing);
  }

  DEVICE void start(Product& dq) {
    const auto ds = shared.ds[shared.ds_ring.acquire(reading)].columns(first_query());
    const auto k = shared.score_rows[keys.stage()].columns(first_column());
    if constexpr (kTransposedDq) {
      start_product(dq, k, ds);
    } else {
      start_product(dq, ds, k);
    }
  }

  DEVICE void add(const Product& dq) {
    const Destination destination = shared.ds_destinations[reading.stage()];
    shared.ds_ring.release(reading);
    if (destination.slab == Destination::kNowhere) return;
    add_to(destination.slab, dq);
    if (warp_uniform(destination.ends_work)) shared.score_row_ring.release(keys);
  }

  DEVICE void flush() {
    Product dq;
    start(dq);
    finish_products<0>(dq);
    add(dq);
  }

 private:
  DEVICE void add_to(u32 slab, const Product& dq) const {
    if constexpr (kTransposedDq)
      return params.workspace.add_transposed_dq(slab, first_column(), dq);
    const u32 own_slab = slab + first_query() / kSlabRows + threadIdx.x / 32 % kGroupWarps;
    float4* sums = params.workspace.dq_sum(own_slab, first_column());
    UNROLL for (int column = 0; column < kWidth; column += 8) {
      const int i = column / 2;
      const bool used = (group ? kHeadDim - kWidth : 0) + column < kHeadUsed;
      if (used && (group == 0 ? column < kShare : column >= kWidth - kShare)) {
        reduce_add(sums + column / 8 * 32, {dq[i], dq[i + 1], dq[i + 2], dq[i + 3]});
      }
    }
  }

  DEVICE int first_query() const { return kSplitsQueries ? group * kGroupRows : 0; }
  DEVICE int first_column() const { return group * (kHeadDim - kWidth); }

  const Params& params;
  Shared& shared;
  const int group;
  Cursor<kDsStages> writing, reading;
  Cursor<kRowStages> keys;
};

class MathGroup {
 public:
  DEVICE MathGroup(const Params& params, Shared& shared, int group)
      : params(params), shared(shared), group(group), fused(params, shared, group) {}

  DEVICE void run() {
    for (int steps; (steps = warp_uniform(shared.steps[shared.work_ring.acquire(at.work)])) >= 0;) {
      clear(score_gradient);
      clear(dv);
      p_gains = ds_gains = {};
      delta_errors = {};
      Total<kHeadDim / 2> score_total;
      Total<kValueDim / 2> dv_total;
      if constexpr (kMultipliesDs) score_total.reset();
      if constexpr (kDv) dv_total.reset();
      if (steps) {
        shared.score_row_ring.acquire(at.score_row);
        if constexpr (kNeedsDs) shared.value_row_ring.acquire(at.value_row);
        while (steps) {
          step(--steps == 0);
          if (!ends_gradient_run(params.problem, work(), steps)) continue;
          if constexpr (kMultipliesDs) end_run(score_total, score_gradient, ds_gains);
          if constexpr (kDv) end_run(dv_total, dv, p_gains);
        }
        if constexpr (kFusedDq) {
          at.score_row.advance();  // FusedDq releases it
        } else {
          shared.score_row_ring.release(at.score_row);
        }
      }
      const Problem& problem = params.problem;
      if constexpr (kDv) {
        p_gains.remove(dv);
        dv_total.add_to(dv);
        deliver_gradient(params.dv, problem.value_dim, dv, problem, work(), slab_offset());
      }
      if constexpr (kRefinesDelta)
        delta_errors.store(params.workspace, problem, work(), slab_offset());
      if constexpr (kMultipliesDs) {
        ds_gains.remove(score_gradient);
        score_total.add_to(score_gradient);
        scale_rows(score_gradient, problem.scale, problem.scale);
        deliver_gradient(params.score_gradient, problem.head_dim, score_gradient, problem, work(),
                         slab_offset());
      }
      shared.work_ring.release(at.work);
    }
    if constexpr (kFusedDq) fused.flush();
  }

 private:
  DEVICE void step(bool last) {
    float s[kColumns / 2], dp[kColumns / 2];
    const int stage = shared.score_column_ring.acquire(at.score_column);
    if (kColumns < kRows && !kCrowded && sees_nothing(shared.visits[stage]))
      return pass_over(stage, last);
    const auto& scores = shared.score_columns[stage];
    const auto& values = shared.value_columns[at.value_column.stage()];
    start_product(s, shared.score_rows[at.score_row.stage()].rows(group * kGroupRows),
                  scores.rows());
    shared.value_column_ring.acquire(at.value_column);
    if constexpr (kNeedsDs) {
      start_product(dp, shared.value_rows[0].rows(group * kGroupRows), values.rows());
      finish_products<0>(s, dp);
      if (last) shared.value_row_ring.release(at.value_row);
      if constexpr (!kDv) shared.value_column_ring.release(at.value_column);
    } else {
      finish_products<0>(s);
      clear(dp);
    }

    if constexpr (kFusedDq && !kCrowded) fused.claim();
    const SlabStats* stats = kKeyRows
                                 ? shared.stats[stage]
                                 : shared.stats[at.score_row.stage()] + slab_offset() / kSlabRows;
    decltype(shared.scores)::Fragment tiled;
    shared.scores.read(stage, slab_offset(), tiled);
    softmax_gradient<kKeyRows, !kRefinesDelta, kCrowded>(
        s, dp, stats, params.problem, Slab{work(), shared.visits[stage], slab_offset(), tiled});
    if constexpr (kRefinesDelta) {
      delta_errors.add(dp);
      return shared.score_column_ring.release(at.score_column);
    }
    if constexpr (kCrowded) pin(s), pin(dp), fused.claim();  // so that no packing starts early
    if constexpr (kDv) p_gains.apply(s, dv);
    if constexpr (kNeedsDs) ds_gains.apply(dp, score_gradient);
    u32 p[kWeightParts * kColumns / 4], ds[kWeightParts * kColumns / 4];
    pack_fragment<Element>(p, s);
    pack_fragment<Element>(ds, dp);

    FusedDq::Product dq;
    if constexpr (kFusedDq) fused.write(ds, slab_offset());
    if constexpr (kDv) start_accumulating(dv, p, values.columns());
    if constexpr (kFusedDq) {
      fused.publish(shared.destinations[stage]);
      fused.start(dq);
    }
    if constexpr (kNeedsDs) start_accumulating(score_gradient, ds, scores.columns());
    if constexpr (kDv) {
      finish_products<kNeedsDs>(dv, p);
      shared.value_column_ring.release(at.value_column);
    }
    if constexpr (kFusedDq) {
      pin(dq);
      fused.add(dq);
    }
    if constexpr (kNeedsDs) finish_products<0>(score_gradient, ds);
    shared.score_column_ring.release(at.score_column);
  }

  // At the band's edge, a narrow tile can lie wholly outside it for this warpgroup's rows.
  DEVICE bool sees_nothing(const Visit& visit) const {
    if (!warp_uniform(visit.masked)) return false;
    const int row = work().row + group * kGroupRows;
    return warp_uniform(work().band.misses(row, kGroupRows, visit.column, kColumns));
  }

  // A step whose P and dS are zero.
  DEVICE void pass_over(int stage, bool last) {
    if (kNeedsDs && last) shared.value_row_ring.release(at.value_row);
    shared.value_column_ring.acquire(at.value_column);
    shared.value_column_ring.release(at.value_column);
    if constexpr (kFusedDq) {
      const u32 zeros[kColumns / 4] = {};
      fused.claim();
      fused.write(zeros, slab_offset());
      fused.publish(shared.destinations[stage]);
    }
    shared.score_column_ring.release(at.score_column);
    if constexpr (kFusedDq) fused.flush();
  }

  DEVICE const Work& work() const { return shared.works[at.work.stage()]; }

  DEVICE int slab_offset() const {
    return math_slab_offset(kScoreTiles ? opaque(threadIdx.x) : threadIdx.x);  // or dbias spills
  }

  const Params& params;
  Shared& shared;
  const int group;
  Cursors at;
  FusedDq fused;
  float score_gradient[kHeadDim / 2], dv[kValueDim / 2];
  RowGains p_gains, ds_gains;
  DeltaErrors delta_errors;
};

extern "C" __global__ void __launch_bounds__(kThreads, kResident)
    attention_hopper_backward(const __grid_constant__ Params params) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.work_ring.init(1, kMathWarps);
    shared.score_row_ring.init(1, kMathWarps);
    shared.value_row_ring.init(1, kMathWarps);
    shared.score_column_ring.init(1, kMathWarps);
    shared.value_column_ring.init(1, kMathWarps);
    shared.ds_ring.init(kMathWarps, kMathWarps);
    shared.errand_ring.init(1, 1);
    shared.closed = false;
    fence_async_proxy();
  }
  __syncthreads();
  // The producer gets by on 24 registers, but only just, so it has more when the math can spare
  // them.
  constexpr int kFragments = (kNeedsDs * kHeadDim + kDv * kValueDim) / 2 + kColumns;
  specialise<kMathGroups, (kFragments < 192 ? 40 : 24)>(
      [&] { Producer(params, shared).run(); },
      [&](int group) __attribute__((always_inline)) { MathGroup(params, shared, group).run(); },
      [&](int warp) {
        if (!has_upkeep(params)) return;
        if (warp == 1) return run_errands(params, shared);
        params.upkeep.round(params.workspace, params.problem, warp - 2, shared.closed);
      });
}
