// The forward pass on Hopper for head dims over 256, latent attention among them.
//
// Algorithm. That of portable_forward.cu, with O shared between a leader and a follower
// (hopper/halves.cuh). A block takes one work of 64 rows. They are queries of one head or, with
// kPacksHeads, of a whole group, and the block then takes a piece of the keys as in decode.cu.
//
// Where a latent cache has 128 rows of queries, the tensor cores bind. A work then has that many,
// and two blocks (kPaired) take half each and share the loads of its pages. Their followers are a
// step late, so that the tensor cores have work under the softmax:
//
//   leader     Q K^T (n + 1)    softmax (n + 1)    P V (n + 1)
//   follower                    P V (n)
//
// Tiles. Q stays in shared memory, and leaves room for only two more tiles: one of K and one of V
// or, with kValuesInKeys, two of K. So that loads still run ahead, each is cut into a left and a
// right part, which are freed at different times. V's are the leader's columns and the follower's.
//
// Barriers. Each part has a ring, and a warp of the producer that fills it. All walk alike. In a
// pair, a stage is free only when both blocks have released it.
//
//   ring                released                     with kValuesInKeys
//   left and right K    after their part of Q K^T    as V's
//   left V              after the leader's P V       not used
//   right V             after the follower's P V     not used
//   handover            once the follower has read P and the softmax's state, and had its turn
//
// Named barrier 1 follows the load of Q, and 2 is the follower's turn. The handover holds the
// leader back from arriving there twice, which would open the barrier without the follower.
//
// Planner. cuflash/_attention/pipelines/wide_forward.py.
#include "attention/common/results.cuh"
#include "attention/common/schedule.cuh"
#include "attention/common/split.cuh"
#include "attention/sources/page_boxes.cuh"
#include "hopper/halves.cuh"
#include "ptx/grid.cuh"

constexpr int kTileK = PLANNED;           // the keys in a tile
constexpr int kStages = PLANNED;          // of each part's ring
constexpr int kLeftKeyColumns = PLANNED;  // where K is cut

struct Params {
  Tensor q;
  TmaTensor parts[4];  // left and right K, then left and right V
  Pool pools[4];       // the same, with kGathers
  PageTable pages;
  Problem problem;
  Schedule schedule;
  Split split;  // in its place, with kPacksHeads
  Results results;
};

constexpr bool kPaired = kCluster == 2;
static_assert(kTileQ == kCluster * kGroupRows && kThreads == 3 * kGroupThreads);
constexpr int kQueriesBarrier = 1, kTurnBarrier = 2;
constexpr int kLeftValueColumns = Half<true, kValueDim>::kWidth;
static_assert(!kValuesInKeys || kLeftKeyColumns == kLeftValueColumns);
static_assert(!kPaired || (kPageBoxes && kValuesInKeys && kLeftKeyColumns > 0 && kStages > 1));

// The columns of each part, and the first of them.
DEVICE constexpr int width_of(int part) {
  const int left = part < 2 ? kLeftKeyColumns : kLeftValueColumns;
  return part >= 2 && kValuesInKeys ? 0
         : part % 2                 ? (part < 2 ? kHeadDim : kValueDim) - left
                                    : left;
}
DEVICE constexpr int start_of(int part) { return part % 2 ? width_of(part - 1) : 0; }

template <int kPart>
using PartTile = SharedTile<Element, kTileK, width_of(kPart) ? width_of(kPart) : 64>;

struct alignas(16) Weights {
  u32 p[kWeightParts * kTileK / 4];
  OnlineSoftmax softmax;
};

struct Shared {
  SharedTile<Element, kGroupRows, kHeadDim> q;
  u8 parts[kStages * kTileK * (kHeadDim + !kValuesInKeys * kValueDim) * sizeof(Element)];
  Handover<Weights> handover;
  Ring<kStages> rings[4];
  Work work;
  int piece, pieces;
  int slot;  // where the block leaves its part, or -1 if it writes the results

