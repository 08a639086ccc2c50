// The source (plane.cuh) for a cache, by cp.async. A key's row lies straight in its example's
// array, or with kPaged in the page of a pool that the page table names. Page ids are clamped here,
// so none leads outside the pool.
#pragma once
#include "attention/common/work.cuh"
#include "portable/tile.cuh"

constexpr bool kPaged = PLANNED_OR(false);  // whether there is a page table

struct PageTable {
  Array ids;  // (pages), or with kPackedPages (sequence, pages)
  int page_size, pool_pages;
};

struct Cache {
  Tensor rows;
  i64 page;  // the stride between the pool's pages, in bytes
};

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
        ids(pages.ids.data + problem.batch_offset(work.example, pages.ids.batch) +
            (kPackedPages ? work.sequence * pages.ids.strides[0] : 0)) {}

  // Each warp fetches the page ids of the keys from `first` on, a key to a lane, for the next
  // loads. Called a step early, it keeps the copies from waiting for the table.
  DEVICE void look_up(int first) {
    if constexpr (kPaged) {
      UNROLL for (int i = 0; i < kPlaces; ++i) {
        const u32 key = nearest_seen(first + 32 * i + lane_index());
        const u8* id = ids + key / pages.page_size * pages.ids.strides[kPackedPages];
        places[i] = {*reinterpret_cast<const int*>(id), key % pages.page_size};
      }
    }
  }

  // These fill an array of consecutive tiles.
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
  static_assert(kPlaces <= 2);

  struct Place {
    int page;
    u32 row;
  };

  struct Head {
    const Cache& cache;
    const u8* start;

    DEVICE Head(const Cache& cache, const Problem& problem, const Work& work)
        : cache(cache),
          start(cache.rows.at<u8>(problem, work.example, u32(work.head) / problem.group, 0)) {}

    DEVICE const Element* at(Place place) const {
      return reinterpret_cast<const Element*>(start + place.page * cache.page +
                                              place.row * cache.rows.row);
    }
  };

  template <class Tile, int kTiles>
  DEVICE void copy(Tile (&tiles)[kTiles], const Head& head, int first, int columns) const {
    UNROLL for (int i = 0; i < kTiles; ++i) {
      const int top = i * Tile::kRows;
      tiles[i].load([&](int row) { return head.at(place(first, top + row)); },
                    seen.end - first - top, columns);
    }
  }

  // Of key `first + offset`. A warp's offsets all lie on one side of 32.
  DEVICE Place place(int first, u32 offset) const {
    if constexpr (!kPaged) return {0, nearest_seen(first + offset)};
    const Place held = offset < 32 ? places[0] : places[kPlaces - 1];
    return {clamp(__shfl_sync(kAllLanes, held.page, offset % 32), 0, pages.pool_pages - 1),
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
