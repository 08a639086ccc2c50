// Matrix multiplication on Hopper.
//
// Algorithm. Persistent clusters take works in the Schedule's order. Each block owns kTileM x
// kTileN of the result and steps through the depth, 128 bytes at a time. A finished tile is written
// during the next one's steps (matmul/late_writer.cuh or column_writer.cuh), so the tensor cores
// hardly pause between tiles.
//
// Edges. TMA fills in a row of zeros several times more slowly than it copies one. So a tile that
// would reach past the result moves back to end with it, and writes some of its neighbour's
// elements again, with the same bits.
//
// Tiles. A stage holds swizzled tiles of a and b, each in its own order in memory, since wgmma
// reads either. Each math warpgroup keeps the sums of 64 rows in registers. A cluster is
// kClusterM x kClusterN blocks, of which those that need the same tile each load a share for all.
//
// Barriers. One producer thread fills one ring. Since a block also writes into its neighbour's
// stages, a stage is free only when the math warps of the whole cluster have released it.
// A ColumnWriter also has a named barrier, for its warpgroup alone.
//
// float32 comes as kParts bfloat16 parts. The tensor cores truncate as they add, so each step's
// products start from zero, and ordinary rounded additions gather them.
//
// FP8 is summed likewise, for there the tensor cores keep only 13 bits. Sums and products of a wide
// tile would not both fit the registers, so its columns are multiplied in kPieces. One warpgroup
// adds a piece while another multiplies. Both operands' tiles must be contiguous along the depth.
//
// Words. A work is one tile of the result over one split of the depth, and a ticket is its number
// (matmul/problem.cuh). A slab is 16 rows in a warp's registers (tile/fragment.cuh).
//
// Planner. cuflash/_matmul/hopper.py and tiles.py.
#include "hopper/cluster.cuh"
#include "hopper/ring.cuh"
#include "hopper/roles.cuh"
#include "matmul/column_writer.cuh"
#include "matmul/late_writer.cuh"
#include "matmul/scales.cuh"
#include "ptx/grid.cuh"

constexpr int kTileM = PLANNED;        // the rows of a block's tile
constexpr int kTileN = PLANNED;        // and its columns
constexpr int kStages = PLANNED;       // the tiles of a, and of b, in shared memory
constexpr int kClusterM = PLANNED;     // a cluster's blocks down the result
constexpr bool kWritesLate = PLANNED;  // whether the registers have room for that
// With kScaled:
constexpr int kPieces = PLANNED_OR(1);       // of a tile's columns, multiplied one by one
constexpr int kWaitingRows = PLANNED_OR(0);  // of a finished slab, that wait in shared memory

// The map's axes are (contiguous, strided, plane), with a plane for each example and part.
struct TmaMatrix {
  TensorMap map;
  int origin, batch[kBatchAxes], part;  // in planes
  int read_once;   // and too large for L2, where it would only push out the rest
  int last_start;  // the row of a, or column of b, beyond which no tile starts
};

struct Params {
  TmaMatrix a, b;
  Matrix out;
  Problem problem;
  Schedule schedule;
  u32 loaded_bytes;  // of a stage; a short operand leaves junk, which reaches no stored result
  Scales scales;
};

constexpr int kMathGroups = kTileM / kGroupRows, kMathWarps = kMathGroups * kGroupWarps;
constexpr int kTileK = 128 / sizeof(Element), kInstructionK = 32 / sizeof(Element);
constexpr int kPieceN = kTileN / kPieces;
constexpr int kClusterN = kCluster / kClusterM;  // a cluster's blocks across the result
static_assert(kClusterM == 1 || kClusterN == 1, "a shared tile goes to the whole cluster");

// One operand's tiles in a stage: kWidth rows of a, or columns of b, which kSharers blocks need.
template <int kWidth, bool kDepthContiguous, int kSharers>
struct Side {
  static constexpr int kRows = kDepthContiguous ? kWidth : kTileK;
  using Tile = SharedTile<Element, (kRows + 15) / 16 * 16,
                          kDepthContiguous ? kTileK : (kWidth + 63) / 64 * 64>;
  Tile parts[kParts];

