// Cuts a batch's keys into pieces of about one size, from the lengths that the device holds.
//
// Algorithm. One block adds up the keys of all units (split.cuh), and then gives each its slots.
// Units of several pieces come first, so that the largest pieces start first and only the front
// needs scratch. A unit with no rows gets none. Spare slots come last, where they delay nothing. No
// result depends on which slots a unit gets.
//
// Barriers. One after clearing the counts, one after the sum, and one after each kind of unit.
#include "attention/common/split.cuh"
#include "ptx/grid.cuh"

struct Params {
  Problem problem;
  Split split;
  int units;
  // How many pieces the batch should make. There are that many more slots than units, and fewer
  // units than that are cut.
  int target;
};

struct Shared {
  u64 keys;
  int slots, cut;  // given out so far
};
static_assert(sizeof(Shared) <= kSharedBytes);

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention_balance(const __grid_constant__ Params params) {
  Shared& shared = shared_memory<Shared>();
  const Split& split = params.split;
  const auto look_up = [&](int unit) {
    const Work work = split.work(params.problem, unit, 0);
    const bool has_rows = unpack_row(params.problem, work.row).row < work.room;
    return has_rows ? keys_in_sight(params.problem, work) : -1;
  };
  if (threadIdx.x == 0) shared = {};
  follow_previous_kernel();
  __syncthreads();

  // Most batches have one unit for a thread at most, whose keys are then looked up only once.
  const int first_keys = threadIdx.x < params.units ? look_up(threadIdx.x) : 0;
  const auto keys_of = [&](int unit) { return unit < kThreads ? first_keys : look_up(unit); };
  u64 keys = 0;
  NO_UNROLL for (int unit = threadIdx.x; unit < params.units; unit += kThreads) {
    keys += max(keys_of(unit), 0);
  }
  UNROLL for (int step = 1; step < 32; step *= 2) keys += __shfl_xor_sync(kAllLanes, keys, step);
  if (lane_index() == 0) atomicAdd(&shared.keys, keys);
  __syncthreads();

  const u32 piece_keys = clamp<u64>(shared.keys / params.target + 1, split.piece_keys, 1 << 30);
  NO_UNROLL for (int whole = 0; whole < 2; ++whole) {
    NO_UNROLL for (int unit = threadIdx.x; unit < params.units; unit += kThreads) {
      const int own_keys = keys_of(unit), count = split.count(own_keys, piece_keys);
      if (own_keys < 0 || (count == 1) != whole) continue;
      const int first = atomicAdd(&shared.slots, count);
      split.pieces[unit] = {first, count};
      NO_UNROLL for (int slot = first; slot < first + count; ++slot) split.owners[slot] = unit;
      if (!whole) split.cut[atomicAdd(&shared.cut, 1)] = unit;
    }
    __syncthreads();
  }
  const auto mark_spare = [](int* list, int used, int size) {
    NO_UNROLL for (int i = used + threadIdx.x; i < size; i += kThreads) list[i] = -1;
  };
  mark_spare(split.owners, shared.slots, params.units + params.target);
  mark_spare(split.cut, shared.cut, params.target);
}
