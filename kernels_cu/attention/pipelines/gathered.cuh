// What gathered_forward.cu and gathered_backward.cu share.
#pragma once
#include "attention/lists/gathering.cuh"
#include "attention/pipelines/steps.cuh"

// A walk (common/walk.cuh) over the tiles that hold some columns. The band is asked in each.
struct StraightWalk {
  int remaining;
  Visit upcoming;

  DEVICE StraightWalk(int head, Range columns)
      : remaining(columns.begin < columns.end ? (columns.end - columns.begin - 1) / kColumns + 1
                                              : 0),
        upcoming{head, columns.begin, Visit::kByBand | kSparse * Visit::kByRules} {}

  DEVICE Visit next() {
    const Visit visit = upcoming;
    --remaining, upcoming.column += kColumns;
    return visit;
  }
};

// Over a chunk's span, less the tiles that lie before all that its sequence sees.
DEVICE StraightWalk walk_over_keys(const Gathered& own) {
  const Range seen = own.work.band.seen_by_any(0, own.work.band.rows);
  const int skipped = max(seen.begin - own.first_key, 0) / kColumns * kColumns;
  return {own.work.head, {own.first_key + skipped, seen.end}};
}

// The block starts copying the rows of the first `count` of some queries.
template <class Tile>
DEVICE void gather(Tile& tile, const Tensor& tensor, int width, const Problem& problem,
                   const Work& work, const int* queries, int count) {
  const u8* const top = tensor.at<u8>(problem, work.example, work.head, work.row_start);
  tile.load(
      [&](int row) { return reinterpret_cast<const Element*>(top + queries[row] * tensor.row); },
      count, width);
}
