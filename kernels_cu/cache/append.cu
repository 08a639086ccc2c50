// Writes new rows of K and V into their caches, so that each sequence ends at its kv length.
//
// Algorithm. The new rows take the place of the queries in the Problem of the attention call that
// follows, so sequence.cuh says which sequence owns each. Where attention clamps a length or a page
// id, this kernel drops the row instead, for a clamped write would land on another token.
//
// Tiles. A thread takes the same 16 bytes of one head of one row, in both caches. It starts its
// loads and then finds their place. Into FP8 it rounds each value over its scale. There is no
// shared memory and there are no barriers.
//
// Planner. cuflash/_cache/append.py.
#include "attention/common/sequence.cuh"
#include "ptx/grid.cuh"
#include "tile/rounding.cuh"

using Word = PLANNED;               // an unsigned integer as wide as a new element
constexpr bool kAligned = PLANNED;  // whether all rows are made of whole aligned vectors

using CacheWord = Either<kFp8, u8, Word>;

// The keys, or the values. The latter have no columns if they are not given.
struct Side {
  Tensor fresh, cache;
  i64 fresh_step, cache_step, page_step;  // bytes from column to column, and from page to page
  i64 columns;
  Array scales;  // of each head, or else...
  float scale;   // ...of all
};

struct Params {
  Side sides[2];
  Array page_table;  // (pages), or with kPackedPages (sequence, pages)
  u32 page_size, pool_pages;
  u32 pieces, threads;  // of one head of a row, and in all
  Problem problem;
};

struct Place {
  bool exists;
  int page, row;
};

DEVICE Place place_of(const Params& params, int example, int row) {
  const Problem& problem = params.problem;
  const Sequence sequence = Sequence::of<false>(problem, example, row, 1, 0);
  const int from_end = sequence.queries.start + sequence.queries.length - row;
  if (from_end <= 0) return {};  // padding
  const int number = max(sequence.number, 0);
  const i64 key = i64(problem.at<int>(problem.kv_lengths, example, number)) - from_end;
  if (key < 0 || key >= sequence.keys.length) return {};  // that length is the clamped one
  if (!params.page_size) return {true, 0, sequence.keys.start + int(key)};
  const int entry = u32(key) / params.page_size;
  const int page = kPackedPages ? problem.at<int>(params.page_table, example, number, entry)
                                : problem.at<int>(params.page_table, example, entry);
  return {u32(page) < params.pool_pages, page, int(u32(key) % params.page_size)};
}

extern "C" __global__ void __launch_bounds__(kThreads)
    cache_append(const __grid_constant__ Params params) {
  const Problem& problem = params.problem;
  const u32 thread = blockIdx.x * kThreads + threadIdx.x;
  const u32 line = thread / params.pieces, token = line / problem.heads;
  const int head = line % problem.heads;
  const int row = token % problem.queries, example = token / problem.queries;
  const i64 first = i64(thread % params.pieces) * Row<CacheWord>::kRun;
  follow_previous_kernel();
  if (thread >= params.threads) return;

  uint4 vectors[2];
  UNROLL for (int i = 0; i < 2; ++i) {
    const Side& side = params.sides[i];
    u8* const start = side.fresh.at<u8>(problem, example, head, row);
    const Row<Word> fresh = {start, side.fresh_step, side.columns};
    if constexpr (kSameType<Word, CacheWord>) {
      vectors[i] = fresh.load<kAligned>(first, 0);
    } else {
      const float scale =
          side.scales.data ? problem.at<float>(side.scales, example, head) : side.scale;
      float values[kRun];
      load_run<Element, kAligned>(values, fresh, first);
      vectors[i] = round_run(values, [&](int) { return scale; });
    }
  }
  const Place place = place_of(params, example, row);
  if (!place.exists) return;
  UNROLL for (int i = 0; i < 2; ++i) {
    const Side& side = params.sides[i];
    u8* const start =
        side.cache.at<u8>(problem, example, head, place.row) + place.page * side.page_step;
    Row<CacheWord>{start, side.cache_step, side.columns}.store<kAligned>(first, vectors[i]);
  }
}
