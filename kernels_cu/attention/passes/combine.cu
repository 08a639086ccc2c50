// Finishes a forward pass whose keys were cut into pieces, by merging the parts that they left.
//
// A block takes 32 columns of one slab of a unit (split.cuh). Its warps share out the parts, merge
// their sums across one block barrier, and the first writes the results as any forward kernel does.
#include "attention/common/results.cuh"
#include "attention/common/split.cuh"
#include "ptx/grid.cuh"

struct Params {
  Problem problem;
  Split split;
  int slabs;  // of one head of one unit
  Results results;
};

constexpr int kColumns = 32, kValues = kColumns / 2, kWarps = kThreads / 32;
constexpr int kPartsAtOnce = 4;  // loads in flight

using Shared = WarpParts<1, kValues>;
static_assert(sizeof(Shared) <= kSharedBytes);

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention_combine(const __grid_constant__ Params params) {
  const Problem& problem = params.problem;
  const u32 column = blockIdx.x % (kValueDim / kColumns) * kColumns,
            slab = blockIdx.x / (kValueDim / kColumns);
  const u32 heads = problem.heads / rows_per_query(problem), plane = slab / params.slabs;
  follow_previous_kernel();
  const int unit = params.split.to_combine(plane / heads);
  if (unit < 0) return;
  Work work = params.split.work(problem, unit, plane % heads);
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
