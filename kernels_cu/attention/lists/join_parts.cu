// Puts together the parts that a gathered kernel has left (gathering.cuh), in the order of their
// keys.
//
// A warp takes 32 columns of a slab of 16 neighbouring queries, and writes what the other kernels
// of that pass would have. There are no barriers.
//
// Planner. cuflash/_attention/planning/gathering.py.
#include "attention/common/gradients.cuh"
#include "attention/common/results.cuh"
#include "attention/lists/gathering.cuh"

enum Joined { kOutput, kDq, kDeltaErrors };  // the last is for precision="high" (common/pass.cuh)

constexpr int kJoined = PLANNED;
constexpr int kWidth = PLANNED;  // of a part's row

struct Params {
  Problem problem;
  Gathering gathering;
  Parts parts;
  u32 warps;
  Results results;
  Tensor dq;
  int dq_columns;
  Workspace workspace;
};

constexpr int kColumns = 32, kValues = kColumns / 2, kStrips = kWidth / kColumns;
constexpr int kPartsAtOnce = kDoubles ? 2 : 4;  // loads in flight

extern "C" __global__ void __launch_bounds__(kThreads)
    attention_join_parts(const __grid_constant__ Params params) {
  const Problem& problem = params.problem;
  const Gathering& gathering = params.gathering;
  const u32 warp = blockIdx.x * (kThreads / 32) + threadIdx.x / 32;
  if (warp >= params.warps) return;
  const u32 column = warp % kStrips * kColumns, top = warp / kStrips * kSlabRows;
  const Unit unit = gathering.unit(problem, top / gathering.range_lines);
  const int line = top % gathering.range_lines;
  const Work work =
      work_of_line<kSlabRows, true>(problem, unit.example, unit.head, unit.first_line + line);
  const List* lists = list_of(problem.tile_lists, unit.example, unit.head, unit.first_line + line);
  const int counts[2] = {lists[slab_row(0)].count, lists[slab_row(1)].count};

  OnlineSoftmax softmax;
  Real sums[kValues] = {}, errors[2] = {};
  NO_UNROLL for (int first = 0; __any_sync(kAllLanes, first < max(counts[0], counts[1]));
                 first += kPartsAtOnce) {
    Part<kValues> parts[kPartsAtOnce];
    UNROLL for (int i = 0; i < 2 * kPartsAtOnce; ++i) {
      const int half = i % 2, choice = first + i / 2;
      const i64 at = unit.first_part + (line + slab_row(half)) * gathering.room + choice;
      const bool exists = choice < counts[half];
      const Two<Real> state =
          exists && kJoined != kDq ? params.parts.state(at) : Two<Real>{minus_infinity(), 0};
      parts[i / 2].states[half] = {state.x, state.y};
      load_fours(params.parts.row<kWidth>(at, column), parts[i / 2].values, half,
                 exists && kJoined != kDeltaErrors);
    }
    UNROLL for (const Part<kValues>& part : parts) {
      if constexpr (kJoined == kOutput) {
        part.add_to(softmax, sums, problem);
      } else {
        UNROLL for (int i = 0; i < kValues; ++i) sums[i] += part.values[i];
        UNROLL for (int half = 0; half < 2; ++half) errors[half] += part.states[half].total;
      }
    }
  }
  if constexpr (kJoined == kOutput) {
    params.results.store<Element>(sums, softmax, problem, work, 0, column);
  } else if constexpr (kJoined == kDq) {
    Tensor strip = params.dq;
    strip.data += column * sizeof(Element);
    scale_rows(sums, problem.scale, problem.scale);
    store_gradient(strip, params.dq_columns - int(column), sums, problem, work, 0);
  } else {
    store_delta_errors(errors, params.workspace, problem, work, 0);
  }
}
