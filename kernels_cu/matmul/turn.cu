// Copies a matrix of bytes whose columns are contiguous into one whose rows are, since wgmma reads
// bytes only along the depth.
//
// A thread turns 16 x 16 bytes in its registers, and a block kTile x kTile. The target's rows are
// whole aligned vectors, padded with zeros. There is no shared memory and there are no barriers.
#include "matmul/problem.cuh"
#include "ptx/grid.cuh"

constexpr int kTile = PLANNED;  // the rows, and the columns, that a block takes

struct Params {
  Matrix source, target;
  Problem problem;  // their shape is rows x depth
};

constexpr int kSide = kVectorBytes, kAcross = kTile / kSide;
static_assert(kThreads == kAcross * kAcross);

// Byte i of each of four words.
DEVICE u32 bytes_at(int i, u32 a, u32 b, u32 c, u32 d) {
  const u32 pairs = i < 2 ? 0x5140 : 0x7362;
  return __byte_perm(__byte_perm(a, b, pairs), __byte_perm(c, d, pairs), i % 2 ? 0x7632 : 0x5410);
}

extern "C" __global__ void __launch_bounds__(kThreads)
    matmul_turn(const __grid_constant__ Params params) {
  const Problem& problem = params.problem;
  const u32 down = (problem.rows + kTile - 1) / kTile, along = (problem.depth + kTile - 1) / kTile;
  const int example = blockIdx.x / down / along;
  const int row = blockIdx.x % down * kTile + threadIdx.x % kAcross * kSide;
  const int column = blockIdx.x / down % along * kTile + threadIdx.x / kAcross * kSide;
  follow_previous_kernel();
  if (row >= problem.rows || column >= problem.depth) return;
  u32 words[4][kSide];
  UNROLL for (int j = 0; j < kSide; ++j) {
    const Row<u8> line = {params.source.at<u8>(problem, example, 0, column + j), params.source.row,
                          column + j < problem.depth ? problem.rows : 0};
    const uint4 vector = line.load(row, 0);
    words[0][j] = vector.x, words[1][j] = vector.y, words[2][j] = vector.z, words[3][j] = vector.w;
  }
  UNROLL for (int i = 0; i < kSide; ++i) {
    const u32* own = words[i / 4];
    const auto word = [&](int j) {
      return bytes_at(i % 4, own[j], own[j + 1], own[j + 2], own[j + 3]);
    };
    if (row + i < problem.rows)
      *params.target.at<uint4>(problem, example, row + i, column) = {word(0), word(4), word(8),
                                                                     word(12)};
  }
}
