// Holds the bounds of many masks to their values. Each thread takes a box, and visits every pair.
#include "attention/features/bounds.cuh"

constexpr int kMasks = PLANNED;

struct Params {
  Problem problem;
  RuleExtremes extremes;
  const int* boxes;  // head, q_pos, kv_pos, queries and keys
  int* wrong;        // for each mask, the pairs whose value or truth is out of bounds
  int* decided;      // and the boxes of several pairs that its bounds show or hide
};

namespace mods {
struct Masks : BoxScope {
  template <int kMask>
  DEVICE auto value() const;
  template <int kMask>
  DEVICE auto bounds() const;
};
#include "plan/masks"
}  // namespace mods

template <int kMask>
DEVICE void check(const Params& params, const Box& box) {
  const auto at = [&](Position corner) {
    return mods::Masks{{{params.problem, corner}, box, params.extremes}};
  };
  const auto bounds = at(box.corner).template bounds<kMask>();
  const intervals::Truth seen = truth(bounds);
  for (int pair = 0; pair < box.queries * box.keys; ++pair) {
    const auto x = at(box.corner.moved(pair / box.keys, pair % box.keys)).template value<kMask>();
    static_assert(kSameType<decltype(x), const decltype(bounds.low)>);
    bool inside = bounds.low <= x && x <= bounds.high;
    if constexpr (intervals::kFloating<decltype(bounds.low)>) {
      const intervals::Reals near = intervals::to_reals<true>(bounds);
      inside = x == x ? !(x < near.low || x > near.high) : !intervals::fits<double>(near);
    }
    if (!inside || (x ? !seen.high : seen.low)) atomicAdd(params.wrong + kMask, 1);
  }
  if (seen.low == seen.high && box.queries * box.keys > 1) atomicAdd(params.decided + kMask, 1);
  if constexpr (kMask + 1 < kMasks) check<kMask + 1>(params, box);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    probes_bounds(const __grid_constant__ Params params) {
  const int* own = params.boxes + 5 * (blockIdx.x * kThreads + threadIdx.x);
  check<0>(params, {{0, 0, own[0], 0, own[2], 0, 0, own[1]}, own[3], own[4]});
}