  template <int kPart>
  DEVICE PartTile<kPart>& tile(int stage) {
    constexpr int kBefore = (kPart >= 2) * kHeadDim + start_of(kPart);
    return reinterpret_cast<PartTile<kPart>*>(parts +
                                              kStages * kTileK * kBefore * sizeof(Element))[stage];
  }
};
static_assert(sizeof(Shared) <= kSharedBytes);

// Of the warp's slab, within the work.
DEVICE int row_offset() { return cluster_rank() * kGroupRows + slab_offset(); }

template <class AnyOperand>
DEVICE AnyOperand local(AnyOperand operand) {
  return kPaired ? without_rank(operand) : operand;
}

// The live tiles of one of a work's pieces, upwards. Unlike a Walk, it allows for packed heads.
class Tiles {
 public:
  DEVICE Tiles(const Problem& problem, const Shared& shared) : line(problem, shared.work) {
    const Work& work = shared.work;
    const Range all = columns_seen(problem, work, kTileQ).in_tiles(kTileK);
    const Range own = kPacksHeads ? line.piece(all, shared.piece, shared.pieces) : all;
    const int first = unpack_row(problem, work.row).row,
              last = unpack_row(problem, work.row + kTileQ - 1).row;
    // Rows that get no result need no mask, unless features would read arrays for them.
    const int rows = (kChangesScores ? last + 1 : min(last + 1, work.room)) - first;
    unmasked = work.band.seen_by_all(first, rows);
    tile = line.first_live(own.begin, end = own.end);
  }

  DEVICE bool remain() const { return tile < end; }
  DEVICE int column() const { return tile * kTileK; }
  DEVICE void advance() { tile = line.first_live(tile + 1, end); }

  DEVICE int masked() const {
    const bool by_band = column() < unmasked.begin || column() + kTileK > unmasked.end;
    return by_band * Visit::kByBand | line.is_mixed(tile) * Visit::kByRules;
  }

 private:
  int tile, end;
  Range unmasked;
  const LiveTiles<kTileK> line;
};

// A warp fills one part's ring.
template <int kPart>
DEVICE void produce(const Params& params, Shared& shared) {
  if constexpr (width_of(kPart) > 0) {
    const Problem& problem = params.problem;
    const Work& work = shared.work;
    Ring<kStages>& ring = shared.rings[kPart];
    Cursor<kStages> at;
    Tiles tiles(problem, shared);
    if constexpr (kGathers) {
      const int columns = (kPart < 2 ? problem.head_dim : problem.value_dim) - start_of(kPart);
      if (!tiles.remain()) return;
      auto source = pages_of<kTileQ, kTileK>(params.pools[kPart], params.pages, problem, work);
      for (; tiles.remain(); tiles.advance()) {
        source.look_up(tiles.column());
        // The follower's turn leaves too little time for a load from DRAM.
        if constexpr (kPaired) source.template prefetch<PartTile<kPart>>();
        const int stage = ring.claim(at);
        ring.publish_warp(at, source.load(shared.tile<kPart>(stage), columns, ring.full[stage]));
      }
      // The block must outlive its neighbour's last releases.
      for (int stage = 0; kPaired && stage < kStages; ++stage, at.advance()) ring.claim(at);
    } else if (elect_one()) {
      const TmaRows rows(params.parts[kPart], problem, work.example, u32(work.head) / problem.group,
                         work.column_start, work.band.columns);
      for (; tiles.remain(); tiles.advance()) {
        auto& tile = shared.tile<kPart>(ring.claim(at));
        rows.load(tile, tiles.column(), ring.publish(at, sizeof(tile)));
      }
    }
  }
}

// Both warpgroups copy Q, a row to each quad. They do so before they part, as all who wait at a
// barrier must do so at one instruction.
DEVICE void load_queries(const Params& params, Shared& shared) {
  const Problem& problem = params.problem;
  const Work& work = shared.work;
  const int row = (threadIdx.x - kGroupThreads) / 4;
  const HeadAndRow own = unpack_row(problem, work.row + cluster_rank() * kGroupRows + row);
  const Element* line =
      params.q.at<Element>(problem, work.example, work.head + own.head, work.row_start + own.row);
  UNROLL for (int first = 0; first < kHeadDim; first += 32) {
    const int column = first + lane_index() % 4 * 8;
    copy_async(shared.q.vector(row, column), line + column,
               own.row < work.band.rows && column < problem.head_dim);
  }
  copy_async_commit();
  copy_async_wait<0>();
  fence_async_proxy();
  barrier_wait(kQueriesBarrier, 2 * kGroupThreads);
}

