// An attention array as TMA sees it: (column, row, plane), a plane for each example and head.
//
// The plane axis steps by the greatest common divisor of the batch and head strides. So one map
// serves any number of batch axes, in any order, reversed or broadcast.
//
// Rows past a sequence's length must read as zeros, or a NaN there would survive its zero weight.
// TMA does that only past the end of an axis. So with kRagged the row axis claims 2^30 rows and is
// entered so that the sequence ends where it does. Two more axes correct the address: one adds the
// sequence's end, and the other takes 2^30 rows off again, by wrapping around 2^64.
#pragma once
#include "attention/common/work.cuh"
#include "ptx/sm90.cuh"

struct TmaTensor {
  TensorMap map;
  int origin, batch[kBatchAxes], head;  // in planes

  DEVICE int plane(const Problem& problem, int example, int head_index) const {
    return origin + problem.batch_offset(example, batch) + head_index * head;
  }
};

// The real rows of one head of one sequence.
class TmaRows {
 public:
  DEVICE TmaRows(const TmaTensor& tensor, const Problem& problem, int example, int head, int start,
                 int length)
      : map(tensor.map),
        plane(tensor.plane(problem, example, head)),
        end(start + length),
        length(length) {}

  // Starts the copies of the tile whose first row is `row`.
  template <class Tile>
  DEVICE void load(Tile& tile, int row, Mbarrier& barrier) const {
    for_each_panel<Tile>(row, [&](int column, auto... rest) {
      tma_load(tile.bytes + Tile::offset(0, column), map, barrier, column, rest...);
    });
  }

  template <class Tile>
  DEVICE void prefetch(const Tile&, int row) const {
    for_each_panel<Tile>(row, [&](auto... corner) { tma_prefetch(map, corner...); });
  }

 private:
  template <class Tile, class Use>
  DEVICE void for_each_panel(int row, Use use) const {
    constexpr int kClaimedRows = 1 << 30;
    UNROLL for (int column = 0; column < Tile::kColumns; column += Tile::kPanelColumns) {
      if constexpr (kRagged) {
        use(column, kClaimedRows - length + row, plane, end, kClaimedRows);
      } else {
        use(column, row, plane);
      }
    }
  }

  const TensorMap& map;
  const int plane, end, length;
};

// The Hopper source (plane.cuh) for a plain array.
class TmaSource {
 public:
  DEVICE TmaSource(const TmaTensor& tensor, const Problem& problem, const Work& work)
      : rows(tensor, problem, work.example, u32(work.head) / problem.group, work.column_start,
             work.band.columns) {}

  DEVICE void look_up(int first_key) { first = first_key; }

  template <class Tile>
  DEVICE u32 load(Tile& tile, int, Mbarrier& barrier) const {
    if (elect_one()) rows.load(tile, first, barrier);
    return sizeof(tile);
  }

 private:
  const TmaRows rows;
  int first;
};
