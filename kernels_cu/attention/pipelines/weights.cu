// The T x S weights themselves, on any GPU from Ampere on.
//
// Algorithm. A block takes one work: kTileQ queries of one head. It sweeps its tiles of kTileK keys
// twice, and each time hands S = Q K^T to the forward pass's online softmax. The first sweep finds
// each row's maximum and sum. In the second the maxima no longer move, so what the softmax leaves
// in S needs only the factor that would have normalised the output. The rest of the block's rows
// is zeros. So each weight is written once, and nothing else is.
//
// Tiles. Q and K are swizzled tiles in shared memory, one of each. A warp owns one slab of queries.
//
// Barriers. Two a step. The first hands over K, and the second frees it, so that the next K loads
// during the softmax and the stores.
//
// Words. A work is the tile of rows that a block keeps (work.cuh), and a visit is one of the tiles
// of columns that it sees (walk.cuh). A slab is 16 rows in a warp's registers (tile/fragment.cuh).
//
// Planner. cuflash/_attention/pipelines/weights.py.
#include "attention/common/query_tile.cuh"
#include "attention/common/schedule.cuh"
#include "attention/common/softmax.cuh"
#include "attention/sources/pages.cuh"
#include "attention/sources/plane.cuh"
#include "portable/product.cuh"

constexpr int kTileK = PLANNED;  // the keys in a tile

struct Params {
  Tensor q, weights;
  Cache k;
  PageTable pages;
  Problem problem;
  Schedule schedule;
};

struct Shared {
  KeptTile<kTileQ, kHeadDim> q;
  CacheTile<kTileK, kHeadDim> k[1];
};
static_assert(sizeof(Shared) <= kSharedBytes && kTileQ == kWarps * kSlabRows);

DEVICE int slab_offset() { return warp_index() * kSlabRows; }

// A row of the result. `row` counts from the sequence's start, and its columns do not.
DEVICE float* line_of(const Params& params, const Work& work, int row) {
  return params.weights.at<float>(params.problem, work.example, work.head, work.row_start + row);
}

// A warp writes zeros to its rows, on both sides of `columns`.
DEVICE void clear_around(Range columns, const Params& params, const Work& work) {
  const int top = work.row + slab_offset();
  NO_UNROLL for (int row = top; row < min(top + kSlabRows, work.room); ++row) {
    float* const line = line_of(params, work, row);
    for (int j = lane_index(); j < columns.begin; j += 32) line[j] = 0;
    for (int j = columns.end + lane_index(); j < params.problem.keys; j += 32) line[j] = 0;
  }
}

// Writes the first `columns` of one of a lane's rows, times `factor`. A hidden key gets 0 even if
// that is infinite or NaN. Rows have any length, so `line` may lie between two pairs.
DEVICE void store_weights(float* line, int columns, const Real (&s)[kTileK / 2], int half,
                          Real factor) {
  const bool aligned = reinterpret_cast<u64>(line) % sizeof(Two<float>) == 0;
  constexpr Real kUngain = kNeedsGain ? 1 / kPeak : 1;  // which `factor` has no range for
  const auto weight = [&](int i) { return float(s[i] == 0 ? 0 : s[i] * kUngain * factor); };
  UNROLL for (int i = 2 * half; i < kTileK / 2; i += 4) {
    const int column = slab_column(i);
    if (aligned && column + 1 < columns) {
      *reinterpret_cast<Two<float>*>(line + column) = {weight(i), weight(i + 1)};
    } else {
      if (column < columns) line[column] = weight(i);
      if (column + 1 < columns) line[column + 1] = weight(i + 1);
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention_weights(const __grid_constant__ Params params) {
  Shared& shared = shared_memory<Shared>();
  const Problem& problem = params.problem;
  const Work work = params.schedule.work<false, kTileQ>(problem, blockIdx.x);
  const BandTiles<kTileQ, kTileK> tiles(work);
  if (tiles.count == 0) return clear_around({0, 0}, params, work);

  // The source counts keys as the array does, and so from before a packed sequence's start.
  const int start = work.column_start;
  const Range seen = work.band.seen_by_any(work.row, kTileQ);
  CacheSource<kTileK> source(params.k, params.k, params.pages, problem, work,
                             {start + seen.begin, start + seen.end});
  const auto column_at = [&](int step) {
    return (tiles.first + (step < tiles.count ? step : step - tiles.count)) * kTileK;
  };
  const auto load_keys = [&](int step) {
    source.look_up(start + column_at(step));
    source.load_keys(shared.k, start + column_at(step));
  };
  load_keys(0);
  Plane{params.q, work.example, work.head, work.row_start, work.band.rows, problem.head_dim}.load(
      shared.q, problem, work.row);
  const int end = min((tiles.first + tiles.count) * kTileK, work.band.columns);
  clear_around({start + column_at(0), start + end}, params, work);

  OnlineSoftmax softmax;
  Real s[1][kTileK / 2], factors[2] = {};
  NO_UNROLL for (int step = 0; step < 2 * tiles.count; ++step) {
    finish_loads(shared.k[0]);
    multiply(s, shared.q.rows<kLeft>(slab_offset()), shared.k[0].rows<kRight>());
    __syncthreads();
    if (step + 1 < 2 * tiles.count) load_keys(step + 1);

    const int column = column_at(step);
    const Visit visit = {work.head, column, tiles.masked(column) | kSparse * Visit::kByRules};
    softmax.update(s[0], problem, Slab{work, visit, slab_offset()});
    UNROLL for (int half = 0; half < 2; ++half) {
      const int row = work.row + slab_offset() + slab_row(half);
      if (step == tiles.count - 1) {
        const Real sink = kSinks ? sink_logit(problem, work.example, work.head) : minus_infinity();
        factors[half] = softmax.finish(half, problem, sink).output_scale;
      } else if (step >= tiles.count && row < work.room) {
        store_weights(line_of(params, work, row) + start + column, end - column, s[0], half,
                      factors[half]);
      }
    }
  }
}
