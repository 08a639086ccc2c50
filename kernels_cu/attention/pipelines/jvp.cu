// Forward mode: the output and its tangent, in one sweep of six products.
//
// Algorithm. A block takes one work: kRows queries of one head. With the logits' tangents z' of
// tangents.cuh as each key's "rate", and r as the mean rate under the weights P,
//
//   O = P V       O' = (P * (rate - r)) V + P V'       lse' = r
//
// The softmax is the online one, and r is likewise the mean so far. When r moves, O' gives back
// that much of O. Taking r off before the rounding, and not r O off at the end, keeps a row that is
// nearly one-hot from cancelling.
//
// With two directions a and b, it finds the second derivative along both, in 11 products. Earlier
// launches have left their lse', and with c = z' - lse' for each,
//
//   rate = z_ab + c_a c_b       O_ab = (P * (rate - r)) V + (P * c_a) V_b + (P * c_b) V_a
//
// It also prepares hvp.cu: given dO, it notes each query's statistics and their tangents.
//
// Tiles and barriers. See steps.cuh. It keeps Q and streams K and V, each beside its tangents.
//
// Planner. cuflash/_attention/pipelines/jvp.py.
#include "attention/common/results.cuh"
#include "attention/common/schedule.cuh"
#include "attention/pipelines/steps.cuh"

constexpr int kDirections = PLANNED;
constexpr bool kNotes = PLANNED_OR(false);  // whether it writes statistics, in place of results

struct Params {
  Tensor q, k, v;
  Direction directions[kDirections];
  Problem problem;
  Schedule schedule;
  Results results, tangents;  // of the second, only `out` and `lse`
  Workspace workspace;
  Tensor dout, dlse;
};

constexpr bool kSecond = kDirections == 2;
constexpr int kValues = kColumns / 2;

// Each array, and then its tangents.
struct Shared {
  KeptTile<kRows, kHeadDim> q[1 + kDirections];
  SharedTile<kColumns, kHeadDim> k[kStages][1 + kDirections];
  SharedTile<kColumns, kValueDim> v[kStages][1 + kDirections];
};
static_assert(sizeof(Shared) <= kSharedBytes && kTileQ == kRows);

class Block {
 public:
  DEVICE Block(const Params& params, Shared& shared)
      : params(params),
        problem(params.problem),
        shared(shared),
        work(params.schedule.work<false, kRows>(problem, blockIdx.x)) {}

  DEVICE void run() {
    clear(o);
    clear(to);
    if constexpr (kSecond) read_first_means();
    Runs runs;
    runs.o.reset(), runs.to.reset();
    take_steps<false>(
        problem, work, Walk<false, kRows, kColumns>(problem, work), [&] { keep(); },
        [&](const Visit& visit, int stage) { load(visit, stage); },
        [&](const Visit& visit, int stage, auto ahead) { step(visit, stage, ahead); },
        [&] {
          add_runs(runs);
          runs.o.set(o), runs.to.set(to);
          clear(o), clear(to);
        });
    if constexpr (kLongSums) add_runs(runs);
    finish();
  }

 private:
  // The sums of a long row's earlier runs (long_sums.cuh), and what they are in step with.
  struct Runs {
    Total<kValueDim / 2> o, to;
    Real maxima[2] = {minus_infinity(), minus_infinity()}, means[2] = {};
  };

  DEVICE void keep() {
    UNROLL for (int n = 0; n <= kDirections; ++n) {
      load_rows(shared.q[n], n ? params.directions[n - 1].q : params.q, problem.head_dim, problem,
                work);
    }
  }

  DEVICE void load(const Visit& visit, int stage) {
    UNROLL for (int n = 0; n <= kDirections; ++n) {
      load_columns<false>(shared.k[stage][n], n ? params.directions[n - 1].k : params.k,
                          problem.head_dim, problem, work, visit);
      load_columns<false>(shared.v[stage][n], n ? params.directions[n - 1].v : params.v,
                          problem.value_dim, problem, work, visit);
    }
  }

