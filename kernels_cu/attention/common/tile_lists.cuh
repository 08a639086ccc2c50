// Tile lists, which stand in for the tile map where a block mask has indices. Each work has a list
// of the tiles that its blocks reach within the band, in rising order and with no repeats. So they
// take room in proportion to what is chosen. lists/list_tiles.cu writes those of tiles of queries,
// and lists/invert_lists.cu turns them into those of tiles of keys.
#pragma once
#include "attention/common/work.cuh"

// The first of some sorted items that is at least `value`, or `count` if none is.
DEVICE int lower_bound(const int* items, int count, int value) {
  int low = 0;
  NO_UNROLL while (low < count) {
    const int middle = u32(low + count) / 2;
    if (items[middle] < value) {
      low = middle + 1;
    } else {
      count = middle;
    }
  }
  return low;
}

// `head` is a query head.
DEVICE int plane_of(const TileLists& lists, int example, int head) {
  return example * lists.example + u32(head) / lists.sharing;
}

DEVICE const List* list_of(const TileLists& lists, int example, int head, int line) {
  return lists.lists + plane_of(lists, example, head) * lists.lines + line;
}

// Like a MapLine (tile_map.cuh). Its pieces have equal shares of the list.
class ListLine {
 public:
  DEVICE ListLine(const Problem& problem, const Work& work) : mixed(problem.tile_lists.mixed) {
    const List list = *list_of(problem.tile_lists, work.example, work.head, work.tile);
    tiles = problem.tile_lists.items + list.start, count = list.count;
  }

  DEVICE Range piece(Range, int index, int pieces) const {
    const Range own = Range{0, count}.piece(index, pieces);
    return own.begin < own.end ? Range{tiles[own.begin], tiles[own.end - 1] + 1} : Range{0, 0};
  }

  DEVICE int first_live(int tile, int end) const {
    const int found = lower_bound(tiles, count, tile);
    return found < count ? tiles[found] : max(tile, end);
  }

  DEVICE bool is_mixed(int) const { return mixed; }

 private:
  const int* tiles;
  int count;
  bool mixed;
};
