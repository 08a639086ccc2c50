// The rules that hide scores inside the band: block_mask, segment_ids, mask and mask_mod.
//
// A rule says whether it `allows` one position (or for segments, what must be equal there), and how
// much of a box of them it `covers`. summarise.cu asks the second for each tile that bounds.cuh
// leaves in doubt, so that kernels skip the empty tiles and ask the first only in the mixed ones.
// Under a block mask's indices, lists (common/tile_lists.cuh) do that, and only the first is asked.
#pragma once
#include "attention/common/tile_lists.cuh"
#include "attention/features/mods.cuh"

// Some queries by some keys, all real.
struct Box {
  Position corner;
  int queries, keys;
};

// Either may be set without cause, which only costs time.
struct Coverage {
  bool shows, hides;
};

// A warp asks `allows(i, j)` over a grid, until it has had both answers.
template <int kRowsAtOnce = 8, class Allows>
DEVICE Coverage survey(int rows, int columns, Allows allows) {
  Coverage found = {};
  for (int first = 0; first < rows && !(found.shows && found.hides); first += kRowsAtOnce) {
    for (int j = lane_index(); j < columns; j += 32) {
      UNROLL for (int i = first; i < first + kRowsAtOnce; ++i) {
        const bool allowed = allows(min(i, rows - 1), j);
        found.shows |= allowed, found.hides |= !allowed;
      }
    }
    found = {bool(__any_sync(kAllLanes, found.shows)), bool(__any_sync(kAllLanes, found.hides))};
  }
  return found;
}

struct BlockRule {
  const Problem& problem;

  DEVICE bool allows(const Position& at) const {
    return is_live(at, block(at.query(), 0), block(at.key(), 1));
  }

  DEVICE Coverage covers(const Box& box) const {
    const Position first = box.corner, last = first.moved(box.queries - 1, box.keys - 1);
    const int row = block(first.query(), 0), column = block(first.key(), 1);
    return survey(block(last.query(), 0) + 1 - row, block(last.key(), 1) + 1 - column,
                  [&](int i, int j) { return is_live(first, row + i, column + j); });
  }

  DEVICE int block(u32 index, int axis) const { return index / problem.block_size[axis]; }
  DEVICE bool is_live(const Position& at, int row, int column) const {
    return problem.at<u8>(problem.blocks, at.example, u32(at.head) / problem.block_group, row,
                          column);
  }
};

// A block mask's indices, sorted (planning/lists.py). Only tiles that cross a block's edge ask.
struct ChoiceRule {
  const Problem& problem;

  DEVICE bool allows(const Position& at) const {
    const int row = u32(at.query()) / problem.block_size[0],
              block = u32(at.key()) / problem.block_size[1];
    const int* chosen =
        &problem.at<int>(problem.choices, at.example, u32(at.head) / problem.block_group, row);
    const int found = lower_bound(chosen, problem.choice_count, block);
    return found < problem.choice_count && chosen[found] == block && block < problem.key_blocks;
  }
};

struct SegmentRule {
  const Problem& problem;

  // It allows the positions where these two are equal.
  DEVICE int of_query(const Position& at) const {
    return problem.at<int>(problem.q_segments, at.example, at.query());
  }
  DEVICE int of_key(const Position& at) const {
    return problem.at<int>(problem.kv_segments, at.example, at.key());
  }

  // A lane starts all its loads before it waits for one.
  DEVICE Coverage covers(const Box& box) const {
    Ids queries, keys;
    NO_UNROLL for (int first = 0; first < max(box.queries, box.keys); first += 128) {
      UNROLL for (int step = 0; step < 128; step += 32) {
        const int n = first + step + lane_index();
        const Position at = box.corner.moved(min(n, box.queries - 1), min(n, box.keys - 1));
        queries.take(of_query(at)), keys.take(of_key(at));
      }
    }
    return compare(queries.of_warp(), keys.of_warp());
  }

  template <class Interval>
  static DEVICE Coverage compare(Interval queries, Interval keys) {
    return {queries.low <= keys.high && keys.low <= queries.high,
            min(queries.low, keys.low) != max(queries.high, keys.high)};
  }

  struct Ids {
    int low = 2147483647, high = -2147483647 - 1;

    DEVICE void take(int id) { low = min(low, id), high = max(high, id); }

    DEVICE Ids of_warp() const {
      Ids all = *this;
      UNROLL for (int step = 1; step < 32; step *= 2) {
        all = {min(all.low, __shfl_xor_sync(kAllLanes, all.low, step)),
               max(all.high, __shfl_xor_sync(kAllLanes, all.high, step))};
      }
      return all;
    }
  };
};

struct MaskRule {
  const Problem& problem;

  DEVICE bool allows(const Position& at) const {
    return problem.at<u8>(problem.mask, at.example, at.head, at.query(), at.key());
  }

  DEVICE Coverage covers(const Box& box) const {
    const int distinct_rows = problem.mask.strides[1] ? box.queries : 1;
    constexpr int kLoadsInFlight = 16;
    return survey<kLoadsInFlight>(distinct_rows, box.keys,
                                  [&](int i, int j) { return allows(box.corner.moved(i, j)); });
  }
};

struct MaskModRule {
  const Problem& problem;

  DEVICE bool allows(const Position& at) const { return mods::Scope(problem, at).mask_mod(); }

  DEVICE Coverage covers(const Box& box) const {
    return survey(box.queries, box.keys,
                  [&](int i, int j) { return allows(box.corner.moved(i, j)); });
  }
};

// Calls `use` with each rule that the call has, cheapest first.
template <class Use>
DEVICE void for_each_rule(const Problem& problem, Use use) {
  if constexpr (kListed) {
    if (!kGathered && problem.choice_count >= 0) use(ChoiceRule{problem});
  } else if (problem.blocks.data) {
    use(BlockRule{problem});
  }
  if (problem.q_segments.data) use(SegmentRule{problem});
  if (problem.mask.data) use(MaskRule{problem});
  if constexpr (kMaskMod) use(MaskModRule{problem});
}
