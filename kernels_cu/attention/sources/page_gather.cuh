// Pages of any size for Hopper's tiles. TMA would need a copy for each page, and could not give
// zeros for the stale rows of the last one, so a warp gathers the rows by cp.async.
#pragma once
#include "attention/sources/page_table.cuh"
#include "hopper/tile.cuh"

// Reads K, or V, for one work of kQueries. No row is read that none of them sees, nor its page id.
template <int kQueries, int kKeys>
class PageGather {
 public:
  DEVICE PageGather(const Cache& cache, const PageTable& pages, const Problem& problem,
                    const Work& work)
      : cache(cache),
        pages(pages),
        seen(work.band.seen_by_any(work.row, kQueries)),
        start(cache.start(problem, work)),
        line(pages.line(problem, work)) {}

  // Fetches the page ids of the keys from `first` on, a key of each 32 to a lane.
  DEVICE void look_up(int first) {
    key = first + lane_index();
    UNROLL for (int i = 0; i < kPlaces; ++i) ids[i] = sees(i) ? pages.id(line, key + 32 * i) : 0;
  }

  // Starts copying the rows that were looked up.
  template <class Tile>
  DEVICE void load(Tile& tile, int columns) const {
    // One shuffle hands on a row's place, if that is 32 bits. The planner sees that it is.
    const int shift = __ffs(int(cache.page | cache.rows.row | 1 << 30)) - 1;
    int places[kPlaces];
    UNROLL for (int i = 0; i < kPlaces; ++i) {
      const int row = u32(key + 32 * i) % pages.page_size;
      const int place =
          pages.clamped(ids[i]) * int(cache.page >> shift) + row * int(cache.rows.row >> shift);
      places[i] = sees(i) ? place : kNoRow;
    }
    tile.gather(start, 1 << shift, places, columns);
    copy_async_commit();
  }

  // Afterwards, a barrier may hand the tile to wgmma.
  static DEVICE void finish() {
    copy_async_wait<0>();
    fence_async_proxy();
  }

 private:
  static constexpr int kPlaces = (kKeys + 31) / 32;

  DEVICE bool sees(int i) const { return seen.begin <= key + 32 * i && key + 32 * i < seen.end; }

  const Cache& cache;
  const PageTable& pages;
  const Range seen;
  const u8 *const start, *const line;
  int key, ids[kPlaces];
};
