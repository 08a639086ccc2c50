// The source (plane.cuh) for a cache, paged or not, by cp.async.
#pragma once
#include "attention/sources/page_table.cuh"
#include "attention/sources/plane.cuh"
#include "portable/fp8_tile.cuh"

// A tile for a cache's rows, which holds Elements once `finish_loads(tile)` has returned.
template <int kRows, int kColumns>
using CacheTile = Either<kFp8, WidenedTile<kRows, kColumns>, SharedTile<kRows, kColumns>>;

template <class Tile>
DEVICE void finish_loads(Tile& tile) {
  if constexpr (kFp8) copy_async_commit(), copy_async_wait<0>(), tile.widen();
  finish_loads();
}

// Reads the keys in `seen` of one key head of one sequence, kKeys at a time. No other row is read,
// nor its page id.
template <int kKeys>
class CacheSource {
 public:
  DEVICE CacheSource(const Cache& k, const Cache& v, const PageTable& pages, const Problem& problem,
                     const Work& work, Range seen)
      : problem(problem),
        pages(pages),
        seen(seen),
        keys(k, problem, work),
        values(v, problem, work),
        ids(pages.line(problem, work)) {}

  // Each warp fetches the page ids of the keys from `first` on, a key to a lane, for the next
  // loads. Called a step early, it keeps the copies from waiting for the table.
  DEVICE void look_up(int first) {
    if constexpr (kPaged) {
      UNROLL for (int i = 0; i < kPlaces; ++i) {
        const u32 key = nearest_seen(first + 32 * i + lane_index());
        places[i] = {pages.id(ids, key), pages.row_of(key)};
      }
    }
  }

  // These fill a tile, or an array of consecutive ones.
  template <class Tiles>
  DEVICE void load_keys(Tiles& tiles, int first) const {
    copy(tiles, keys, first, problem.head_dim);
  }

  template <class Tiles>
  DEVICE void load_values(Tiles& tiles, int first) const {
    copy(tiles, values, first, problem.value_dim);
  }

 private:
  static constexpr int kPlaces = (kKeys + 31) / 32;

  struct Place {
    int page;
    u32 row;
  };

  struct Head {
    const Cache& cache;
    const u8* start;

    DEVICE Head(const Cache& cache, const Problem& problem, const Work& work)
        : cache(cache), start(cache.start(problem, work)) {}

    DEVICE const Element* at(Place place) const {
      return reinterpret_cast<const Element*>(start + u32(place.page) * cache.page +
                                              place.row * cache.rows.row);
    }
  };

  template <class Tile>
  DEVICE void copy(Tile& tile, const Head& head, int first, int columns, int top = 0) const {
    tile.load([&](int row) { return head.at(place(first, top + row)); }, seen.end - first - top,
              columns);
  }

  template <class Tile, int kTiles>
  DEVICE void copy(Tile (&tiles)[kTiles], const Head& head, int first, int columns) const {
    UNROLL for (int i = 0; i < kTiles; ++i) copy(tiles[i], head, first, columns, i * Tile::kRows);
  }

  // Of key `first + offset`. A warp's offsets all lie in the same 32.
  DEVICE Place place(int first, u32 offset) const {
    if constexpr (!kPaged) return {0, nearest_seen(first + offset)};
    Place held = places[0];
    UNROLL for (int i = 1; i < kPlaces; ++i) held = offset < 32 * i ? held : places[i];
    return {pages.clamped(__shfl_sync(kAllLanes, held.page, offset % 32)),
            __shfl_sync(kAllLanes, held.row, offset % 32)};
  }

  DEVICE u32 nearest_seen(int key) const { return clamp(key, seen.begin, seen.end - 1); }

  const Problem& problem;
  const PageTable& pages;
  const Range seen;
  const Head keys, values;
  const u8* const ids;
  Place places[kPlaces];
};

// The source for a work of kQueries: without pages, the plain one.
template <int kQueries, int kKeys>
DEVICE auto source_of(const Cache& k, const Cache& v, const PageTable& pages,
                      const Problem& problem, const Work& work) {
  if constexpr (kPaged) {
    return CacheSource<kKeys>(k, v, pages, problem, work,
                              work.band.seen_by_any(work.row, kQueries));
  } else {
    return PlaneSource(k.rows, v.rows, problem, work, u32(work.head) / problem.group);
  }
}
