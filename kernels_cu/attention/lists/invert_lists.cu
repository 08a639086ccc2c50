// Inverts the lists of the queries (common/tile_lists.cuh): each tile of keys gets those that chose
// it.
//
// Algorithm. A counting sort, with a launch for each step:
//
//   kCount  a thread for each item adds one to the length of its tile's list
//   kPlace  a thread for each such list takes that much of its plane's room, and empties the list
//   kFill   a thread for each item appends it
//   kCut    a thread for each list takes a Chunk (gathering.cuh) for every so many items
//
// Atomics hand out the room, so there is no prefix sum and no barrier, but the order may vary. An
// inverted item is its tile of queries. With kListsQueries it is the item's own place in its plane.
//
// Planner. cuflash/_attention/planning/lists.py.
#include "attention/lists/gathering.cuh"

enum Step { kCount, kPlace, kFill, kCut };

constexpr int kStep = PLANNED;
constexpr int kRows = PLANNED;                     // of a tile of queries
constexpr bool kListsQueries = PLANNED_OR(false);  // whether each has a list of its own

struct Params {
  Problem problem;
  List* lists;
  int* items;
  Chunk* chunks;
  int* taken;                  // by each plane, of its room for items or for chunks. All start at 0
  u32 planes, threads;         // the second for each plane
  u32 query_lines, key_lines;  // in a plane
  int room;                    // in a query's list
  int width;                   // of a tile of keys
  int chunk_items, chunk_room;  // the most in a chunk, and the most chunks in a plane
};

DEVICE void enter_item(const Params& params, u32 item) {
  const Problem& problem = params.problem;
  const u32 line = item / params.room, plane = line / params.query_lines;
  if (item % params.room >= problem.tile_lists.lists[line].count) return;
  const Work work = work_of_line<kRows, kListsQueries>(problem, line);
  List& list = params.lists[plane * params.key_lines +
                            first_key_line<kListsQueries>(problem, work, params.width) +
                            problem.tile_lists.items[item]];
  const int place = atomicAdd(&list.count, 1);
  if constexpr (kStep == kFill)
    params.items[list.start + place] =
        kListsQueries ? item - plane * params.query_lines * params.room : work.row / kRows;
}

DEVICE void take_room(const Params& params, u32 line) {
  const int plane = line / params.key_lines;
  const List list = params.lists[line];
  if (list.count == 0) return;
  if constexpr (kStep == kPlace) {
    const int first = plane * params.query_lines * params.room;
    params.lists[line] = {first + atomicAdd(params.taken + plane, list.count), 0};
  } else {
    const int count = (list.count - 1) / params.chunk_items + 1;
    Chunk* chunks =
        params.chunks + plane * params.chunk_room + atomicAdd(params.taken + plane, count);
    for (int i = 0; i < count; ++i) {
      const int done = i * params.chunk_items;
      chunks[i] = {list.start + done, min(list.count - done, params.chunk_items),
                   int(line % params.key_lines)};
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    attention_invert_lists(const __grid_constant__ Params params) {
  // Neighbouring blocks take different planes, so that their atomics do not queue at the same
  // lists.
  const u32 plane = blockIdx.x % params.planes,
            index = blockIdx.x / params.planes * kThreads + threadIdx.x;
  if (index >= params.threads) return;
  const u32 thread = plane * params.threads + index;
  if constexpr (kStep == kCount || kStep == kFill) {
    enter_item(params, thread);
  } else {
    take_room(params, thread);
  }
}
