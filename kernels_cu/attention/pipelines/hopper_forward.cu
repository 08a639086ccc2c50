// The forward pass on Hopper.
//
// Algorithm. Persistent blocks take works: kTileQ queries of one head. For each tile of kTileK
// keys,
//
//   S = Q K^T       P = exp(S - running maximum)       O = O * correction + P V
//
// and at the end O is divided by the row sums (for long rows, see long_sums.cuh). A step starts
// this tile's Q K^T together with the previous tile's P V, and does its softmax while the second
// runs. The steps run on from one work into the next, so the tensor cores do not drain in between.
// To make every step alike, the producer opens with a value tile that is never loaded, and closes
// with a work in which nothing is visible.
//
// Tiles. Q, K and V are swizzled tiles in shared memory. Each math warpgroup owns 64 queries and
// keeps their S, P and O in registers. O goes from there to global memory: with kStagesOutput,
// through a tile that another warp empties, so that no product waits for the stores.
//
// Under blocks of 64 there is one math warpgroup, and two blocks share a multiprocessor.
//
// Barriers. forward_producer.cuh lists the rings that bring the works, Q, K and V. A key tile comes
// with any ScoreTiles, and a value tile is released one step after it. In one more ring, o, the
// math warps give a work's rounded O to the producer's warp 3, which releases it once it is copied
// out.
//
// With kPaged, short sequences go to decode.cu, which may start once every block here has.
//
// With kTakeTurns, the math warpgroups also start their products in rotation (hopper/roles.cuh).
//
// Words. A work is the tile of rows that a block keeps (work.cuh). Its walk is the tiles of columns
// that it sees, and a visit is one of them (walk.cuh). A slab is 16 rows in a warp's registers
// (tile/fragment.cuh). A ticket is a work's number (schedule.cuh).
//
// Planner. cuflash/_attention/pipelines/hopper_forward.py.
#include "attention/common/results.cuh"
#include "attention/pipelines/forward_producer.cuh"
#include "attention/sources/page_boxes.cuh"
#include "attention/sources/score_tiles.cuh"
#include "hopper/roles.cuh"
#include "ptx/grid.cuh"

constexpr bool kTakeTurns = PLANNED_OR(false);  // whether products start in rotation
constexpr int kHeadStored = PLANNED;            // the width of the tiles of Q and K
constexpr int kValueStored = PLANNED;           // and of V

struct Params {
  TmaTensor q, k, v;
  Problem problem;
  Schedule schedule;
  Results results;
  TmaTensor scores;
  Pool k_pool, v_pool;
  PageTable pages;
};

constexpr int kMathGroups = kTileQ / kGroupRows;
constexpr int kProducerRegisters = kGathers ? 56 : (kMathGroups == 2 ? 24 : 32);

struct Shared {
  SharedTile<Element, kTileQ, kHeadStored, kHeadUsed> q[kQStages];
  SharedTile<Element, kTileK, kHeadStored, kHeadUsed> k[kKvStages];
  SharedTile<Element, kTileK, kValueStored, kValueUsed> v[kKvStages];
  union {  // no plan has both
    ScoreTiles<false, kTileQ, kTileK, kKvStages> scores;
    Stages<SharedTile<Element, kTileQ, kValueDim>, kStagesOutput> o;
  };
  Visit visits[kKvStages];
  Work works[kWorkStages];
  int steps[kWorkStages];  // of each work; 0 for the closing one, which also takes one
  Ring<kWorkStages> work_ring;
  Ring<kQStages> q_ring;
  Ring<kKvStages> k_ring, v_ring;
  Ring<1> ending_ring, o_ring;
};
static_assert(sizeof(Shared) <= kSharedBytes);

template <bool kValues>
DEVICE auto source_of(const Params& params, const Work& work) {
  if constexpr (kGathers) {
    return pages_of<kTileQ, kTileK>(kValues ? params.v_pool : params.k_pool, params.pages,
                                    params.problem, work);
  } else {
    return TmaSource(kValues ? params.v : params.k, params.problem, work);
  }
}

// A warp fills the k ring, or the v ring.
template <bool kValues, class Tiles>
DEVICE void feed(const Params& params, Shared& shared, Tiles& tiles, Ring<kKvStages>& ring) {
  const Problem& problem = params.problem;
  Cursor<kKvStages> at;
  if constexpr (kValues) ring.publish_warp(at);
  feed_visits<kValues>(
      problem, shared, ring, at, [&](const Work& work) { return source_of<kValues>(params, work); },
      [&](auto& source, int stage, const Work& work, const Visit& visit) {
        const int columns = kValues ? problem.value_dim : problem.head_dim;
        const u32 bytes = source.load(tiles[stage], columns, ring.full[stage]);
        if (!kValues && elect_one()) {
          shared.visits[stage] = visit;
          shared.scores.load(stage, params.scores, problem, work, visit, ring.full[stage]);
        }
        return bytes + !kValues * shared.scores.kBytes;
      });
  if constexpr (!kValues) {
    const int stage = ring.claim(at);
    if (elect_one()) shared.visits[stage] = {0, 0, Visit::kByBand};
    ring.publish_warp(at);
  }
}

// A warp copies each work's O from shared memory to its place.
DEVICE void write_outputs(const Params& params, Shared& shared) {
  Cursor<kWorkStages> work_at;
  Cursor<1> at;
  while (shared.steps[shared.work_ring.acquire(work_at)]) {
    const Work& work = shared.works[work_at.stage()];
    const Tensor& out = params.results.out;
    u8* const top = out.at<u8>(params.problem, work.example, work.head, work.row_start + work.row);
    shared.o[shared.o_ring.acquire(at)].copy_to(top, out.row, work.room - work.row,
                                                params.problem.value_dim);
    shared.o_ring.release(at);
    shared.work_ring.release(work_at);
  }
}

