// What one thread can tell of a rule over a box of any size, in a few steps. A box that both shows
// and hides is in doubt, and summarise.cu looks closer.
#pragma once
#include "attention/features/extremes.cuh"
#include "attention/features/visibility.cuh"

// Of the arrays that the rules read by position.
struct RuleExtremes {
  Extremes q_segments, kv_segments;
};

constexpr Coverage kInDoubt = {true, true};

template <class Rule>
DEVICE Coverage bound(const Rule&, const Box&, const RuleExtremes&) {
  return kInDoubt;
}

DEVICE Coverage bound(const BlockRule& rule, const Box& box, const RuleExtremes&) {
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

DEVICE Coverage bound(const SegmentRule& rule, const Box& box, const RuleExtremes& extremes) {
  const Problem& problem = rule.problem;
  const Position at = box.corner;
  const auto ids = [&](const Array& segments, const Extremes& own, int first, int count) {
    return own.between(at.example * own.by_example, first, first + count - 1,
                       [&](int i) { return problem.at<int>(segments, at.example, i); });
  };
  return rule.compare(ids(problem.q_segments, extremes.q_segments, at.query(), box.queries),
                      ids(problem.kv_segments, extremes.kv_segments, at.key(), box.keys));
}
