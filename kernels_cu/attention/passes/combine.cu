// Finishes a forward pass whose keys were cut into pieces, by merging the parts that they left.
//
// A strip is 32 columns of one slab of a unit (split.cuh). A block's warps share out its parts,
// merge their sums across one block barrier, and the first writes the results as any forward kernel
// does. If there are more strips than blocks, it goes on to another after a second barrier.
#include "attention/common/results.cuh"
#include "attention/common/split.cuh"
#include "ptx/grid.cuh"

struct Params {
  Problem problem;
  Split split;
  int slabs;   // of one head of one unit
  u32 strips;  // in all, if every unit that may have several pieces does
  Results results;
};

constexpr int kColumns = 32, kValues = kColumns / 2, kWarps = kThreads / 32;
constexpr int kStrips = kValueDim / kColumns;  // of a slab
constexpr int kPartsAtOnce = 4;                // loads in flight

using Shared = WarpParts<1, kValues>;
static_assert(sizeof(Shared) <= kSharedBytes);

DEVICE u32 heads_of(const Problem& problem) { return problem.heads / rows_per_query(problem); }

// Negative from the first strip on that has nothing to merge.
DEVICE int unit_of(const Params& params, u32 strip) {
  const u32 plane = strip / kStrips / params.slabs;
  return strip < params.strips ? params.split.to_combine(plane / heads_of(params.problem)) : -1;
}

DEVICE void combine(const Params& params, int unit, u32 strip) {
  const Problem& problem = params.problem;
  const u32 column = strip % kStrips * kColumns, slab = strip / kStrips;
  Work work = params.split.work(problem, unit, slab / params.slabs % heads_of(problem));
  const Pieces pieces = params.split.of(problem, unit, work);
  if (pieces.count == 1) return;  // its only piece has written the results
  work.row += slab % params.slabs * kSlabRows;

  OnlineSoftmax softmax;
  Real o[kValues] = {};
  NO_UNROLL for (int first = threadIdx.x / 32; first < pieces.count;
                 first += kPartsAtOnce * kWarps) {
    Part<kValues> parts[kPartsAtOnce];
    UNROLL for (int i = 0; i < kPartsAtOnce; ++i) {
      const int piece = first + i * kWarps;
      params.results.partials.load(parts[i], problem, work, pieces.first_slot + piece, column,
                                   piece < pieces.count);
    }
    UNROLL for (int i = 0; i < kPartsAtOnce; ++i) parts[i].add_to(softmax, o, problem);
  }
  if (shared_memory<Shared>().merge(softmax, o, problem))
    params.results.store<Element>(o, softmax, problem, work, 0, column);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention_combine(const __grid_constant__ Params params) {
  u32 strip = blockIdx.x;
  int unit = unit_of(params, strip);  // balance.cu ended before the previous kernel let this start
  follow_previous_kernel();
  NO_UNROLL for (; unit >= 0; unit = unit_of(params, strip += gridDim.x)) {
    combine(params, unit, strip);
    __syncthreads();
  }
}
