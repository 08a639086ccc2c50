// Second derivatives: the tangents of dQ, dK and dV along one direction, with dO and dlse held.
// That is a Hessian times a vector and, since the Hessian is symmetric, also the backward pass of
// the backward pass.
//
// Algorithm. jvp.cu has noted each query's statistics, delta, lse' and delta'. The tangents of the
// formulas in gradients.cuh are then
//
//   P' = P * (z' - lse')        dP' = dO V'^T        dS' = P' * (dP - delta) + P * (dP' - delta')
//   dQ' = scale * (dS' K + dS K')      dK' = scale * (dS'^T Q + dS^T Q')      dV' = P'^T dO
//
// where dS and dS' go back through the features first. One launch keeps kRows keys and finds dK'
// and dV', in eight products a tile. Another keeps queries and finds dQ', in seven. So only dbias
// takes atomics. As in pass.cuh, the "score" operands are Q and K, and the "value" ones dO and V.
//
// Tiles and barriers. See steps.cuh. All but dO lie beside their tangents.
//
// Planner. cuflash/_attention/pipelines/hvp.py.
#include "attention/common/schedule.cuh"
#include "attention/pipelines/steps.cuh"

constexpr bool kKeyRows = PLANNED;

struct Params {
  Tensor q, k, v, dout;
  Direction direction;
  Problem problem;
  Schedule schedule;
  Workspace workspace;
  Tensor score_gradient, dv;  // the first is dK' with kKeyRows, or else dQ'
};

constexpr int kValues = kColumns / 2, kQuerySlabs = (kKeyRows ? kColumns : kRows) / kSlabRows;
constexpr int kValueRows = 1 + kKeyRows, kValueColumns = 2 - kKeyRows;

// Each array, and then its tangent.
struct Shared {
  KeptTile<kRows, kHeadDim> score_rows[2];
  KeptTile<kRows, kValueDim> value_rows[kValueRows];
  SharedTile<kColumns, kHeadDim> score_columns[kStages][2];
  SharedTile<kColumns, kValueDim> value_columns[kStages][kValueColumns];
  SlabStats stats[kKeyRows ? kStages : 1][2][kQuerySlabs];  // travel with Q
};
static_assert(sizeof(Shared) <= kSharedBytes);

class Block {
 public:
  DEVICE Block(const Params& params, Shared& shared)
      : params(params),
        problem(params.problem),
        shared(shared),
        work(params.schedule.work<kKeyRows, kRows>(problem, blockIdx.x)) {}

  DEVICE void run() {
    clear(score_gradient);
    clear(dv);
    Total<kHeadDim / 2> score_total;
    Total<kValueDim / 2> dv_total;
    score_total.reset();
    if constexpr (kKeyRows) dv_total.reset();
    take_steps<kKeyRows>(
        problem, work, Walk<kKeyRows, kRows, kColumns>(problem, work), [&] { keep(); },
        [&](const Visit& visit, int stage) { load(visit, stage); },
        [&](const Visit& visit, int stage, auto ahead) { step(visit, stage, ahead); },
        [&] {
          score_total.add_to(score_gradient), score_total.set(score_gradient),
              clear(score_gradient);
          if constexpr (kKeyRows) dv_total.add_to(dv), dv_total.set(dv), clear(dv);
        });
    score_total.add_to(score_gradient);
    if constexpr (kKeyRows) dv_total.add_to(dv);
    scale_rows(score_gradient, problem.scale, problem.scale);
    store_gradient(params.score_gradient, problem.head_dim, score_gradient, problem, work,
                   slab_offset());
    if constexpr (kKeyRows)
      store_gradient(params.dv, problem.value_dim, dv, problem, work, slab_offset());
  }

 private:
  // The operands of the keys or of the queries, or with n = 1 their tangents.
  DEVICE const Tensor& score(bool of_keys, int n) const {
    return of_keys ? (n ? params.direction.k : params.k) : (n ? params.direction.q : params.q);
  }
  DEVICE const Tensor& value(bool of_keys, int n) const {
    return of_keys ? (n ? params.direction.v : params.v) : params.dout;
  }

  DEVICE void keep() {
    UNROLL for (int n = 0; n < 2; ++n) {
      load_rows(shared.score_rows[n], score(kKeyRows, n), problem.head_dim, problem, work);
      if (n < kValueRows)
        load_rows(shared.value_rows[n], value(kKeyRows, n), problem.value_dim, problem, work);
    }
    if constexpr (!kKeyRows) load_stats(0, work.head, work.row);
  }