template <bool kLeads>
class MathGroup {
  using Own = Half<kLeads, kValueDim>;
  using Total = OutputTotal<Own::kValues>;
  static constexpr int kValuePart = (kValuesInKeys ? 0 : 2) + !kLeads;

 public:
  DEVICE MathGroup(const Params& params, Shared& shared)
      : params(params), problem(params.problem), shared(shared), work(shared.work) {}

  DEVICE void run() {
    Tiles tiles(problem, shared);
    Total total;
    clear(o);
    if constexpr (!kLeads) {
      follow(tiles, total);
    } else if constexpr (kPaired) {
      lead_early(tiles, total);
    } else {
      lead(tiles, total);
    }
    if constexpr (Own::kWidth > 0) {
      total.follow(weights.softmax, problem);
      total.add_to(o);
      store();
    }
  }

 private:
  DEVICE void lead(Tiles& tiles, Total& total) {
    NO_UNROLL for (u32 done = 1; tiles.remain(); ++done, at.advance()) {
      float s[kTileK / 2];
      start_scores<0>(s, at);
      start_scores<1>(s, at);
      if constexpr (!kValuesInKeys) finish_products<1>(), release<0>();
      finish_products<0>(s);
      if constexpr (!kValuesInKeys) release<1>();
      const Rescale rescale = weigh(s, tiles);
      shared.handover.give(handover_at, weights);
      if constexpr (Own::kWidth > 0) rescale.apply(o);
      tiles.advance();
      start_values();
      finish_values();
      count_visit(done, total);
    }
  }

  // The same, with the next Q K^T queued behind P V.
  DEVICE void lead_early(Tiles& tiles, Total& total) {
    if (!tiles.remain()) return;
    float s[kTileK / 2];
    start_scores<0>(s, at);
    start_scores<1>(s, at);
    finish_products<0>(s);
    NO_UNROLL for (u32 done = 1;; ++done) {
      weigh(s, tiles).apply(o);
      tiles.advance();
      if (!tiles.remain()) break;
      start_values();
      shared.handover.give(handover_at, weights);
      Cursor<kStages> next = at;
      next.advance();
      start_scores<0>(s, next);
      finish_products<1>(o, weights.p), release<kValuePart>();
      start_scores<1>(s, at = next);
      barrier_arrive(kTurnBarrier, 2 * kGroupThreads);
      finish_products<0>(s);
      count_visit(done, total);
    }
    start_values();
    shared.handover.give(handover_at, weights);
    finish_values();
  }

  DEVICE void follow(Tiles& tiles, Total& total) {
    Real maxima[2] = {minus_infinity(), minus_infinity()};  // with which o is in step
    NO_UNROLL for (u32 done = 1; tiles.remain(); ++done, at.advance()) {
      tiles.advance();
      shared.handover.read(handover_at, weights);
      weights.softmax.since(maxima, problem).apply(o);
      if (kPaired && tiles.remain()) barrier_wait(kTurnBarrier, 2 * kGroupThreads);
      start_values();
      shared.handover.release(handover_at);
      finish_values();
      count_visit(done, total);
    }
  }

  template <int kPart>
  DEVICE void start_scores(float (&s)[kTileK / 2], Cursor<kStages> cursor) {
    if constexpr (width_of(kPart) > 0) {
      const auto& keys = shared.tile<kPart>(shared.rings[kPart].acquire(cursor));
      auto queries = local(shared.q.part<start_of(kPart), width_of(kPart)>().rows());
      // Or lead_early's two calls would share their descriptors, and spill them.
      if constexpr (kPaired) queries.start = warp_uniform(queries.start);
      start_product(s, queries, local(keys.rows()), start_of(kPart) > 0);
    }
  }

