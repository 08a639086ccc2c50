// Writes the tile map (see walk.cuh): which tiles of the band the visibility rules leave live, and
// which of those they leave only partly visible.
//
// A block writes one word, and each of its 32 warps looks at one tile of kRows by kColumns. They
// meet in shared memory, across one block barrier.
#include "attention/common/walk.cuh"
#include "attention/features/visibility.cuh"

// The tiles of the pipeline that the map is for.
constexpr int kRows = PLANNED;
constexpr int kColumns = PLANNED;
constexpr bool kKeyRows = PLANNED_OR(false);  // whether the rows are keys, and the columns queries

struct Params {
  Problem problem;
  int heads, tiles;  // of the map, whose line has problem.tile_map.tile words
};

struct Shared {
  Coverage tiles[32];
};
static_assert(sizeof(Shared) <= kSharedBytes && kThreads == 32 * 32);

DEVICE Coverage look_at(const Problem& problem, const Work& work, int tile) {
  const BandTiles<kRows, kColumns> band(work);
  if (tile < band.first || tile >= band.first + band.count) return {};
  const int column = tile * kColumns;
  const int rows = min(kRows, work.band.rows - work.row),
            columns = min(kColumns, work.band.columns - column);
  const Box box = {work.position<kKeyRows>(problem, work.head, work.row, column),
                   kKeyRows ? columns : rows, kKeyRows ? rows : columns};
  Coverage all = {true, false};
  for_each_rule(problem, [&](auto rule) {
    if (!all.shows) return;
    const Coverage one = rule.covers(box);
    all = {one.shows, all.hides || one.hides};
  });
  return all;
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention_summarise(const __grid_constant__ Params params) {
  const Problem& problem = params.problem;
  const u32 words = problem.tile_map.tile, word = blockIdx.x % words, line = blockIdx.x / words,
            plane = line / params.tiles;
  const Work work = Work::of<kKeyRows, kRows>(problem, plane / params.heads, plane % params.heads,
                                              line % params.tiles);
  Shared& shared = shared_memory<Shared>();
  const Coverage own = look_at(problem, work, 32 * word + threadIdx.x / 32);
  if (lane_index() == 0) shared.tiles[threadIdx.x / 32] = own;
  __syncthreads();
  const Coverage tile = shared.tiles[lane_index()];
  const u64 live = __ballot_sync(kAllLanes, tile.shows),
            partial = __ballot_sync(kAllLanes, tile.hides);
  if (threadIdx.x == 0) tile_map_line(problem, work, work.head)[word] = partial << 32 | live;
}
