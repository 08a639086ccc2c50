// Sorts lists of integers in place, a block for each. Its barriers are those of sort.cuh.
//
// Planner. cuflash/_attention/planning/lists.py.
#include "attention/common/problem.cuh"
#include "attention/lists/sort.cuh"

struct Params {
  int* items;
  const List* lists;  // null if they follow each other, and each has `count` items
  int count;
};

extern "C" __global__ void __launch_bounds__(kThreads)
    attention_sort_lists(const __grid_constant__ Params params) {
  const List list =
      params.lists ? params.lists[blockIdx.x] : List{int(blockIdx.x) * params.count, params.count};
  int* const items = params.items + list.start;
  int* const place = shared_memory<Sorter>().place_for(items, list.count);
  for (int i = threadIdx.x; i < list.count; i += kThreads) place[i] = items[i];
  Sorter::sort(place, list.count);
  for (int i = threadIdx.x; i < list.count; i += kThreads) items[i] = place[i];
}
