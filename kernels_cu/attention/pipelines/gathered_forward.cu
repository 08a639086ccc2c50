// The forward pass for indices whose blocks hold no whole tiles, such as a list for each query.
//
// Algorithm. A block takes one chunk (lists/gathering.cuh): up to kRows of the queries that chose a
// span of keys. It gathers them, and runs the online softmax over that span. Each row's state and
// unnormalised output are then a part, for join_parts.cu.
//
// Tiles and barriers. See steps.cuh. One more barrier, at the start, hands over the list of
// queries. With kFp8, one more in each step hands over the widened K and V. With kPaged, one frees
// the tiles for the block's next chunk.
//
// Planner. cuflash/_attention/pipelines/gathered_forward.py.
#include "attention/pipelines/gathered.cuh"
#include "attention/sources/pages.cuh"

struct Params {
  Tensor q;
  Cache k, v;
  PageTable pages;
  Problem problem;
  Gathering gathering;
  Parts parts;
};

struct Shared {
  CacheTile<kColumns, kHeadDim> k[kStages];
  CacheTile<kColumns, kValueDim> v[kStages];
  KeptTile<kRows, kHeadDim> q;
  int queries[kRows];
};
static_assert(sizeof(Shared) <= kSharedBytes);

// Once a stage has come.
template <class Keys, class Values>
DEVICE void widen(Keys& k, Values& v) {
  if constexpr (kFp8) k.widen(), v.widen(), hand_over_tiles();
}

DEVICE void attend(const Params& params, const Gathered& own) {
  Shared& shared = shared_memory<Shared>();
  const Problem& problem = params.problem;
  const Work& work = own.work;
  if (threadIdx.x < kRows) shared.queries[threadIdx.x] = own.query(threadIdx.x);
  constexpr int kEveryQuery = 1 << 30;
  auto source = source_of<kEveryQuery, kColumns>(params.k, params.v, params.pages, problem, work);
  __syncthreads();

  OnlineSoftmax softmax;
  Real o[kValueDim / 2] = {};
  const auto keep = [&] {
    gather(shared.q, params.q, problem.head_dim, problem, work, shared.queries, own.count);
  };
  const auto load = [&](const Visit& visit, int stage) {
    source.look_up(visit.column);
    source.load_keys(shared.k[stage], visit.column);
    source.load_values(shared.v[stage], visit.column);
  };
  const auto step = [&](const Visit& visit, int stage, auto ahead) {
    widen(shared.k[stage], shared.v[stage]);
    Real s[kColumns / 2];
    run_products(ahead, assign(s, shared.q, shared.k[stage]));
    const Rescale rescale =
        softmax.update(s, problem, Slab{work, visit, slab_offset(), nullptr, shared.queries});
    scale_rows(o, rescale.factors[0], rescale.factors[1]);
    LeftSide p(s);
    run_products([] {}, add(o, p, shared.v[stage]));
  };
  take_steps<false>(problem, work, walk_over_keys(own), keep, load, step, [] {});

  UNROLL for (int half = 0; half < 2; ++half) {
    const OnlineSoftmax::State state = softmax.state(half);
    const int row = slab_offset() + slab_row(half);
    if (row >= own.count) continue;
    params.parts.store(own.part(row), o, half);
    if (lane_index() % 4 == 0) params.parts.state(own.part(row)) = {state.maximum, state.total};
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention_gathered_forward(const __grid_constant__ Params params) {
  for (u32 turn = 0;; ++turn) {
    const Gathered own(params.gathering, params.problem, blockIdx.x, turn);
    if (own.count) attend(params, own);
    if (!kPaged || own.count == 0) return;
    __syncthreads();
  }
}
