// What one thread can tell of a rule over a box of any size, in a few steps. A box that both shows
// and hides is in doubt, and summarise.cu looks closer.
#pragma once
#include "attention/features/visibility.cuh"

constexpr Coverage kInDoubt = {true, true};

template <class Rule>
DEVICE Coverage bound(const Rule&, const Box&) {
  return kInDoubt;
}

DEVICE Coverage bound(const BlockRule& rule, const Box& box) {
  constexpr int kMostBlocks = 16;
  const Position first = box.corner, last = first.moved(box.queries - 1, box.keys - 1);
  const Range rows = {rule.block(first.query(), 0), rule.block(last.query(), 0) + 1},
              columns = {rule.block(first.key(), 1), rule.block(last.key(), 1) + 1};
  if ((rows.end - rows.begin) * (columns.end - columns.begin) > kMostBlocks) return kInDoubt;
  Coverage found = {};
  NO_UNROLL for (int row = rows.begin; row < rows.end; ++row) {
    NO_UNROLL for (int column = columns.begin; column < columns.end; ++column) {
      const bool live = rule.is_live(first, row, column);
      found.shows |= live, found.hides |= !live;
    }
  }
  return found;
}
