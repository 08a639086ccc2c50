// The source for plain arrays, by cp.async.
//
// A walk (walk.cuh) says which tiles of keys a forward work visits, and a source says where their
// rows of K and V lie. For the tile whose first key is `first`, a source offers:
//
//   look_up(first)            finds the rows, if that takes a read of memory
//   load_keys(tile, first)    the block starts copying them
//   load_values(tile, first)  the same for V
//
// A Hopper source stands for K or V alone, and has this in place of the last two:
//
//   load(tile, columns, barrier)  a warp starts copying; returns the bytes that TMA will report
//
// A pipeline calls them in that order for one tile after another, and looks up as early as it can.
// Rows past the sequence's length read as zero.
#pragma once
#include "attention/common/work.cuh"
#include "portable/tile.cuh"

// One head of one sequence of an array, as far as its real rows and columns go.
struct Plane {
  const Tensor& tensor;
  int example, head, start, rows, columns;

  // The block starts copying the rows from `first` on.
  template <class Tile>
  DEVICE void load(Tile& tile, const Problem& problem, int first) const {
    const auto at = [&](int row) { return tensor.at<u8>(problem, example, head, start + row); };
    const u8* top = at(first);
    const auto source = [&](int row) {
      // Stepping from the top saves narrow heads 5%. Wide ones gain nothing, and spill on sm_100.
      return reinterpret_cast<const Element*>(kHeadDim <= 64 ? top + row * tensor.row
                                                             : at(first + row));
    };
    tile.load(source, rows - first, columns);
  }
};

class PlaneSource {
 public:
  DEVICE PlaneSource(const Tensor& k, const Tensor& v, const Problem& problem, const Work& work,
                     int key_head)
      : problem(problem),
        keys{k, work.example, key_head, work.column_start, work.band.columns, problem.head_dim},
        values{v, work.example, key_head, work.column_start, work.band.columns, problem.value_dim} {
  }

  DEVICE void look_up(int) {}

  template <class Tile>
  DEVICE void load_keys(Tile& tile, int first) const {
    keys.load(tile, problem, first);
  }

  template <class Tile>
  DEVICE void load_values(Tile& tile, int first) const {
    values.load(tile, problem, first);
  }

 private:
  const Problem& problem;
  const Plane keys, values;
};

// Afterwards every warp sees all that the block has started copying, and is done with what it read
// before.
DEVICE void finish_loads() {
  copy_async_commit();
  copy_async_wait<0>();
  __syncthreads();
}
