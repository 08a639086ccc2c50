// The backward pass on any GPU from Ampere on. The formulas are in gradients.cuh.
//
// Algorithm. A block takes one work: kTileK keys of one key head. It keeps its K and V, and streams
// Q and dO past them, kTileQ queries at a time. It does so for every head of the group or, with
// kSplitGroup, for one of them (group_sums.cuh):
//
//   S^T = K Q^T     dP^T = V dO^T     dV += P^T dO     dK += dS^T Q     dQ sums += dS K
//
// A pass may compute only some of these, and pass.cuh explains the names that it then needs.
//
// Tiles. Each warp owns kSlabs slabs of rows, with their S, dP and gradients in registers. Where dQ
// is fused in, they also write dS to shared memory, and each multiplies a piece of it by K and adds
// that to the sums in global memory. Doubles and wide heads leave no room for a whole row of a
// gradient, so a pass then sums only kSpanWidth of its columns, from kSpanStart on.
//
// Barriers. One a step, after dK. It frees this step's stage, and hands over dS and the next stage.
// If there is only one stage, it loads during dS K, and a second barrier waits for it. With
// kStaggered, half of the warps put their dS K off until just before the next barrier. The two
// warps that share a tensor core then take their exponentials at different times.
//
// Words. A work is the tile of rows that a block keeps (work.cuh). Its walk is the tiles of columns
// that it sees, and a visit is one of them (walk.cuh). A slab is 16 rows in a warp's registers
// (tile/fragment.cuh).
//
// Planner. cuflash/_attention/pipelines/portable_backward.py.
#include "attention/common/pass.cuh"
#include "attention/common/schedule.cuh"
#include "attention/sources/plane.cuh"
#include "portable/product.cuh"

constexpr int kStages = PLANNED;           // the tiles of each streamed array in shared memory
constexpr int kSpanStart = PLANNED_OR(0);  // the first of the gradients' columns that it sums
constexpr int kSpanWidth = PLANNED_OR(0);  // how many, or 0 for all

struct Params {
  Tensor score_rows, value_rows, score_columns, value_columns;
  Problem problem;
  Schedule schedule;
  Workspace workspace;
  Tensor score_gradient, dv;  // from kSpanStart on; the first is dK, or dQ in a pass for dQ alone
};

constexpr int kSlabs = kRows / kWarps / kSlabRows, kQuerySlabs = kTileQ / kSlabRows;
constexpr bool kStaggered = kFusedDq && kStages == 2 && kWarps == 8;
constexpr int kScoreSpan = kSpanWidth ? kSpanWidth : kHeadDim,
              kValueSpan = kSpanWidth ? kSpanWidth : kValueDim;
static_assert(kStages == 1 || kStages == 2);

// How many of a gradient's columns lie in the span.
DEVICE int in_span(int columns) {
  return kSpanWidth ? min(columns - kSpanStart, kSpanWidth) : columns;
}

// Tiles that a pass does without come last, where the plan gives them no memory.
struct Shared {
  KeptTile<kRows, kHeadDim> score_rows;
  SharedTile<kColumns, kHeadDim> score_columns[kStages];
  SharedTile<kColumns, kValueDim> value_columns[kStages];
  SlabStats stats[kKeyRows ? kStages : 1][kQuerySlabs];  // travel with Q
  KeptTile<kRows, kValueDim> value_rows;
  SharedTile<kRows, kColumns> ds[kStages];
};
static_assert(sizeof(Shared) - !kFusedDq * sizeof(Shared::ds) -
                  !kNeedsDs * sizeof(Shared::value_rows) <=
              kSharedBytes);

class Block {
 public:
  DEVICE Block(const Params& params, Shared& shared)
      : params(params),
        problem(params.problem),
        shared(shared),
        work(params.schedule.work<kKeyRows, kRows>(problem, blockIdx.x)),
        walk(problem, work),
        warp(threadIdx.x / 32) {}

