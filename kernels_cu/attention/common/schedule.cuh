// Which block does what: the order of a call's works.
#pragma once
#include "attention/common/work.cuh"

// Tickets number the works. Heads go in cohorts whose streamed arrays fit in L2 together, and
// within a cohort the tiles that see most go first, so that the last blocks end together.
//
// Planes go through an example's heads or, with `heads_outside`, through a head's examples, which
// then find the dense bias that they share in L2.
struct Schedule {
  int* counter;  // zero at launch; null if there are no more works than blocks
  int works;
  int tiles;          // for each head
  int inner, planes;  // for each example (or head), and in all
  int heads_outside;
  int cohort, last_cohort;
  int pieces;  // with kSplitKeys, how many of `tiles` stand for each tile of rows

  // A persistent block's first ticket is its index. One of its threads draws each later one.
  DEVICE int draw_ticket() const { return counter ? gridDim.x + atomicAdd(counter, 1) : works; }

  template <bool kKeyRows, int kRows>
  DEVICE Work work(const Problem& problem, int ticket) const {
    // Counted from the end, so that it is the first cohort that may be short.
    const u32 rest = works - 1 - ticket, in_last = last_cohort * tiles, per_cohort = cohort * tiles;
    const bool is_last = rest < in_last;
    const u32 first = is_last ? 0 : last_cohort + (rest - in_last) / per_cohort * cohort;
    const u32 size = is_last ? last_cohort : min(cohort, planes - int(first)),
              within = rest - first * tiles;
    const int rank = within / size;
    const u32 plane = first + within % size;
    const bool outside = kBias && heads_outside;  // the choice would make plain kernels spill
    const u32 example = outside ? plane % inner : plane / inner;
    const u32 head = outside ? plane / inner : plane % inner;
    if constexpr (kSplitKeys) {
      Work work = Work::of<false, kRows>(problem, example, head, u32(rank) / pieces);
      work.set_piece(u32(rank) % pieces, pieces);
      return work;
    }
    return Work::of<kKeyRows, kRows>(problem, example, head, kKeyRows ? tiles - 1 - rank : rank);
  }
};