  DEVICE void load(const TmaMatrix& matrix, int plane, int position, int depth, Mbarrier& barrier) {
    const int share = kSharers > 1 ? cluster_rank() * (kRows / kSharers) : 0;
    const int x = kDepthContiguous ? depth : position,
              y = (kDepthContiguous ? position : depth) + share;
    UNROLL for (int part = 0; part < kParts; ++part, plane += matrix.part) {
      UNROLL for (int column = 0; column < Tile::kColumns; column += Tile::kPanelColumns) {
        u8* target = parts[part].bytes + Tile::offset(share, column);
        if constexpr (kSharers > 1)
          tma_multicast(target, matrix.map, barrier, (1 << kSharers) - 1, x + column, y, plane);
        else if (matrix.read_once)
          tma_load_once(target, matrix.map, barrier, x + column, y, plane);
        else
          tma_load(target, matrix.map, barrier, x + column, y, plane);
      }
    }
  }

  DEVICE Operand<Tile, !kDepthContiguous> operand(int part, int first) const {
    if constexpr (kDepthContiguous)
      return without_rank(parts[part].rows(first));
    else
      return without_rank(parts[part].columns(first));
  }
};

struct Stage {
  Side<kTileM, kRowMajorA, kClusterN> a;
  Side<kTileN, !kRowMajorB, kClusterM> b;
};

using Writer =
    Either<kRowMajorOut, LateWriter<Result, kTileN, kWaitingRows>, ColumnWriter<Result, kTileN>>;

struct Shared {
  Stage stages[kStages];
  Writer::Buffer buffers[kMathWarps / Writer::kWarps];
  Ring<kStages> ring;
};
static_assert(sizeof(Shared) <= kSharedBytes);

// Calls visit(ticket) for each of this cluster's works.
template <class Visit>
DEVICE void for_tickets(const Schedule& schedule, Visit visit) {
  for (u32 ticket = blockIdx.x / kCluster; ticket < u32(schedule.works);
       ticket += gridDim.x / kCluster)
    visit(ticket);
}

DEVICE int first_row(const Params& params, const Work& work) {
  return min((work.row * kClusterM + cluster_rank() % kClusterM) * kTileM, params.a.last_start);
}
DEVICE int first_column(const Params& params, const Work& work) {
  return min((work.column * kClusterN + cluster_rank() % kClusterN) * kTileN, params.b.last_start);
}

DEVICE void produce(const Params& params, Shared& shared) {
  const Schedule& schedule = params.schedule;
  Cursor<kStages> at;
  for_tickets(schedule, [&](u32 ticket) {
    const Work work = schedule.work(ticket);
    const int a_plane = params.a.origin + params.problem.batch_offset(work.example, params.a.batch);
    const int b_plane = params.b.origin + params.problem.batch_offset(work.example, params.b.batch);
    NO_UNROLL for (int step = 0; step < schedule.steps; ++step) {
      const int depth = (work.split * schedule.steps + step) * kTileK;
      Stage& stage = shared.stages[shared.ring.claim(at)];
      Mbarrier& barrier = shared.ring.publish(at, params.loaded_bytes);
      stage.a.load(params.a, a_plane, first_row(params, work), depth, barrier);
      stage.b.load(params.b, b_plane, first_column(params, work), depth, barrier);
    }
  });
  // The block must outlive its neighbour's last releases.
  if constexpr (kCluster > 1) {
    for (int stage = 0; stage < kStages; ++stage, at.advance()) shared.ring.claim(at);
  }
}

class MathGroup {
 public:
  DEVICE MathGroup(const Params& params, Shared& shared, int group)
      : params(params),
        shared(shared),
        group(group),
        warp(warp_uniform(threadIdx.x / 32 - kGroupWarps)),
        writer(shared.buffers[warp / Writer::kWarps]) {}

  DEVICE void run() {
    for_tickets(params.schedule, [&](u32 ticket) {
      if constexpr (kScaled)
        multiply_scaled(ticket);
      else if constexpr (kParts == 1)
        multiply(ticket, products);
      else
        multiply_parts(ticket, products);
    });
    if constexpr (kWritesLate) writer.flush();
  }

 private:
  // This and the next are templates so that a kernel with several pieces does not compile them.
  // A step's products start before the previous step's have finished.
  template <int kValues>
  DEVICE void multiply(u32 ticket, float (&products)[kValues]) {
    start_step(false);
    NO_UNROLL for (int step = 1; step < params.schedule.steps; ++step) {
      start_step(true);
      wgmma_wait<1>();
      release();
      if constexpr (kWritesLate) writer.write_some();
    }
    if constexpr (kWritesLate) writer.flush();
    const Slab<Result> target = slab(ticket);
    finish_products<0>(products);
    release();
    writer.take(target, products);
    if constexpr (!kWritesLate) writer.flush();
  }

