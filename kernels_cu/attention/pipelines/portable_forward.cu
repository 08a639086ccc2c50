// The forward pass on any GPU from Ampere on.
//
// Algorithm. A block takes one work: kTileQ queries of one head. For each tile of kTileK keys,
//
//   S = Q K^T       P = exp(S - running maximum)       O = O * correction + P V
//
// and at the end O is divided by the row sums (for long rows, see long_sums.cuh). Blocks are small,
// so that several share a multiprocessor and one's softmax runs under another's products.
//
// Tiles. Q, K and V are swizzled tiles in shared memory, one of each. Each warp owns kSlabs slabs
// of queries and keeps their S, P and O in registers.
//
// Barriers. Two a step. V loads during Q K^T, and the next K during P V, so each barrier both
// hands over one tile and frees the other.
//
// Words. A work is the tile of rows that a block keeps (work.cuh). Its walk is the tiles of columns
// that it sees, and a visit is one of them (walk.cuh). A slab is 16 rows in a warp's registers
// (tile/fragment.cuh).
//
// Planner. cuflash/_attention/pipelines/portable_forward.py.
#include "attention/common/results.cuh"
#include "attention/common/schedule.cuh"
#include "attention/sources/pages.cuh"
#include "portable/product.cuh"

constexpr int kTileK = PLANNED;  // the keys in a tile

struct Params {
  Tensor q;
  Cache k, v;
  PageTable pages;
  Problem problem;
  Schedule schedule;
  Results results;
};

constexpr int kSlabs = kTileQ / kWarps / kSlabRows;

struct Shared {
  KeptTile<kTileQ, kHeadDim> q;
  CacheTile<kTileK, kHeadDim> k;
  CacheTile<kTileK, kValueDim> v;
};
static_assert(sizeof(Shared) <= kSharedBytes);

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention_portable_forward(const __grid_constant__ Params params) {
  Shared& shared = shared_memory<Shared>();
  const Problem& problem = params.problem;
  const Work work = params.schedule.work<false, kTileQ>(problem, blockIdx.x);
  const int first_row = threadIdx.x / 32 * kSlabs * kSlabRows;
  const Plane q = {params.q,       work.example,   work.head,
                   work.row_start, work.band.rows, problem.head_dim};
  auto source = source_of<kTileQ, kTileK>(params.k, params.v, params.pages, problem, work);

  Walk<false, kTileQ, kTileK> walk(problem, work);
  Visit upcoming;
  const auto load_keys = [&] {
    upcoming = walk.next();
    source.look_up(upcoming.column);
    source.load_keys(shared.k, upcoming.column);
  };
  bool more = walk.remaining;
  if (more) {
    load_keys();
    q.load(shared.q, problem, work.row);
  }

  OnlineSoftmax softmax[kSlabs];
  Real s[kSlabs][kTileK / 2], o[kSlabs][kValueDim / 2];
  OutputTotal<kValueDim / 2> totals[kSlabs];
  clear(o);
  for (u32 visits = 1; more; ++visits) {
    const Visit visit = upcoming;
    finish_loads(shared.k);
    source.load_values(shared.v, visit.column);
    multiply(s, shared.q.rows<kLeft>(first_row), shared.k.rows<kRight>());

    finish_loads(shared.v);
    more = walk.remaining;
    if (more) load_keys();
    UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      softmax[slab]
          .update(s[slab], problem, Slab{work, visit, first_row + slab * kSlabRows})
          .apply(o[slab]);
    }
    accumulate<kWeightParts>(o, s, shared.v.columns<kRight>());
    if (ends_run<kTileK>(work, visits)) {
      UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
        totals[slab].take(o[slab], softmax[slab], problem);
      }
      clear(o);
    }
  }
  // Worked out anew, so that it takes no registers in the loop.
  const Work again = params.schedule.work<false, kTileQ>(problem, warp_uniform(blockIdx.x));
  UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
    totals[slab].follow(softmax[slab], problem);
    totals[slab].add_to(o[slab]);
    params.results.store<Element>(o[slab], softmax[slab], problem, again,
                                  first_row + slab * kSlabRows);
  }
}
