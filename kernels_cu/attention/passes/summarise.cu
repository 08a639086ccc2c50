// Writes the tile map (common/tile_map.cuh): which tiles of the band the visibility rules leave
// live, and which of those they leave only partly visible.
//
// Algorithm. Each step looks only at what the one before has left in doubt.
//
//   1. A lane bounds the rules over a word of 32 tiles (features/bounds.cuh).
//   2. A lane bounds them over one tile. If it is still in doubt, it is written as partly visible.
//   3. A warp asks the rules about that tile's pairs, and clears the bits that prove wrong.
//
// With kPacksHeads a tile holds the pairs of all the heads of a group.
//
// Tiles. The words that hold a line's part of the band are cut into stretches, and a warp takes
// steps 1 and 2 for one of them. Step 3 is long, so the block's warps share out the tiles of
// each word. Neighbouring stretches, whose work is alike, go to different blocks.
//
// Barriers. One, before step 3.
//
// Planner. cuflash/_attention/planning/tile_map.py.
#include "attention/common/walk.cuh"
#include "attention/features/bounds.cuh"

// The tiles of the pipeline that the map is for.
constexpr int kRows = PLANNED;
constexpr int kColumns = PLANNED;
constexpr bool kKeyRows = PLANNED_OR(false);  // whether the rows are keys, and the columns queries

struct Params {
  Problem problem;
  RuleExtremes extremes;
  int heads, tiles;         // of the map
  int stretches, per_line;  // in all, and in each line
};

constexpr int kWarps = kThreads / 32;

struct Stretch {
  Work work;
  Range in_doubt;  // the words among which step 3 has tiles
};

struct Shared {
  Stretch stretches[kWarps];
};
static_assert(sizeof(Shared) <= kSharedBytes);

// What all the rules leave of a run of tiles, if `ask(rule, box)` says what one does.
template <class Ask>
DEVICE Coverage ask_rules(const Problem& problem, const Work& work, Range tiles, Ask ask) {
  if (tiles.begin >= tiles.end) return {};
  const int row = unpack_row(problem, work.row).row, column = tiles.begin * kColumns;
  const int rows = min(unpack_row(problem, work.row + kRows - 1).row + 1, work.band.rows) - row,
            columns = min(tiles.end * kColumns, work.band.columns) - column;
  const int heads = kPacksHeads && problem.tile_map.head ? problem.group : 1;
  Coverage any = {};
  NO_UNROLL for (int head = work.head; head < work.head + heads; ++head) {
    const Box box = {work.position<kKeyRows>(problem, head, row, column), kKeyRows ? columns : rows,
                     kKeyRows ? rows : columns};
    Coverage all = {true, false};
    for_each_rule(problem, [&](auto rule) {
      if (!all.shows) return;
      const Coverage one = ask(rule, box);
      all = {one.shows, one.shows && (all.hides || one.hides)};
    });
    const bool heads_differ = head > work.head && any.shows != all.shows;
    any = {any.shows || all.shows, any.hides || all.hides || heads_differ};
  }
  return any;
}

DEVICE u64* line_of(const Problem& problem, const Work& work) {
  return tile_map_line<kColumns>(problem, work, u32(work.head) / rows_per_query(problem));
}

// Steps 1 and 2. They go downwards, so that an empty word knows how far off the next live one is.
DEVICE Range write_stretch(const Params& params, const Work& work, int number) {
  const Problem& problem = params.problem;
  const Range band = columns_seen(problem, work, kRows).in_tiles(kColumns);
  const Range words = band.in_tiles(32).piece(number, params.per_line);
  const auto in_band = [&](int tile, int count) {
    return Range{max(tile, band.begin), min(tile + count, band.end)};
  };
  const auto bounded = [&](Range tiles) {
    return ask_rules(problem, work, tiles,
                     [&](auto rule, Box box) { return bound(rule, box, params.extremes); });
  };
  Range in_doubt = {words.end, words.begin};
  for (int first = words.end - 32, next_live = words.end; first + 32 > words.begin; first -= 32) {
    const int word = first + lane_index();
    const Range tiles = in_band(32 * word, word >= words.begin ? 32 : 0);
    const Coverage whole = bounded(tiles);
    u32 low = whole.shows ? ~0u >> (32 - (tiles.end - tiles.begin)) << tiles.begin % 32 : 0;
    u32 high = 0;
    for (u32 owners = __ballot_sync(kAllLanes, whole.hides); owners; owners &= owners - 1) {
      const int opened = first + __ffs(owners) - 1;
      const Coverage tile = bounded(in_band(32 * opened + lane_index(), 1));
      const u32 live = __ballot_sync(kAllLanes, tile.shows),
                partial = __ballot_sync(kAllLanes, tile.hides);
      if (word == opened) low = live, high = partial;
      if (partial) in_doubt = {min(in_doubt.begin, opened), max(in_doubt.end, opened + 1)};
    }
    const u32 live_words = __ballot_sync(kAllLanes, low), later = live_words >> lane_index();
    if (!low) high = (later ? __ffs(later) - 1 : next_live - word) - 1;
    if (live_words) next_live = first + __ffs(live_words) - 1;
    if (word >= words.begin) line_of(problem, work)[word] = u64(high) << 32 | low;
  }
  return in_doubt;
}

// Step 3, for one bit of each word. Other warps clear other bits meanwhile.
DEVICE void settle(const Problem& problem, const Stretch& stretch, int bit) {
  const u64 live = 1ull << bit, partial = live << 32;
  u64* line = line_of(problem, stretch.work);
  for (int first = stretch.in_doubt.begin; first < stretch.in_doubt.end; first += 32) {
    const u64 own = first + lane_index() < stretch.in_doubt.end ? line[first + lane_index()] : 0;
    for (u32 rest = __ballot_sync(kAllLanes, own & live && own & partial); rest; rest &= rest - 1) {
      const int word = first + __ffs(rest) - 1, tile = 32 * word + bit;
      const Coverage found = ask_rules(problem, stretch.work, {tile, tile + 1},
                                       [](auto rule, Box box) { return rule.covers(box); });
      if (!found.hides && lane_index() == 0)
        atomicAdd(line + word, -(found.shows ? partial : partial | live));
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention_summarise(const __grid_constant__ Params params) {
  Shared& shared = shared_memory<Shared>();
  const u32 warp = threadIdx.x / 32, index = warp * gridDim.x + blockIdx.x;
  Stretch own = {};
  if (index < params.stretches) {
    const u32 line = index / params.per_line, plane = line / params.tiles;
    own.work = Work::of<kKeyRows, kRows>(params.problem, plane / params.heads,
                                         plane % params.heads * rows_per_query(params.problem),
                                         line % params.tiles);
    own.in_doubt = write_stretch(params, own.work, index % params.per_line);
  }
  if (lane_index() == 0) shared.stretches[warp] = own;
  __syncthreads();
  // The bits rotate, lest one warp get a whole column of tiles.
  NO_UNROLL for (int owner = 0; owner < kWarps; ++owner) {
    NO_UNROLL for (int bit = (warp + owner) % kWarps; bit < 32; bit += kWarps) {
      settle(params.problem, shared.stretches[owner], bit);
    }
  }
}
