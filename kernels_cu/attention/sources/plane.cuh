// How the portable attention kernels fetch their tiles.
#pragma once
#include "attention/common/problem.cuh"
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

// Afterwards every warp sees all that the block has started copying, and is done with what it read
// before.
DEVICE void finish_loads() {
  copy_async_commit();
  copy_async_wait<0>();
  __syncthreads();
}
