// Pages for Hopper's tiles by TMA, if their rows come in eights: each lane of a warp copies one
// box.
//
// A box cannot give zeros for the stale rows of a page, so a tile with any key that the sequence
// does not see is gathered instead.
//
// Blocks that walk the same pages together each copy some of a box's panels for all.
#pragma once
#include "attention/sources/page_gather.cuh"
#include "hopper/cluster.cuh"

constexpr bool kPageBoxes = PLANNED_OR(false);  // whether TMA can copy the pages
constexpr bool kReadOnce = PLANNED_OR(false);   // whether no other block will want it from L2

// Like PageGather.
template <int kQueries, int kKeys>
class PageBoxes {
 public:
  DEVICE PageBoxes(const Pool& pool, const PageTable& pages, const Problem& problem,
                   const Work& work)
      : pool(pool),
        pages(pages),
        problem(problem),
        work(work),
        seen(work.band.seen_by_any(0, work.band.rows)),
        line(pages.line(problem, work)),
        plane(pool.boxes.plane(problem, work.example, u32(work.head) / problem.group)) {}

  DEVICE void look_up(int first_key) {
    first = first_key;
    if (is_whole() && top() < kKeys) id = pages.id(line, first + top());
  }

  // Brings the rows that were looked up into L2.
  template <class Tile>
  DEVICE void prefetch() const {
    if (is_whole())
      for_own_panels<Tile>([&](auto... corner) { tma_prefetch(pool.boxes.map, corner...); });
  }

  template <class Tile>
  DEVICE u32 load(Tile& tile, int columns, Mbarrier& barrier) const {
    if (!is_whole()) {
      PageGather<kQueries, kKeys> rows(pool, pages, problem, work);
      rows.look_up(first);
      return rows.load(tile, columns, barrier);
    }
    for_own_panels<Tile>([&](int column, auto... rest) {
      u8* target = tile.bytes + Tile::offset(top(), column);
      if constexpr (kCluster > 1) {
        tma_multicast(target, pool.boxes.map, barrier, (1 << kCluster) - 1, column, rest...);
      } else if constexpr (kReadOnce) {
        tma_load_once(target, pool.boxes.map, barrier, column, rest...);
      } else {
        tma_load(target, pool.boxes.map, barrier, column, rest...);
      }
    });
    return sizeof(tile);
  }

 private:
  // Calls `use` with the corner of each panel of this lane's box that this block copies.
  template <class Tile, class Use>
  DEVICE void for_own_panels(Use use) const {
    if (top() >= kKeys) return;
    UNROLL for (int column = 0; column < Tile::kColumns; column += Tile::kPanelColumns) {
      if (column / Tile::kPanelColumns % kCluster == cluster_rank())
        use(column, pages.row_of(first + top()), plane + pages.clamped(id) * pool.page_planes);
    }
  }

  DEVICE bool is_whole() const { return seen.begin <= first && first + kKeys <= seen.end; }
  DEVICE int top() const { return lane_index() * pool.box_rows; }  // of this lane's box

  const Pool& pool;
  const PageTable& pages;
  const Problem& problem;
  const Work& work;
  const Range seen;
  const u8* const line;
  const int plane;
  int first, id;
};

template <int kQueries, int kKeys>
DEVICE auto pages_of(const Pool& pool, const PageTable& pages, const Problem& problem,
                     const Work& work) {
  if constexpr (kPageBoxes) {
    return PageBoxes<kQueries, kKeys>(pool, pages, problem, work);
  } else {
    return PageGather<kQueries, kKeys>(pool, pages, problem, work);
  }
}