  DEVICE void load(const Visit& visit, int stage) {
    UNROLL for (int n = 0; n < 2; ++n) {
      load_columns<kKeyRows>(shared.score_columns[stage][n], score(!kKeyRows, n), problem.head_dim,
                             problem, work, visit);
      if (n < kValueColumns)
        load_columns<kKeyRows>(shared.value_columns[stage][n], value(!kKeyRows, n),
                               problem.value_dim, problem, work, visit);
    }
    if constexpr (kKeyRows) load_stats(stage, visit.head, visit.column);
  }

  DEVICE void load_stats(int stage, int head, int query) {
    const u32 slab = params.workspace.slab<kKeyRows>(problem, work, head, query);
    copy_whole(shared.stats[stage][0], params.workspace.stats + slab);
    copy_whole(shared.stats[stage][1], params.direction.stats + slab);
  }

  template <class Ahead>
  DEVICE void step(const Visit& visit, int stage, Ahead ahead) {
    const auto& rows = shared.score_rows;
    const auto& columns = shared.score_columns[stage];
    const auto& values = shared.value_columns[stage];
    Real s[kValues], ts[kValues], dp[kValues], tdp[kValues];
    run_products(ahead, assign(s, rows[0], columns[0]), assign(ts, rows[1], columns[0]),
                 add(ts, rows[0], columns[1]), assign(dp, shared.value_rows[0], values[0]),
                 assign(tdp, shared.value_rows[kValueRows - 1], values[kValueColumns - 1]));
    differentiate(s, ts, dp, tdp, Slab{work, visit, slab_offset()}, stage);
    LeftSide ds(dp), tds(tdp);
    const auto by_tds = add(score_gradient, tds, columns[0]),
               by_ds = add(score_gradient, ds, columns[1]);
    if constexpr (kKeyRows) {
      LeftSide tp(ts);
      run_products([] {}, by_tds, by_ds, add(dv, tp, values[0]));
    } else {
      run_products([] {}, by_tds, by_ds);
    }
  }

  // Turns x' into the P' that multiplies dO, dP into dS, and dP' into dS', in place.
  DEVICE void differentiate(Real (&s)[kValues], Real (&ts)[kValues], Real (&dp)[kValues],
                            Real (&tdp)[kValues], const Slab& slab, int stage) const {
    const auto& noted = shared.stats[kKeyRows ? stage : 0];
    const int first = kKeyRows ? 0 : slab.row / kSlabRows;
    const FragmentStats<kKeyRows, kValues> stats = {noted[0] + first}, moved = {noted[1] + first};
    const Position corner = slab.corner<kKeyRows>(problem);
    const FragmentDropout<kKeyRows> dropout = {problem, slab};
    const LogitTangents<kKeyRows> tangents(problem, params.direction, slab);
    BiasGradient dbias(problem, corner);
    const auto finish = [&](int i, Real p, const Logit& logit, bool visible) {
      const LogitTangent tangent = tangents.at(i, logit, ts[i]);
      const bool kept = dropout.keeps(i);
      const Real tp = p * (tangent.value - moved.log_sum(i));
      const Real difference = dropout.of(dp[i], kept) - stats.delta(i);
      Real ds = p * difference;
      Real tds = fma(tp, difference, p * (dropout.of(tdp[i], kept) - moved.delta(i)));
      if constexpr (kScoreMod) {
        tds = tds * logit.mod_slope + ds * logit.mod_curve * tangent.before_mod;
        ds *= logit.mod_slope;
      }
      const bool hidden = kChangesScores && p == 0;  // where features may give anything
      dbias.add(queries_on<kKeyRows>(i), keys_on<kKeyRows>(i), hidden ? 0 : tds, visible);
      if constexpr (kSoftcap) tds += ds * logit.cap_bend * tangent.product;
      ts[i] = hidden ? 0 : dropout.of(tp, kept);
      dp[i] = hidden ? 0 : ds * logit.cap_slope;
      tdp[i] = hidden ? 0 : tds * logit.cap_slope;
    };
    if constexpr (kChangesScores) {
      const Visibility<kKeyRows, kValues> visible(problem, slab);
      for_each_logit(s, visible, problem, slab, [&](int i, const Logit& logit) {
        const Real weight = stats.weight(stats.shifted(logit.value, i), i, problem);
        finish(i, visible[i] ? weight : 0, logit, visible[i]);
      });
    } else {
      make_scores<kKeyRows>(s, problem, slab, [](auto...) {});
      if (stats.any_shifted()) {
        UNROLL for (int i = 0; i < kValues; ++i) s[i] = stats.shifted(s[i], i);
      }
      UNROLL for (int i = 0; i < kValues; ++i) {
        finish(i, stats.weight(s[i], i, problem), plain_logit(), true);
      }
    }
  }

  const Params& params;
  const Problem& problem;
  Shared& shared;
  const Work work;
  Real score_gradient[kHeadDim / 2], dv[kValueDim / 2];
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention_hvp(const __grid_constant__ Params params) {
  Block(params, shared_memory<Shared>()).run();
}