  // One warpgroup adds while the other multiplies.
  template <int kValues>
  DEVICE void multiply_parts(u32 ticket, float (&products)[kValues]) {
    float sums[kTileN / 2] = {};
    NO_UNROLL for (int step = 0; step < params.schedule.steps; ++step) {
      start_step(false);
      writer.write_some();
      finish_products<0>(products);
      release();
      UNROLL for (int i = 0; i < kValues; ++i) sums[i] += products[i];
    }
    writer.flush();
    writer.take(slab(ticket), sums);
  }

  // The same, a piece at a time. The scales arrive meanwhile.
  DEVICE void multiply_scaled(u32 ticket) {
    const Work work = params.schedule.work(ticket);
    const SlabScales<kTileN> scales(params.scales, params.problem, work.example,
                                    first_row(params, work) + warp * kSlabRows,
                                    first_column(params, work));
    const Slab<Result> target = slab(ticket);
    float sums[kTileN / 2] = {};
    NO_UNROLL for (int step = 0; step < params.schedule.steps; ++step) {
      const Stage& stage = next_stage();
      UNROLL for (int column = 0; column < kTileN; column += kPieceN) {
        start_products(stage, column, false);
        if (column == 0) writer.write_some();
        finish_products<0>(products);
        if (column + kPieceN == kTileN) release();
        UNROLL for (int i = 0; i < kPieceN / 2; ++i) pin(sums[column / 2 + i] += products[i]);
      }
    }
    writer.flush();
    scales.apply(sums, params.scales.number);
    writer.take(target, sums);
  }

  DEVICE const Stage& next_stage() {
    const Stage& stage = shared.stages[shared.ring.acquire(started)];
    started.advance();
    return stage;
  }

  DEVICE void start_step(bool accumulate) { start_products(next_stage(), 0, accumulate); }

  DEVICE void start_products(const Stage& stage, int column, bool accumulate) {
    wgmma_fence();
    for_part_products([&](int a_part, int b_part) {
      const auto a = stage.a.operand(a_part, group * kGroupRows);
      const auto b = stage.b.operand(b_part, column);
      UNROLL for (int k = 0; k < kTileK; k += kInstructionK, accumulate = true) {
        Wgmma<Element, kPieceN>::from_shared<!kRowMajorA, kRowMajorB>(products, a.descriptor(k),
                                                                      b.descriptor(k), accumulate);
      }
    });
    wgmma_commit();
  }

  DEVICE void release() {
    if constexpr (kCluster == 1) {
      shared.ring.release(finished);
    } else {
      __syncwarp();
      if (lane_index() < kCluster)
        mbarrier_arrive_at(shared.ring.empty[finished.stage()], lane_index());
      finished.advance();
    }
  }

  DEVICE Slab<Result> slab(u32 ticket) const {
    const Work work = params.schedule.work(ticket);
    constexpr int kRows = Writer::kWarps * kSlabRows;
    const int row = first_row(params, work) + warp / Writer::kWarps * kRows;
    return Slab<Result>::of(params.out, params.problem, work, row, first_column(params, work),
                            kTileN, kRows);
  }

  const Params& params;
  Shared& shared;
  const int group, warp;
  Writer writer;
  Cursor<kStages> started, finished;
  float products[kPieceN / 2];
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    matmul_hopper(const __grid_constant__ Params params) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    shared.ring.init(1, kCluster * kMathWarps);
    fence_async_proxy();
  }
  __syncthreads();
  if constexpr (kCluster > 1) cluster_share_mbarriers();
  follow_previous_kernel();
  // A block has at least two math warpgroups, of which a tile of 64 rows leaves one idle.
  const auto compute = [&](int group) {
    if (kMathGroups > 1 || group == 0) MathGroup(params, shared, group).run();
  };
  constexpr int kProducerRegisters = kMathGroups == 3 ? 32 : kScaled ? 24 : 40;
  specialise<kThreads / kGroupThreads - 1, kProducerRegisters>([&] { produce(params, shared); },
                                                               compute);
}