  DEVICE Rescale weigh(float (&s)[kTileK / 2], const Tiles& tiles) {
    const Visit visit = {work.head, tiles.column(), tiles.masked()};
    const Rescale rescale = weights.softmax.update(s, problem, Slab{work, visit, row_offset()});
    pack_fragment<Element>(weights.p, s);
    return rescale;
  }

  DEVICE void start_values() {
    if constexpr (Own::kWidth > 0) {
      const auto& values = shared.tile<kValuePart>(shared.rings[kValuePart].acquire(at));
      start_accumulating(o, weights.p, local(values.columns()));
    }
  }

  DEVICE void finish_values() {
    if constexpr (Own::kWidth > 0) finish_products<0>(o, weights.p), release<kValuePart>();
  }

  template <int kPart>
  DEVICE void release() {
    Ring<kStages>& ring = shared.rings[kPart];
    if constexpr (kPaired) {
      __syncwarp();
      if (lane_index() < kCluster) mbarrier_arrive_at(ring.empty[at.stage()], lane_index());
    } else if constexpr (width_of(kPart) > 0) {
      Cursor<kStages> own = at;  // which all four rings share
      ring.release(own);
    }
  }

  DEVICE void count_visit(u32 done, Total& total) {
    if (ends_run<kTileK>(work, done)) total.take(o, weights.softmax, problem), clear(o);
  }

  DEVICE void store() {
    const Results& results = params.results;
    if (!kPacksHeads || shared.slot < 0)
      return results.store<Element>(o, weights.softmax, problem, work, row_offset(), Own::kFirst);
    if constexpr (!kLeads)
      results.partials.store_states(weights.softmax, problem, work, row_offset(), shared.slot);
    results.partials.store_values(o, problem, work, row_offset(), shared.slot, Own::kFirst);
  }

  const Params& params;
  const Problem& problem;
  Shared& shared;
  const Work& work;
  Cursor<kStages> at;
  Cursor<1> handover_at;
  Weights weights;
  float o[Own::kValues];
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention_wide_forward(const __grid_constant__ Params params) {
  Shared& shared = shared_memory<Shared>();
  const Problem& problem = params.problem;
  if (threadIdx.x == 0) {
    UNROLL for (Ring<kStages>& ring : shared.rings) ring.init(1, kCluster * kGroupWarps);
    shared.handover.init();
    fence_async_proxy();
  }
  if constexpr (kPaired) __syncthreads(), cluster_share_mbarriers();
  follow_previous_kernel();
  Work work;
  int slot = 0;
  Pieces pieces = {0, 1};
  if constexpr (kPacksHeads) {
    const u32 key_heads = problem.heads / problem.group, cluster = blockIdx.x / kCluster;
    const int unit = params.split.owner(slot = cluster / key_heads);
    if (unit < 0) return;
    work = params.split.work(problem, unit, cluster % key_heads);
    pieces = params.split.of(problem, unit, work);
  } else {
    work = params.schedule.work<false, kTileQ>(problem, blockIdx.x);
  }
  const int piece = slot - pieces.first_slot;
  if (piece >= pieces.count || unpack_row(problem, work.row).row >= work.room) return;
  if (threadIdx.x == 0) {
    shared.work = work, shared.piece = piece, shared.pieces = pieces.count;
    shared.slot = pieces.count > 1 ? slot : -1;
  }
  __syncthreads();
  specialise_by_warps<2, kGathers ? 56 : 40>(
      [&](int warp) {
        if (warp == 0) produce<0>(params, shared);
        if (warp == 1) produce<1>(params, shared);
        if (warp == 2) produce<2>(params, shared);
        if (warp == 3) produce<3>(params, shared);
      },
      [&](int group) __attribute__((always_inline)) {
        load_queries(params, shared);
        if (group == 0) return MathGroup<true>(params, shared).run();
        MathGroup<false>(params, shared).run();
      });
}
