// How many pieces the keys are cut into, and which slots (see partials.cuh) the pieces have.
//
// A unit is the queries whose keys are cut alike, over all heads. With kPacksHeads it is one tile
// of kTileQ rows, and otherwise a whole example.
#pragma once
#include "attention/common/query_tile.cuh"
#include "attention/common/work.cuh"

// A segment is so many keys from a multiple of that on (see Segments in partials.cuh).
constexpr int kSegmentKeys = 2048;
constexpr bool kBySegments = PLANNED_OR(false);  // a unit has one piece, or one for each segment

struct Pieces {
  int first_slot, count;
};

// How many keys any query of the work's sequence sees, or 0 if the work has no real row.
DEVICE int keys_in_sight(const Problem& problem, const Work& work) {
  const Range seen = work.band.seen_by_any(0, work.band.rows);
  return unpack_row(problem, work.row).row < work.band.rows ? max(seen.end - seen.begin, 0) : 0;
}

DEVICE Range segments_in_sight(const Work& work) {
  return work.band.seen_by_any(0, work.band.rows).in_tiles(kSegmentKeys);
}

struct Split {
  Pieces* pieces;  // of each unit, from balance.cu; if null, each has `most` slots
  int* owners;     // with `pieces`: the unit of each slot, and then -1
  int* cut;        // with `pieces`: the units that have several, and then -1
  u32 units_per_example;
  int most;
  int piece_keys;  // a unit gets a piece for every so many keys; if 0, it gets `most`

  DEVICE int owner(int slot) const { return pieces ? owners[slot] : slot / most; }

  // It reads past L1, so that it may come before follow_previous_kernel.
  DEVICE int to_combine(int index) const {
    return pieces ? static_cast<const volatile int*>(cut)[index] : index;
  }

  // The unit's first rows. With kPacksHeads, `head` is a key head.
  DEVICE Work work(const Problem& problem, int unit, int head) const {
    return Work::of<false, kTileQ>(problem, unit / units_per_example,
                                   head * rows_per_query(problem), unit % units_per_example);
  }

  DEVICE int count(int keys, u32 keys_per_piece) const {
    return keys_per_piece ? clamp<int>((keys + keys_per_piece - 1) / keys_per_piece, 1, most)
                          : most;
  }

  DEVICE Pieces of(const Problem& problem, int unit, const Work& work) const {
    if constexpr (kBySegments) {
      const Range segments = segments_in_sight(work);
      const int count = keys_in_sight(problem, work) ? segments.end - segments.begin : 1;
      return {unit * most, min(count, most)};
    }
    return pieces ? pieces[unit]
                  : Pieces{unit * most, count(keys_in_sight(problem, work), piece_keys)};
  }
};
