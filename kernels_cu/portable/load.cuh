// How the portable attention kernels fetch their tiles.
#pragma once
#include "attention/problem.cuh"
#include "portable/tile.cuh"

// One head of one sequence of an array, as far as its real rows and columns go.
struct Plane {
  const Tensor& tensor;
  int example, head, start, rows, columns;

  // The block starts copying the rows from `first` on.
  template <class Tile>
  DEVICE void load(Tile& tile, const Problem& problem, int first) const {
    const u8* top = tensor.at<u8>(problem, example, head, start + first);
    tile.load([&](int row) { return reinterpret_cast<const Element*>(top + row * tensor.row); },
              rows - first, columns);
  }
};

// Afterwards every warp sees all that the block has started copying, and is done with what it read
// before.
DEVICE void finish_loads() {
  copy_async_commit();
  copy_async_wait<0>();
  __syncthreads();
}