  DEVICE void run() {
    clear(score_gradient);
    clear(dv);
    Totals totals[kSlabs];
    UNROLL for (Totals& each : totals) each.score_gradient.reset(), each.dv.reset();
    if (walk.remaining) stream_columns(totals);
    UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      if constexpr (kDv) {
        p_gains[slab].remove(dv[slab]);
        totals[slab].dv.add_to(dv[slab]);
        deliver_gradient(params.dv, in_span(problem.value_dim), dv[slab], problem, work,
                         slab_offset(slab));
      }
      if constexpr (kRefinesDelta)
        delta_errors[slab].store(params.workspace, problem, work, slab_offset(slab));
      if constexpr (kMultipliesDs) {
        ds_gains[slab].remove(score_gradient[slab]);
        totals[slab].score_gradient.add_to(score_gradient[slab]);
        scale_rows(score_gradient[slab], problem.scale, problem.scale);
        deliver_gradient(params.score_gradient, in_span(problem.head_dim), score_gradient[slab],
                         problem, work, slab_offset(slab));
      }
    }
  }

 private:
  struct Totals {
    Total<kScoreSpan / 2> score_gradient;
    Total<kValueSpan / 2> dv;
  };

  DEVICE void stream_columns(Totals (&totals)[kSlabs]) {
    const int steps = walk.remaining;
    const bool late = kStaggered && warp_index() >= kWarps / 2;
    load_rows();
    Visit previous = {}, visit = load_columns(0), upcoming;
    if constexpr (kStages == 2) {
      finish_loads();
      upcoming = load_columns(1);
    }
    NO_UNROLL for (int done = 0; done < steps; ++done) {
      const int stage = done & (kStages - 1);
      if constexpr (kStages == 1) finish_loads();
      step(visit, stage);
      if (late && done > 0) add_dq(shared.score_rows, previous, stage ^ 1);
      finish_loads();
      const Visit newest = load_columns(stage);
      if (kFusedDq && (!late || done == steps - 1)) add_dq(shared.score_rows, visit, stage);
      previous = visit;
      visit = kStages == 1 ? newest : upcoming;
      upcoming = newest;
      if (!ends_gradient_run(problem, work, done + 1)) continue;
      UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
        if constexpr (kMultipliesDs)
          end_run(totals[slab].score_gradient, score_gradient[slab], ds_gains[slab]);
        if constexpr (kDv) end_run(totals[slab].dv, dv[slab], p_gains[slab]);
      }
    }
  }

  DEVICE void load_rows() {
    const int head = kept_head(problem, work), rows = work.band.rows;
    Plane{params.score_rows, work.example, head, work.row_start, rows, problem.head_dim}.load(
        shared.score_rows, problem, work.row);
    if constexpr (kNeedsDs) {
      Plane{params.value_rows, work.example, head, work.row_start, rows, problem.value_dim}.load(
          shared.value_rows, problem, work.row);
    }
    if constexpr (!kKeyRows) load_stats(0, work.head, work.row);
  }

  // Starts on the next tile of the walk, if there is one.
  DEVICE Visit load_columns(int stage) {
    if (walk.remaining == 0) return {};
    const Visit visit = walk.next();
    const int head = kKeyRows ? visit.head : u32(work.head) / problem.group,
              columns = work.band.columns;
    Plane{params.score_columns, work.example, head, work.column_start, columns, problem.head_dim}
        .load(shared.score_columns[stage], problem, visit.column);
    Plane{params.value_columns, work.example, head, work.column_start, columns, problem.value_dim}
        .load(shared.value_columns[stage], problem, visit.column);
    if constexpr (kKeyRows) load_stats(stage, head, visit.column);
    return visit;
  }

  DEVICE void load_stats(int stage, int head, int query) {
    const u32 slab = params.workspace.slab<kKeyRows>(problem, work, head, query);
    copy_whole(shared.stats[stage], params.workspace.stats + slab);
  }

  DEVICE void step(const Visit& visit, int stage) {
    const auto& scores = shared.score_columns[stage];
    const auto& values = shared.value_columns[stage];
    Real s[kSlabs][kColumns / 2], dp[kSlabs][kColumns / 2];
    multiply(s, shared.score_rows.rows<kLeft>(slab_offset(0)), scores.rows<kRight>());
    if constexpr (kNeedsDs) {
      multiply(dp, shared.value_rows.rows<kLeft>(slab_offset(0)), values.rows<kRight>());
    } else {
      clear(dp);
    }
    UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      const SlabStats* stats =
          kKeyRows ? shared.stats[stage] : shared.stats[0] + slab_offset(slab) / kSlabRows;
      softmax_gradient<kKeyRows, !kRefinesDelta>(s[slab], dp[slab], stats, problem,
                                                 Slab{work, visit, slab_offset(slab)});
      if constexpr (kFusedDq) shared.ds[stage].store<Element>(slab_offset(slab), dp[slab]);
      if constexpr (kDv) p_gains[slab].apply(s[slab], dv[slab]);
      if constexpr (kMultipliesDs) ds_gains[slab].apply(dp[slab], score_gradient[slab]);
      if constexpr (kRefinesDelta) delta_errors[slab].add(dp[slab]);
    }
    if constexpr (kDv) accumulate<kWeightParts>(dv, s, values.columns<kRight>(kSpanStart));
    if constexpr (kMultipliesDs)
      accumulate<kWeightParts>(score_gradient, dp, scores.columns<kRight>(kSpanStart));
  }

  // dQ sums += dS K, in pieces of 32 columns. A piece has two slabs if that leaves no warp idle.
  template <class Keys>
  DEVICE void add_dq(const Keys& keys, const Visit& visit, int stage) {
    constexpr int kWidth = 32, kAcross = kHeadDim / kWidth;
    constexpr int kHeight = kQuerySlabs % 2 == 0 && kQuerySlabs / 2 * kAcross % kWarps == 0 ? 2 : 1;
    constexpr int kPieces = kQuerySlabs / kHeight * kAcross;
    const u32 tile_slab = params.workspace.slab<kKeyRows>(problem, work, visit.head, visit.column);
    NO_UNROLL for (int round = 0; round < kPieces; round += kWarps) {
      const u32 piece = round + warp, slab = piece / kAcross * kHeight,
                column = piece % kAcross * kWidth;
      if (kPieces % kWarps && piece >= kPieces) break;
      Real dq[kHeight][kWidth / 2];
      if constexpr (kFusedDq)
        multiply(dq, shared.ds[stage].columns<kLeft>(slab * kSlabRows),
                 keys.template columns<kRight>(column));
      UNROLL for (int i = 0; i < kHeight; ++i) {
        params.workspace.add_dq<kVectorSums>(tile_slab + slab + i, column, dq[i]);
      }
    }
  }

  DEVICE int slab_offset(int slab) const { return (warp * kSlabs + slab) * kSlabRows; }

  const Params& params;
  const Problem& problem;
  Shared& shared;
  const Work work;
  Walk<kKeyRows, kRows, kColumns> walk;
  const int warp;
  Real score_gradient[kSlabs][kScoreSpan / 2], dv[kSlabs][kValueSpan / 2];
  RowGains p_gains[kSlabs], ds_gains[kSlabs];
  DeltaErrors delta_errors[kSlabs];
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention_portable_backward(const __grid_constant__ Params params) {
  Block(params, shared_memory<Shared>()).run();
}
