// What the rungs of the ladder share: each block owns kTile x kTile of one example's result.
#pragma once
#include "matmul/problem.cuh"

constexpr int kTile = PLANNED;  // the rows, and the columns, of a block's tile

struct Params {
  Matrix a, b, out;
  Problem problem;
};

// A block's view of the matrices. Rows i and columns j count from the corner of its tile. Outside a
// matrix, reads give zero and writes do nothing.
class Block {
 public:
  const int depth;

  DEVICE explicit Block(const Params& params) : depth(params.problem.depth), params(params) {
    const Problem& problem = params.problem;
    const u32 down = (problem.rows - 1) / kTile + 1, across = (problem.columns - 1) / kTile + 1;
    const int example = blockIdx.x / across / down;
    const int row = blockIdx.x / across % down * kTile, column = blockIdx.x % across * kTile;
    rows = problem.rows - row;
    columns = problem.columns - column;
    a_corner = params.a.at<u8>(problem, example, row, 0);
    b_corner = params.b.at<u8>(problem, example, 0, column);
    out_corner = params.out.at<u8>(problem, example, row, column);
  }

  DEVICE bool holds(int i, int j) const { return i < rows && j < columns; }

  DEVICE Element a(int i, int k) const {
    return i < rows && k < depth ? at<Element>(a_corner, params.a, i, k) : Element{};
  }
  DEVICE Element b(int k, int j) const {
    return k < depth && j < columns ? at<Element>(b_corner, params.b, k, j) : Element{};
  }

  DEVICE void write(int i, int j, float sum) const {
    if (holds(i, j)) at<Result>(out_corner, params.out, i, j) = from_float<Result>(sum);
  }

 private:
  template <class T>
  static DEVICE T& at(u8* corner, const Matrix& matrix, int i, int j) {
    return *reinterpret_cast<T*>(corner + i * matrix.row + j * matrix.column);
  }

  const Params& params;
  int rows, columns;
  u8 *a_corner, *b_corner, *out_corner;
};