  template <class Ahead>
  DEVICE void step(const Visit& visit, int stage, Ahead ahead) {
    const auto& q = shared.q;
    const auto& k = shared.k[stage];
    const auto& v = shared.v[stage];
    constexpr int kLast = kDirections;
    Real s[kValues], rate[kValues], a[kValues], b[kValues];
    if constexpr (kSecond) {
      run_products(ahead, assign(s, q[0], k[0]), assign(a, q[1], k[0]), add(a, q[0], k[1]),
                   assign(b, q[kLast], k[0]), add(b, q[0], k[kLast]), assign(rate, q[1], k[kLast]),
                   add(rate, q[kLast], k[1]));
    } else {
      run_products(ahead, assign(s, q[0], k[0]), assign(rate, q[1], k[0]), add(rate, q[0], k[1]));
    }

    const Slab slab = {work, visit, slab_offset()};
    const LogitTangents<false> along_a(problem, params.directions[0], slab),
        along_b(problem, params.directions[kLast - 1], slab);
    const auto find_rate = [&](int i, const Logit& logit) {
      if constexpr (kSecond) {
        const LogitTangent by_a = along_a.at(i, logit, a[i]), by_b = along_b.at(i, logit, b[i]);
        a[i] = by_a.value - first_means[0][half_of(i)];
        b[i] = by_b.value - first_means[1][half_of(i)];
        rate[i] = fma(a[i], b[i], second_tangent(problem, logit, by_a, by_b, rate[i]));
      } else {
        rate[i] = along_a.at(i, logit, rate[i]).value;
      }
    };
    make_scores<false>(s, problem, slab, find_rate);
    if constexpr (!kChangesScores) {
      UNROLL for (int i = 0; i < kValues; ++i) find_rate(i, plain_logit());
    }
    const Rescale rescale = softmax.update<true>(s, problem, slab);
    if (kChangesScores || visit.masked) {  // a hidden key's rate may be anything
      UNROLL for (int i = 0; i < kValues; ++i) {
        if (s[i] == 0) rate[i] = a[i] = b[i] = 0;
      }
    }
    follow_mean(s, rate, rescale);

    const FragmentDropout<false> dropout = {problem, slab};
    UNROLL for (int i = 0; i < kValues; ++i) {
      if (!dropout.keeps(i)) s[i] = 0;
      rate[i] = s[i] * (rate[i] - means[half_of(i)]);
      if constexpr (kSecond) a[i] *= s[i], b[i] *= s[i];
    }
    LeftSide weights(s), centred(rate);
    if constexpr (kSecond) {
      LeftSide by_a(a), by_b(b);
      run_products([] {}, add(o, weights, v[0]), add(to, centred, v[0]), add(to, by_a, v[kLast]),
                   add(to, by_b, v[1]));
    } else {
      run_products([] {}, add(o, weights, v[0]), add(to, centred, v[0]), add(to, weights, v[1]));
    }
  }

  // Takes a tile's rates into the means, and brings the sums in step with those and the maxima.
  DEVICE void follow_mean(const Real (&weights)[kValues], const Real (&rate)[kValues],
                          const Rescale& rescale) {
    Real sums[4] = {}, next[2];  // two chains a row
    UNROLL for (int i = 0; i < kValues; ++i) sums[i % 4] = fma(weights[i], rate[i], sums[i % 4]);
    UNROLL for (int half = 0; half < 2; ++half) {
      rate_sums[half] =
          fma(rate_sums[half], rescale.factors[half], sums[2 * half] + sums[2 * half + 1]);
      const Real total = softmax.state(half).total, sum = quad_sum(rate_sums[half]);
      next[half] = total == 0 ? 0 : sum * reciprocal_approx(total);
    }
    move_means(next);
    rescale.apply(o);
    rescale.apply(to);
  }

  DEVICE void move_means(const Real (&next)[2]) {
    UNROLL for (int i = 0; i < kValueDim / 2; ++i) {
      to[i] = fma(means[half_of(i)] - next[half_of(i)], o[i], to[i]);
    }
    means[0] = next[0], means[1] = next[1];
  }

  DEVICE void add_runs(Runs& runs) {
    const Rescale rescale = softmax.since(runs.maxima, problem);
    const Real top = rescale.factors[0], bottom = rescale.factors[1];
    runs.o.add_to(to, top * (runs.means[0] - means[0]), bottom * (runs.means[1] - means[1]));
    runs.to.add_to(to, top, bottom);
    runs.o.add_to(o, top, bottom);
    runs.means[0] = means[0], runs.means[1] = means[1];
  }

  DEVICE int row_of(int half) const { return work.row + slab_offset() + slab_row(half); }

  DEVICE u32 own_slab() const {
    return params.workspace.slab<false>(problem, work, work.head, work.row + slab_offset());
  }

  DEVICE void read_first_means() {
    UNROLL for (int n = 0; n < 2 * kDirections; ++n) {
      const int half = n % 2, place = SlabStats::place(slab_row(half));
      const SlabStats& stats = params.directions[n / 2].stats[own_slab()];
      first_means[n / 2][half] = row_of(half) < work.band.rows ? stats.log_sum[place] : 0;
    }
  }

  // A sink is one more key, whose value is 0.
  DEVICE Real sink_rate(int half) const {
    const Real a = sink_tangent(problem, params.directions[0], work),
               b = sink_tangent(problem, params.directions[kDirections - 1], work);
    return kSecond ? (a - first_means[0][half]) * (b - first_means[1][half]) : a;
  }