class MathGroup {
 public:
  DEVICE MathGroup(const Params& params, Shared& shared, int group)
      : params(params), shared(shared), group(group), turns(group) {}

  DEVICE void run() {
    Cursor<kWorkStages> previous;  // the work whose last P V is still to come
    Rescale normalise = {};
    OutputTotal<kValueDim / 2> total;
    for (bool opening = true, restart = true;; opening = false) {
      const int steps = warp_uniform(shared.steps[shared.work_ring.acquire(work_at)]);
      if (steps) shared.q_ring.acquire(q_at);
      softmax = {};
      NO_UNROLL for (int done = 0;;) {
        // After a work's first step, o is the previous work's finished sum.
        Rescale rescale = step(restart, done + 1 == steps);
        restart = done == 0;
        if (restart) rescale = kLongSums ? Rescale{1, 1} : normalise;  // a total must join first
        // A few multiplications hide among the exponentials; a branch round them would cost more.
        if constexpr (kValueDim <= 128) {
          scale_rows(o, rescale.factors[0], rescale.factors[1]);
        } else {
          rescale.apply(o);
        }
        if (restart && !opening) {
          if constexpr (kLongSums) total.add_to(o), total.reset(), normalise.apply(o);
          params.results.apply_value_scale(o, params.problem, shared.works[previous.stage()]);
          if constexpr (kStagesOutput) stage_output(normalise);
          params.results.store_output<Element>(o, normalise, params.problem,
                                               shared.works[previous.stage()], math_slab_offset());
          shared.work_ring.release(previous);
        }
        if (++done >= steps) break;
        if (ends_run<kTileK>(shared.works[work_at.stage()], done))
          total.take(o, softmax, params.problem), restart = true;
      }
      if (steps == 0) return;
      total.follow(softmax, params.problem);
      normalise = params.results.store_statistics(
          softmax, params.problem, shared.works[work_at.stage()], math_slab_offset());
      work_at.advance();
    }
  }

 private:
  // Adds the previous tile's P V to o, and leaves the next tile's weights in p.
  DEVICE Rescale step(bool restart, bool ends_work) {
    float s[kTileK / 2];
    const int stage = has_keys ? k_at.stage() : shared.k_ring.acquire(k_at);
    const Visit visit = shared.visits[stage];
    turns.take();
    start_product(s, shared.q[q_at.stage()].rows(group * kGroupRows), shared.k[stage].rows());
    shared.v_ring.acquire(v_at);
    start_accumulating(o, p, shared.v[v_at.stage()].columns(), restart);
    turns.pass();

    decltype(shared.scores)::Fragment tiled;
    shared.scores.read(stage, math_slab_offset(), tiled);
    finish_products<1>(s);
    shared.k_ring.release(k_at);
    if (ends_work) shared.q_ring.release(q_at);
    const Rescale rescale = softmax.update(
        s, params.problem, Slab{shared.works[work_at.stage()], visit, math_slab_offset(), tiled});

    finish_products<0>(o, p);
    shared.v_ring.release(v_at);
    has_keys = shared.k_ring.peek(k_at);  // its latency hides among the exponentials
    pack_fragment<Element>(p, s);
    return rescale;
  }

  DEVICE void stage_output(const Rescale& scales) {
    if (__any_sync(kAllLanes, scales.factors[0] == 0 || scales.factors[1] == 0)) {
      UNROLL for (int i = 0; i < kValueDim / 2; ++i) {
        if (scales.factors[i / 2 % 2] == 0) o[i] = 0;  // even beside a NaN in V
      }
    }
    u32 pairs[kValueDim / 4];
    pack_fragment<Element>(pairs, o);
    shared.o[shared.o_ring.claim(o_at)].store(math_slab_offset(), pairs);
    shared.o_ring.publish_warp(o_at);
  }

  const Params& params;
  Shared& shared;
  const int group;
  const Turns<kMathGroups, kTakeTurns> turns;
  Cursor<kWorkStages> work_at;
  Cursor<kQStages> q_at;
  Cursor<kKvStages> k_at, v_at;
  Cursor<1> o_at;
  bool has_keys = false;  // whether the next key tile is known to have arrived
  OnlineSoftmax softmax;
  float o[kValueDim / 2];
  u32 p[kWeightParts * kTileK / 4];  // the opening step multiplies whatever these hold
};

extern "C" __global__ void __launch_bounds__(kThreads, kResident)
    attention_hopper_forward(const __grid_constant__ Params params) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    constexpr int kMathWarps = kMathGroups * kGroupWarps;
    shared.work_ring.init(1, kMathWarps + 2 + kStagesOutput);
    shared.o_ring.init(kMathWarps, 1);
    shared.q_ring.init(1, kMathWarps);
    shared.k_ring.init(1, kMathWarps);
    shared.v_ring.init(1, kMathWarps);
    shared.ending_ring.init(1, 1);
    fence_async_proxy();
  }
  if constexpr (kFewestQueries) follow_previous_kernel();  // decode.cu may then run beside this one
  __syncthreads();
  specialise<kMathGroups, kProducerRegisters>(
      [&] { open_works(params, shared); },
      [&](int group) __attribute__((always_inline)) { MathGroup(params, shared, group).run(); },
      [&](int warp) {
        if (warp == 1) feed<false>(params, shared, shared.k, shared.k_ring);
        if (warp == 2) feed<true>(params, shared, shared.v, shared.v_ring);
        if (warp == 3 && kStagesOutput) write_outputs(params, shared);
      });
}
