// Writes the list of each tile of queries (common/tile_lists.cuh), from a block mask's indices.
//
// Algorithm. A block takes one list. Its candidates are each tile of keys that may touch each block
// that each of the tile's blocks of queries chose, for each head among its rows. One that lies
// outside its block or the band is none. The block sorts them, and its first warp drops repeats.
//
// Barriers. Those of sort.cuh.
//
// Planner. cuflash/_attention/planning/lists.py.
#include "attention/lists/lines.cuh"
#include "attention/lists/sort.cuh"

constexpr int kRows = PLANNED;                     // of a tile of queries
constexpr bool kListsQueries = PLANNED_OR(false);  // whether each has a list of its own

struct Params {
  Problem problem;
  int width;                     // of a tile of keys
  int heads, row_blocks, tiles;  // how many of each a list's candidates run through
};

constexpr int kNone = 2147483647;

DEVICE int candidate(const Params& params, const Work& work, u32 number) {
  const Problem& problem = params.problem;
  const auto digit = [&](u32 base) {
    const int lowest = number % base;
    return number /= base, lowest;
  };
  const int choice = digit(problem.choice_count), tile = digit(params.tiles),
            step = digit(params.row_blocks);
  const int head = u32(work.head) / problem.block_group + number;
  // What lies in a block, of some of the rows of a sequence.
  const auto within = [&](Range rows, int start, int block, int axis) {
    const i64 first = i64(block) * problem.block_size[axis] - start;
    return Range{int(clamp<i64>(first, rows.begin, rows.end)),
                 int(clamp<i64>(first + problem.block_size[axis], rows.begin, rows.end))};
  };
  const int last = unpack_row(problem, work.row + (kListsQueries ? 0 : kRows - 1)).row;
  const Range rows = {unpack_row(problem, work.row).row, min(last + 1, work.band.rows)};
  if (rows.begin >= rows.end) return kNone;
  const int row_block = u32(work.row_start + rows.begin) / problem.block_size[0] + step;
  const Range queries = within(rows, work.row_start, row_block, 0);
  if (queries.begin >= queries.end) return kNone;
  const u32 block = problem.at<int>(problem.choices, work.example, head, row_block, choice);
  const Range seen = work.band.seen_by_any(queries.begin, queries.end - queries.begin);
  if (block >= problem.key_blocks || seen.begin >= seen.end) return kNone;
  const Range keys = within(seen, work.column_start, block, 1);
  const int shift = kListsQueries ? work.column_start : 0;
  const Range tiles = Range{keys.begin + shift, keys.end + shift}.in_tiles(params.width);
  return tile < tiles.end - tiles.begin ? tiles.begin + tile : kNone;
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention_list_tiles(const __grid_constant__ Params params) {
  const Problem& problem = params.problem;
  const Work work = work_of_line<kRows, kListsQueries>(problem, blockIdx.x);
  const int room = params.heads * params.row_blocks * params.tiles * problem.choice_count;
  int* const items = problem.tile_lists.items + blockIdx.x * room;
  int* const found = shared_memory<Sorter>().place_for(items, room);
  for (int i = threadIdx.x; i < room; i += kThreads) found[i] = candidate(params, work, i);
  Sorter::sort(found, room);
  if (threadIdx.x >= 32) return;
  int count = 0;
  for (int first = 0, before = kNone; first < room; first += 32) {
    const int tile = first + lane_index() < room ? found[first + lane_index()] : kNone;
    const int neighbour = __shfl_sync(kAllLanes, tile, max(lane_index() - 1, 0));
    const bool is_new = tile != kNone && tile != (lane_index() ? neighbour : before);
    const u32 kept = __ballot_sync(kAllLanes, is_new);
    if (is_new) items[count + __popc(kept & ((1u << lane_index()) - 1))] = tile;
    count += __popc(kept), before = __shfl_sync(kAllLanes, tile, 31);
  }
  if (threadIdx.x == 0) problem.tile_lists.lists[blockIdx.x] = {int(blockIdx.x) * room, count};
}
