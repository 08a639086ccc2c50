// The forward pass for few queries, paged or not, on any GPU from Ampere on.
//
// Algorithm. Such a call waits on memory, so the aim is to read K and V once and keep many bytes
// on their way. The rows of a tile are the queries of all the heads that share a key head. A block
// takes kTileQ of those rows and one piece of the keys (split.cuh), and runs the online softmax
// over it. The only piece of a tile writes the results; others leave parts for combine.cu.
// Neighbouring blocks take the other key heads of the same keys, which lie beside them in memory.
//
// It passes over the tiles that rules hide from all its rows, if the plan gives it a map or lists.
// With kLongSums the softmax starts afresh every few thousand keys (Segments, in partials.cuh).
//
// Tiles. Q and kStages of K and V are swizzled tiles in shared memory. A warp owns one slab of
// rows. Warps with the same slab share out each tile's keys, and merge their sums at the end. Wide
// values take several warps across, which find the same scores and each sum some of the columns.
// With kValuesInKeys there are no tiles of V. With kFp8 the stages hold bytes (fp8_tile.cuh).
//
// Barriers. One a step, which hands over the oldest stage and frees the one before it. Two more
// surround the merge, which reuses the stages' memory. With kMostQueries it does not wait for the
// launch before it, which has only the long sequences' rows (planning/shares.py).
//
// Words. A work is the tile of rows that a block keeps (work.cuh), and a visit is the keys that a
// warp takes in one step. A slab is 16 rows in a warp's registers (tile/fragment.cuh). A unit is
// that tile over all key heads, and each of its pieces has a slot, for its part (split.cuh).
//
// Planner. cuflash/_attention/pipelines/decode.py.
#include "attention/common/results.cuh"
#include "attention/common/split.cuh"
#include "attention/sources/pages.cuh"
#include "portable/product.cuh"
#include "ptx/grid.cuh"

constexpr int kTileK = PLANNED;           // the keys in a tile
constexpr int kStages = PLANNED;          // the tiles of K, and of V, in shared memory
constexpr int kResident = PLANNED_OR(1);  // the blocks that a multiprocessor's registers must hold

constexpr int kWarpsAcross = PLANNED_OR(1);          // that share the columns of a slab's output
constexpr int kWarpColumns = PLANNED_OR(kValueDim);  // of each, in whole panels

struct Params {
  Tensor q;
  Cache k, v;
  PageTable pages;
  Problem problem;
  Split split;
  Results results;
};

constexpr int kSlabs = kTileQ / kSlabRows;
constexpr int kOwners = kSlabs * kWarpsAcross, kWarpKeys = kTileK / (kWarps / kOwners);
constexpr int kSegmentTiles = kSegmentKeys / kTileK;
// Between fresh starts. Each costs traffic, so they are rare unless the bits must be the segments'.
constexpr int kRunTiles = kBySegments ? kSegmentTiles : kRunColumns / kWarpKeys;
static_assert(!kBySegments || (kLongSums && kWarps == kOwners), "warps' parts would merge last");

// Each warp's keys are the rows of a tile of their own, so that they are a whole operand.
template <int kColumns>
using WarpTile = Either<kFp8, Fp8Tile<kWarpKeys, kColumns>, SharedTile<kWarpKeys, kColumns>>;
struct KeysAndValues {
  WarpTile<kHeadDim> k[kTileK / kWarpKeys];
  WarpTile<kValueDim> v[kTileK / kWarpKeys];
};
union KeysAsValues {
  WarpTile<kHeadDim> k[kTileK / kWarpKeys], v[kTileK / kWarpKeys];
};
using Stage = Either<kValuesInKeys, KeysAsValues, KeysAndValues>;

struct Shared {
  Either<kFp8, TileInFours<kTileQ, kHeadDim>, KeptTile<kTileQ, kHeadDim>> q;
  union {
    Stage stages[kStages];
    WarpParts<kOwners, kWarpColumns / 2> parts;
  };
  // Read from here once the loop starts, to spare registers.
  Work work;
  int slot;  // where the block leaves its part, or -1 if it writes the results
};
static_assert(sizeof(Shared) <= kSharedBytes);

DEVICE int slab_offset() { return warp_index() % kSlabs * kSlabRows; }

// Where two warps' columns overlap, both write the same bits.
DEVICE int first_column() {
  return min(warp_index() / kSlabs % kWarpsAcross * kWarpColumns, kValueDim - kWarpColumns);
}

// The tiles of one of a work's pieces.
DEVICE Range tiles_of(const Work& work, const LiveTiles<kTileK>& line, Range seen, int piece,
                      int pieces) {
  const Range all = seen.in_tiles(kTileK);
  if (!kBySegments || pieces == 1) return line.piece(all, piece, pieces);
  const int first = (segments_in_sight(work).begin + piece) * kSegmentTiles;
  return {max(all.begin, first), min(all.end, first + kSegmentTiles)};
}