  DEVICE void finish() {
    RowStats stats[2];
    Rescale scales;
    Real sink_weights[2] = {}, next[2] = {means[0], means[1]};
    UNROLL for (int half = 0; half < 2; ++half) {
      const bool has_sink = kSinks && row_of(half) < work.band.rows;
      const Real sink = has_sink ? sink_logit(problem, work.example, work.head) : minus_infinity();
      const OnlineSoftmax::Row done = softmax.finish(half, problem, sink);
      stats[half] = done.stats;
      scales.factors[half] = done.empty ? 0 : done.output_scale;
      const Real keys_weight =
          softmax.state(half).total * scales.factors[half] / problem.keep_scale;
      if (sink == minus_infinity()) continue;
      sink_weights[half] =
          exp2_approx(sink_exponent(problem, sink, done.stats.shift) - done.stats.log_sum);
      next[half] = keys_weight * means[half] + sink_weights[half] * sink_rate(half);
    }
    if constexpr (kSinks) move_means(next);
    scale_rows(o, scales.factors[0], scales.factors[1]);
    scale_rows(to, scales.factors[0], scales.factors[1]);
    if constexpr (kNotes) {
      if (work.row < work.band.rows) take_notes(stats, scales, sink_weights);
    } else {
      store_results(scales);
    }
  }

  DEVICE void store_results(const Rescale& scales) {
    params.results.store_statistics(softmax, problem, work, slab_offset());
    if (params.results.out.data)
      params.results.store_output<Element>(o, scales, problem, work, slab_offset());
    params.tangents.store_output<Element>(to, scales, problem, work, slab_offset());
    UNROLL for (int half = 0; half < 2; ++half) {
      const Tensor& tlse = params.tangents.lse;
      if (tlse.data && row_of(half) < work.room && lane_index() % 4 == 0)
        *tlse.at<float>(problem, work.example, work.head, work.row_start + row_of(half)) =
            means[half];
    }
  }

  // delta = rowsum(dO * O) - dlse, from the sums before they are rounded. A sink's gradient is
  // -weight * delta, and each slab notes its share of the tangent of that.
  DEVICE void take_notes(const RowStats (&stats)[2], const Rescale& scales,
                         const Real (&sink_weights)[2]) {
    Real dsinks = 0;
    UNROLL for (int half = 0; half < 2; ++half) {
      const int row = work.row_start + row_of(half), place = SlabStats::place(slab_row(half));
      const bool live = row_of(half) < work.band.rows && stats[half].log_sum != -minus_infinity();
      Real delta = 0, tdelta = 0;
      if (params.dout.data && live && scales.factors[half] != 0) {
        const auto* dout = params.dout.at<Two<Element>>(problem, work.example, work.head, row);
        UNROLL for (int i = 2 * half; i < kValueDim / 2; i += 4) {
          const auto pair =
              slab_column(i) < problem.value_dim ? dout[slab_column(i) / 2] : Two<Element>();
          const Real x = to_float(pair.x), y = to_float(pair.y);
          delta += x * o[i] + y * o[i + 1], tdelta += x * to[i] + y * to[i + 1];
        }
      }
      delta = quad_sum(delta), tdelta = quad_sum(tdelta);
      if (lane_index() % 4) continue;
      if (params.dlse.data && live)
        delta -= *params.dlse.at<float>(problem, work.example, work.head, row);
      SlabStats &own = params.workspace.stats[own_slab()],
                &moved = params.directions[0].stats[own_slab()];
      own.shift[place] = live && stats[half].shift != minus_infinity() ? stats[half].shift : 0;
      own.log_sum[place] = live ? stats[half].log_sum : -minus_infinity();
      own.delta[place] = delta;
      moved.shift[place] = 0, moved.log_sum[place] = means[half], moved.delta[place] = tdelta;
      if (kSinks && sink_weights[half] != 0)
        dsinks -= sink_weights[half] * ((sink_rate(half) - means[half]) * delta + tdelta);
    }
    if (kSinks && params.workspace.dsinks) {
      dsinks = warp_sum(dsinks);
      if (lane_index() == 0) params.workspace.dsinks[own_slab()] = dsinks;
    }
  }

  const Params& params;
  const Problem& problem;
  Shared& shared;
  const Work work;
  OnlineSoftmax softmax;
  Real o[kValueDim / 2], to[kValueDim / 2];  // O and its tangent, not yet normalised
  Real rate_sums[2] = {};                    // of weight * rate, over this lane's columns
  Real means[2] = {};                        // r
  Real first_means[2][2];                    // with two directions, each one's lse'
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention_jvp(const __grid_constant__ Params params) {
  Block(params, shared_memory<Shared>()).run();
}
