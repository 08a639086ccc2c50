// A work's walk: the tiles of columns in which it sees anything, a visit for each. With kKeyRows it
// visits them for each query head of the group in turn, unless kSplitGroup gives each its own work.
#pragma once
#include "attention/common/tile_lists.cuh"
#include "attention/common/tile_map.cuh"

struct Visit {
  static constexpr int kByBand = 1, kByRules = 2;

  int head;  // the query head
  int column;
  int masked;  // what hides some of its scores, if anything does
};

// The work's part of the band, in tiles.
template <int kRows, int kColumns>
struct BandTiles {
  int first, count;
  Range unmasked;

  DEVICE explicit BandTiles(const Work& work) : unmasked(work.band.seen_by_all(work.row, kRows)) {
    const Range seen = work.band.seen_by_any(work.row, kRows);
    first = u32(seen.begin) / kColumns;
    count = seen.begin < seen.end ? u32(seen.end - 1) / kColumns + 1 - first : 0;
    if constexpr (kSplitKeys) {
      const Range own = Range{first, first + count}.piece(work.piece, work.pieces);
      first = own.begin, count = own.end - own.begin;
    }
  }

  DEVICE int masked(int column) const {
    return column < unmasked.begin || column + kColumns > unmasked.end ? Visit::kByBand : 0;
  }
};

template <bool kKeyRows>
DEVICE int heads_visited(const Problem& problem) {
  return kKeyRows && !kSplitGroup ? problem.group : 1;
}

// Every tile of the band. Keys go downwards, so that the diagonal comes first.
template <bool kKeyRows, int kRows, int kColumns>
class BandWalk {
 public:
  int remaining;

  DEVICE BandWalk(const Problem& problem, const Work& work) : tiles(work) {
    const int heads = heads_visited<kKeyRows>(problem);
    remaining = heads * tiles.count;
    head = heads * work.head;
    column = (kKeyRows ? tiles.first : tiles.first + tiles.count - 1) * kColumns;
  }

  // For pipelines that cannot be empty: visits a tile past the last column, where nothing is
  // visible.
  DEVICE void visit_at_least_one(const Work& work) {
    if (remaining == 0) remaining = 1, column = work.band.columns;
  }

  DEVICE Visit next() {
    const Visit visit = {head, column, tiles.masked(column)};
    --remaining;
    column += kKeyRows ? kColumns : -kColumns;
    if (kKeyRows && column == (tiles.first + tiles.count) * kColumns)
      column = tiles.first * kColumns, ++head;
    return visit;
  }

 private:
  BandTiles<kRows, kColumns> tiles;
  int head, column;
};

// The tiles that the map calls live, upwards.
template <bool kKeyRows, int kRows, int kColumns>
class MapWalk {
 public:
  int remaining = 0;

  DEVICE MapWalk(const Problem& problem, const Work& work)
      : tiles(work), head_stride(problem.tile_map.head) {
    const int heads = heads_visited<kKeyRows>(problem);
    head = heads * work.head;
    line = tile_map_line<kColumns>(problem, work, head);
    NO_UNROLL for (int h = 0; h < heads && tiles.count; ++h) {
      NO_UNROLL for (int w = first_word(); w <= last_word(); ++w) {
        const u64 bits = line[h * head_stride + w];
        remaining += __popc(own_tiles(bits, w));
        w += skipped(bits);
      }
    }
    word = first_word() - 1;
  }

  DEVICE void visit_at_least_one(const Work& work) {
    if (remaining == 0) remaining = 1, line = nullptr, word = work.band.columns;
  }

  DEVICE Visit next() {
    --remaining;
    if (!kKeyRows && line == nullptr) return {head, word, Visit::kByBand};
    while (live == 0) {
      if (++word > last_word()) word = first_word(), line += head_stride, ++head;
      const u64 bits = line[word];
      live = own_tiles(bits, word), partial = bits >> 32;
      word += skipped(bits);
    }
    const int bit = __ffs(live) - 1, column = (32 * word + bit) * kColumns;
    live &= live - 1;
    return {head, column, tiles.masked(column) | (partial >> bit & 1 ? Visit::kByRules : 0)};
  }

 private:
  static DEVICE int skipped(u64 bits) { return u32(bits) ? 0 : bits >> 32; }

  // The live tiles of word w, less those of the work's other pieces.
  DEVICE u32 own_tiles(u32 bits, int w) const {
    if constexpr (kSplitKeys) {
      if (w == first_word()) bits &= ~0u << tiles.first % 32;
      if (w == last_word()) bits &= ~0u >> (31 - (tiles.first + tiles.count - 1) % 32);
    }
    return bits;
  }

  DEVICE int first_word() const { return u32(tiles.first) / 32; }
  DEVICE int last_word() const { return u32(tiles.first + tiles.count - 1) / 32; }

  BandTiles<kRows, kColumns> tiles;
  i64 head_stride;
  const u64* line;
  int head, word;
  u32 live = 0, partial = 0;
};

// The tiles on the work's lists, upwards.
template <bool kKeyRows, int kRows, int kColumns>
class ListWalk {
 public:
  int remaining = 0;

  DEVICE ListWalk(const Problem& problem, const Work& work)
      : tiles(work), lists(&problem.tile_lists) {
    const int heads = heads_visited<kKeyRows>(problem);
    head = heads * work.head;
    line = list_of(*lists, work.example, head, work.tile);
    NO_UNROLL for (int h = 0; h < heads; ++h) remaining += line[h * head_stride()].count;
    rest = *line;
  }

  DEVICE void visit_at_least_one(const Work& work) {
    if (remaining == 0) remaining = 1, rest.start = work.band.columns;
  }

  DEVICE Visit next() {
    --remaining;
    if (!kKeyRows && rest.count == 0) return {head, rest.start, Visit::kByBand};
    while (kKeyRows && rest.count == 0) rest = *(line += head_stride()), ++head;
    const int column = lists->items[rest.start] * kColumns;
    rest = {rest.start + 1, rest.count - 1};
    return {head, column, tiles.masked(column) | lists->mixed * Visit::kByRules};
  }

 private:
  // A group's heads have a plane each, or one for all.
  DEVICE int head_stride() const { return lists->sharing == 1 ? lists->lines : 0; }

  BandTiles<kRows, kColumns> tiles;
  const TileLists* lists;
  const List* line;
  List rest;
  int head;
};

template <bool kKeyRows, int kRows, int kColumns>
using Walk = Either<
    kListed, ListWalk<kKeyRows, kRows, kColumns>,
    Either<kSparse, MapWalk<kKeyRows, kRows, kColumns>, BandWalk<kKeyRows, kRows, kColumns>>>;

template <int kColumns>
using LiveTiles = Either<kListed, ListLine, MapLine<kColumns>>;
