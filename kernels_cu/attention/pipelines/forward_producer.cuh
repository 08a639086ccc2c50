// The producer of Hopper's forward passes for narrow heads.
//
// Three of its warps fill the rings, so that none waits for another's stage. The first opens each
// work. The other two read the work ring, and both walk its tiles.
//
//   ring    writer  holds                        released
//   work    0       the work, and its length     after its results are stored
//   q       0       the queries                  after their last use
//   k       1       a key tile and its Visit     after its Q K^T
//   v       2       a value tile                 after its P V
//   ending  1       nothing: warp 0 may go on    never, as the work ring paces it
//
// The pipeline's `struct Shared` has these rings, and `works`, `steps` and `q` for their stages.
#pragma once
#include "attention/common/query_tile.cuh"
#include "attention/common/schedule.cuh"
#include "attention/common/walk.cuh"
#include "attention/sources/tma_tensor.cuh"
#include "hopper/ring.cuh"

constexpr int kTileK = PLANNED;     // the keys in a tile
constexpr int kQStages = PLANNED;   // of the q ring
constexpr int kKvStages = PLANNED;  // of the k ring, and of the v ring

constexpr int kWorkStages = 4;
// How many key tiles before a work's end the next is drawn. More would hide its queries' latency
// better, and fewer would better give it to the block that is free first.
constexpr int kNotice = 2;

// Announces each work, and loads its queries. The last has no steps.
template <class Params, class Shared>
DEVICE void open_works(const Params& params, Shared& shared) {
  const Problem& problem = params.problem;
  Cursor<kWorkStages> work_at;
  Cursor<kQStages> q_at;
  Cursor<1> ending_at;
  for (int ticket = blockIdx.x; ticket < params.schedule.works;
       ticket = params.schedule.draw_ticket()) {
    const Work work = params.schedule.template work<false, kTileQ>(problem, ticket);
    if (kRagged && work.row >= work.room) continue;
    Walk<false, kTileQ, kTileK> walk(problem, work);
    walk.visit_at_least_one(work);
    const int slot = shared.work_ring.claim(work_at);
    shared.works[slot] = work;
    shared.steps[slot] = walk.remaining;
    shared.work_ring.publish(work_at, 0);

    const TmaRows queries(params.q, problem, work.example, work.head, work.row_start,
                          work.band.rows);
    if constexpr (kQStages == 1) queries.prefetch(shared.q[0], work.row);
    auto& q = shared.q[shared.q_ring.claim(q_at)];
    queries.load(q, work.row, shared.q_ring.publish(q_at, sizeof(q)));
    shared.ending_ring.acquire(ending_at), ending_at.advance();
  }
  const int slot = shared.work_ring.claim(work_at);
  shared.works[slot] = {};
  shared.steps[slot] = 0;
  shared.work_ring.publish(work_at, 0);
}

// A warp fills a stage of the k ring, or of the v ring, for each visit of each work.
// `source_of(work)` gives a source (sources/plane.cuh). `fill(source, stage, work, visit)` starts
// the copies from it, and returns how many bytes they will report.
template <bool kValues, class Shared, class SourceOf, class Fill>
DEVICE void feed_visits(const Problem& problem, Shared& shared, Ring<kKvStages>& ring,
                        Cursor<kKvStages>& at, SourceOf source_of, Fill fill) {
  Cursor<kWorkStages> work_at;
  Cursor<1> ending_at;
  while (shared.steps[shared.work_ring.acquire(work_at)]) {
    const Work& work = shared.works[work_at.stage()];
    Walk<false, kTileQ, kTileK> walk(problem, work);
    walk.visit_at_least_one(work);
    auto source = source_of(work);
    if (!kValues && walk.remaining <= kNotice) shared.ending_ring.publish_warp(ending_at);
    Visit visit = walk.next();
    source.look_up(visit.column);
    for (bool more = true; more;) {
      ring.publish_warp(at, fill(source, ring.claim(at), work, visit));
      if (!kValues && walk.remaining == kNotice) shared.ending_ring.publish_warp(ending_at);
      more = walk.remaining;
      if (more) source.look_up((visit = walk.next()).column);
    }
    shared.work_ring.release(work_at);
  }
}