DEVICE void load_queries(Shared& shared, const Params& params, const Work& work) {
  const Problem& problem = params.problem;
  const auto line = [&](int row) {
    const HeadAndRow own = unpack_row(problem, work.row + row);
    return params.q.at<Element>(problem, work.example, work.head + own.head,
                                work.row_start + own.row);
  };
  shared.q.load(line, work.band.rows * problem.group - work.row, problem.head_dim);
}

extern "C" __global__ void __launch_bounds__(kThreads, kResident)
    attention_decode(const __grid_constant__ Params params) {
  Shared& shared = shared_memory<Shared>();
  const Problem& problem = params.problem;
  const u32 key_heads = problem.heads / problem.group, slot = blockIdx.x / key_heads;
  // The short sequences need nothing of the kernel for the long ones, so they take the
  // multiprocessors that it leaves. One block waits for it, for the sake of later kernels.
  if (!kMostQueries || blockIdx.x == gridDim.x - 1) follow_previous_kernel();
  const int unit = params.split.owner(slot);
  if (unit < 0) return;
  const Work work = params.split.work(problem, unit, blockIdx.x % key_heads);
  const Pieces pieces = params.split.of(problem, unit, work);
  const int piece = slot - pieces.first_slot;
  if (piece >= pieces.count) return;

  const Range seen = columns_seen(problem, work, kTileQ);
  const LiveTiles<kTileK> line(problem, work);
  const Range tiles = tiles_of(work, line, seen, piece, pieces.count);
  CacheSource<kTileK> source(params.k, params.v, params.pages, problem, work, seen);
  const int first_tile = line.first_live(tiles.begin, tiles.end);
  // Without gaps a tile's number gives its stage, and the loop needs no other counter.
  u32 loaded = 0, used = 0;
  const auto stage_of = [&](int tile, u32& count) -> Stage& {
    return shared.stages[(kSparse ? count++ : u32(tile)) % kStages];
  };
  const auto look_up = [&](int tile) {
    if (tile < tiles.end) source.look_up(tile * kTileK);
  };
  // Returns the next tile to load.
  const auto load_stage = [&](int tile) {
    if (tile < tiles.end) {
      Stage& stage = stage_of(tile, loaded);
      source.load_keys(stage.k, tile * kTileK);
      if constexpr (!kValuesInKeys) source.load_values(stage.v, tile * kTileK);
    }
    const int next = line.first_live(tile + 1, tiles.end);
    look_up(next);
    copy_async_commit();
    return next;
  };
  if (threadIdx.x == 0) shared.work = work, shared.slot = pieces.count > 1 ? slot : -1;
  look_up(first_tile);
  load_queries(shared, params, work);
  int upcoming = first_tile;
  NO_UNROLL for (int ahead = 0; ahead < kStages - 1; ++ahead) upcoming = load_stage(upcoming);

  const int share = warp_index() / kOwners;
  OnlineSoftmax softmax;
  Real s[1][kWarpKeys / 2], o[1][kWarpColumns / 2];
  Segments<kWarpColumns / 2> segments;
  int ended = 0;  // segments
  clear(o);
  NO_UNROLL for (int tile = first_tile, next; tile < tiles.end; tile = next) {
    copy_async_wait<kStages - 2>();
    __syncthreads();
    upcoming = load_stage(kSparse ? upcoming : tile + kStages - 1);
    const Stage& stage = stage_of(tile, used);
    const Visit visit = {shared.work.head, tile * kTileK + share * kWarpKeys,
                         Visit::kByBand | Visit::kByRules};
    multiply(s, shared.q.rows<kLeft>(slab_offset()), stage.k[share].rows<kRight>());
    softmax.update(s[0], problem, Slab{shared.work, visit, slab_offset()}).apply(o[0]);
    accumulate<kWeightParts>(o, s, stage.v[share].columns<kRight>(first_column()));
    next = line.first_live(tile + 1, tiles.end);
    if (kLongSums && u32(tile ^ next) >= kRunTiles && next < tiles.end &&
        (kBySegments || is_long(shared.work)))
      segments.take(softmax, o[0], problem, ended++ == 0);
  }
  if (kLongSums && ended) segments.finish(softmax, o[0], problem);
  copy_async_wait<0>();
  __syncthreads();

  if (!shared.parts.merge(softmax, o[0], problem)) return;
  if constexpr (kFp8) put_in_order(o[0]);
  if (shared.slot < 0) {
    params.results.store<Element>(o[0], softmax, problem, shared.work, slab_offset(),
                                  first_column());
  } else {
    params.results.partials.store_states(softmax, problem, shared.work, slab_offset(), shared.slot);
    params.results.partials.store_values(o[0], problem, shared.work, slab_offset(), shared.slot,
                                         first_column());
  }
}
