// What the matmul kernels share: the sizes, strided matrices, and the order of the tiles.
#pragma once
#include "tile/element.cuh"
#include "tile/vector.cuh"

using Result = PLANNED;                    // the type that it writes: float for a split's sums
constexpr int kBatchAxes = PLANNED_OR(1);  // once those that the strides allow are merged
// The ladder does without these.
constexpr int kParts = PLANNED_OR(1);            // the Elements that add up to a value (split.cu)
constexpr bool kRowMajorA = PLANNED_OR(false);   // whether a's rows are contiguous, or its columns
constexpr bool kRowMajorB = PLANNED_OR(false);   // the same for b
constexpr bool kRowMajorOut = PLANNED_OR(true);  // and for the result

// Each example is out = a b, with a of rows x depth and b of depth x columns.
struct Problem {
  int batch_shape[kBatchAxes];
  int rows, columns, depth;

  template <class Stride>
  DEVICE Stride batch_offset(u32 example, const Stride (&strides)[kBatchAxes]) const {
    Stride offset = 0;
    UNROLL for (int axis = kBatchAxes - 1; axis > 0; --axis) {
      offset += Stride(example % batch_shape[axis]) * strides[axis];
      example /= batch_shape[axis];
    }
    return offset + Stride(example) * strides[0];
  }
};

struct Matrix {
  u8* data;
  i64 batch[kBatchAxes], row, column;  // strides in bytes
  i64 layer;                           // to an operand's next part, or to the next split's sums

  template <class T>
  DEVICE T* at(const Problem& problem, int example, int i, int j, int layer_index = 0) const {
    return reinterpret_cast<T*>(data + problem.batch_offset(example, batch) + i * row + j * column +
                                layer_index * layer);
  }
};

// One tile of the result, summed over one split of the depth. Rows and columns count tiles.
struct Work {
  int example, split, row, column;
};

// Tickets number the works. Tiles go column by column through a band of rows, and back through the
// next band, so that the blocks that run together read few strips of a and b, and find them in L2.
struct Schedule {
  int works;
  int row_tiles, column_tiles, band;
  int splits, steps;  // each split takes `steps` tiles of the depth; past its end they are zero

  DEVICE Work work(u32 ticket) const {
    const u32 tiles = row_tiles * column_tiles, tile = ticket % tiles, layer = ticket / tiles;
    const u32 per_band = band * column_tiles, index = tile / per_band, within = tile % per_band;
    const u32 height = min(band, row_tiles - int(index) * band), column = within / height;
    return {int(layer / splits), int(layer % splits), int(index * band + within % height),
            int(index % 2 ? column_tiles - 1 - column : column)};
  }
};

// Calls multiply(part of a, part of b) for the products that matter, smallest first: one for
// 16-bit operands, and three or six for float32 in two or three parts (matmul/split.cu).
template <class Multiply>
DEVICE void for_part_products(Multiply multiply) {
  UNROLL for (int order = kParts - 1; order >= 0; --order) {
    UNROLL for (int a = 0; a <= order; ++a) multiply(a, order - a);
  }
}
