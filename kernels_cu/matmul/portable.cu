// Matrix multiplication on mma.sync, for every supported GPU.
//
// Algorithm. A block takes one work of the Schedule: kTile x kTile of the result, over one split of
// the depth, kTileK at a time.
//
// Tiles. kStages pairs of swizzled tiles, each in its operand's own order in memory, are filled by
// cp.async. The warps stand in two columns, and keep their sums in registers.
//
// Barriers. One a step. It shows the step's tiles to all warps, and frees the stage of the step
// before, into which the loads of a later step then go.
//
// float32 comes as kParts bfloat16 parts. The tensor cores truncate as they add, so each step's
// products start from zero, and ordinary rounded additions gather them. So it is for FP8, which
// comes widened to float16.
//
// Words. A work is one tile of the result over one split of the depth (matmul/problem.cuh). A slab
// is 16 rows in a warp's registers (tile/fragment.cuh).
//
// Planner. cuflash/_matmul/portable.py.
#include "matmul/scales.cuh"
#include "matmul/slab.cuh"
#include "portable/product.cuh"
#include "ptx/grid.cuh"

constexpr int kTile = PLANNED;    // the rows, and the columns, of a block's tile
constexpr int kTileK = PLANNED;   // the depth of a step
constexpr int kStages = PLANNED;  // the tiles of a, and of b, in shared memory

struct Params {
  Matrix a, b, out;
  Problem problem;
  Schedule schedule;
  Scales scales;
};

constexpr int kWarpRows = kTile / (kWarps / 2), kWarpColumns = kTile / 2;
constexpr int kSlabs = kWarpRows / kSlabRows;
using Sums = float[kSlabs][kWarpColumns / 2];

// One operand's tiles in a stage: kTile rows of a, or columns of b.
template <Side kSide, bool kDepthContiguous>
struct Tiles {
  static constexpr int kColumns = kDepthContiguous ? kTileK : kTile;
  SharedTile<kDepthContiguous ? kTile : kTileK, kColumns> parts[kParts];

  // `matrix` is the operand as it is stored, and `width` its whole number of rows or columns.
  DEVICE void load(const Matrix& matrix, const Problem& problem, int example, int width,
                   int position, int depth) {
    const int row = kDepthContiguous ? position : depth,
              rows = kDepthContiguous ? width : problem.depth;
    const int column = kDepthContiguous ? depth : position,
              columns = kDepthContiguous ? problem.depth : width;
    UNROLL for (int part = 0; part < kParts; ++part) {
      const u8* corner = matrix.at<u8>(problem, example, row, column, part);
      const auto line = [&](int i) {
        return reinterpret_cast<const Element*>(corner + i * matrix.row);
      };
      parts[part].template load<kColumns>(line, rows - row, columns - column);
    }
  }

  DEVICE auto operand(int part, int first) const {
    if constexpr (kDepthContiguous)
      return parts[part].template rows<kSide>(first);
    else
      return parts[part].template columns<kSide>(first);
  }
};

struct Stage {
  Tiles<kLeft, kRowMajorA> a;
  Tiles<kRight, !kRowMajorB> b;
};

struct Shared {
  Stage stages[kStages];
};
static_assert(sizeof(Shared) <= kSharedBytes && kStages >= 2);

template <class A, class B>
DEVICE void add_product(Sums& sums, const A& a, const B& b) {
  UNROLL for (int depth = 0; depth < kTileK; depth += kStep) {
    Factor<kLeft> left[kSlabs];
    UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      left[slab] = read_factor<kLeft>(a, slab * kSlabRows, depth);
    }
    add_step(sums, left, b, depth);
  }
}

DEVICE void add_stage(Sums& sums, const Stage& stage, int row, int column) {
  if constexpr (kParts == 1 && !kScaled) {
    add_product(sums, stage.a.operand(0, row), stage.b.operand(0, column));
  } else {
    Sums products = {};
    for_part_products([&](int a, int b) {
      add_product(products, stage.a.operand(a, row), stage.b.operand(b, column));
    });
    UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      UNROLL for (int i = 0; i < kWarpColumns / 2; ++i) sums[slab][i] += products[slab][i];
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    matmul_portable(const __grid_constant__ Params params) {
  Shared& shared = shared_memory<Shared>();
  const Problem& problem = params.problem;
  const int steps = params.schedule.steps;
  const Work work = params.schedule.work(blockIdx.x);
  const auto start_loading = [&](int step) {
    if (step < steps) {
      Stage& stage = shared.stages[step % kStages];
      const int depth = (work.split * steps + step) * kTileK;
      stage.a.load(params.a, problem, work.example, problem.rows, work.row * kTile, depth);
      stage.b.load(params.b, problem, work.example, problem.columns, work.column * kTile, depth);
    }
    copy_async_commit();
  };

  const int row = warp_index() / 2 * kWarpRows, column = warp_index() % 2 * kWarpColumns;
  Sums sums = {};
  follow_previous_kernel();
  NO_UNROLL for (int step = 0; step < kStages - 1; ++step) start_loading(step);
  NO_UNROLL for (int step = 0; step < steps; ++step) {
    copy_async_wait<kStages - 2>();
    __syncthreads();
    start_loading(step + kStages - 1);
    add_stage(sums, shared.stages[step % kStages], row, column);
  }
  UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
    const int first = work.row * kTile + row + slab * kSlabRows;
    const int left = work.column * kTile + column;
    if constexpr (kScaled) {
      const SlabScales<kWarpColumns> scales(params.scales, problem, work.example, first, left);
      scales.apply(sums[slab], params.scales.number);
    }
    Slab<Result>::of(params.out, problem, work, first, left, kWarpColumns).store(sums[slab]);
  }
}
