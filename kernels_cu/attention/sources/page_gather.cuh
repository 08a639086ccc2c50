// The Hopper source (plane.cuh) for pages of any size: a warp gathers their rows by cp.async. It
// also takes FP8 rows, paged or not, which the same warp then widens.
#pragma once
#include "attention/sources/page_table.cuh"
#include "attention/sources/tma_tensor.cuh"
#include "hopper/tile.cuh"
#include "tile/widening.cuh"

constexpr bool kGathers = kPaged || kFp8;  // whether K and V come from a Pool

// The pages of K, or of V. All but the last field are for page_boxes.cuh.
struct Pool {
  TmaTensor boxes;  // a page's rows, with a plane for each page too
  int page_planes;  // from one page to the next
  int box_rows;     // they divide a page, and a tile
  Cache cache;
};

// After a gather of FP8, each lane widens in place the vectors that it copied. Those lie alike in
// every 1,024 bytes of the tile.
template <class Tile>
DEVICE void widen_gathered(Tile& tile) {
  constexpr int kLanes = Tile::kPanelColumns / 16, kStride = 1024 / sizeof(uint4);
  const int row = lane_index() / kLanes, column = lane_index() % kLanes * 16;
  uint4* const low = reinterpret_cast<uint4*>(tile.vector(row, column));
  uint4* const high = reinterpret_cast<uint4*>(tile.vector(row, column + 8));
  constexpr int kEnd = sizeof(tile) / sizeof(uint4);
  uint4 next = low[0];
  _Pragma("unroll 4") for (int at = 0; at < kEnd; at += kStride) {
    const uint4 run = next;
    if (at + kStride < kEnd) next = low[at + kStride];
    widen_run<Element>(run, low[at], high[at]);
  }
}

// Reads K, or V, for one work of kQueries. No row is read that none of them sees, nor its page id.
template <int kQueries, int kKeys>
class PageGather {
 public:
  DEVICE PageGather(const Pool& pool, const PageTable& pages, const Problem& problem,
                    const Work& work)
      : cache(pool.cache),
        pages(pages),
        seen(columns_seen(problem, work, kQueries)),
        start(cache.start(problem, work) + (kPaged ? 0 : work.column_start * cache.rows.row)),
        line(pages.line(problem, work)) {}

  // Fetches the page ids of the keys from `first` on, a key of each 32 to a lane.
  DEVICE void look_up(int first) {
    key = first + lane_index();
    UNROLL for (int i = 0; i < kPlaces; ++i) ids[i] =
        kPaged && sees(i) ? pages.id(line, key + 32 * i) : 0;
  }

  template <class Tile>
  DEVICE void prefetch() const {}  // only boxes can

  // Copies the rows that were looked up. Returns the bytes that the barrier must still expect.
  template <class Tile>
  DEVICE u32 load(Tile& tile, int columns, Mbarrier&) const {
    // One shuffle hands on a row's place, if that is 32 bits. The planner sees that it is.
    const int shift = __ffs(int(cache.page | cache.rows.row | 1 << 30)) - 1;
    int places[kPlaces];
    UNROLL for (int i = 0; i < kPlaces; ++i) {
      const int row = kPaged ? pages.row_of(key + 32 * i) : key + 32 * i;
      const int place =
          pages.clamped(ids[i]) * int(cache.page >> shift) + row * int(cache.rows.row >> shift);
      places[i] = sees(i) ? place : kNoRow;
    }
    tile.template gather<Either<kFp8, e4m3, Element>>(start, 1 << shift, places, columns);
    copy_async_commit();
    copy_async_wait<0>();
    if constexpr (kFp8) widen_gathered(tile);
    fence_async_proxy();
    return 0;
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
