// What one thread can tell of a rule over a box of any size, in a few steps. A box that both shows
// and hides is in doubt, and summarise.cu looks closer.
#pragma once
#include "attention/features/extremes.cuh"
#include "attention/features/visibility.cuh"

// Of the arrays that the rules read by position.
struct RuleExtremes {
  Extremes q_segments, kv_segments, mod_arguments[kModArguments];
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

namespace mods {

// The elements of an axis that a range of indices can reach, as `Indexable` takes them.
template <class Index>
DEVICE intervals::Interval<i64> reached(intervals::Interval<Index> index, i64 size) {
  using Promoted = decltype(index.low + 0);
  return {i64(clamp<Promoted>(index.low, 0, size - 1)),
          i64(clamp<Promoted>(index.high, 0, size - 1))};
}

template <class Index>
DEVICE intervals::Interval<i64> reached(np::FromEnd<intervals::Interval<Index>> from, i64 size) {
  const auto [low, high] = from.index;
  if (low >= 0) return reached(from.index, size);
  const intervals::Interval<i64> wrapped = {low + size, high + size}, all = {0, size};
  return reached(high < 0 ? wrapped : all, size);
}

// Bounds on the elements at ranges of indices. `row` numbers the indices before kAxis.
template <int kAxis, class Array, class Index, class... Rest>
DEVICE auto elements(const Array& array, const Extremes& extremes, i64 row, Index index,
                     Rest... rest) {
  const i64 size = array.array.sizes[kAxis];
  const intervals::Interval<i64> at = reached(index, size);
  if constexpr (sizeof...(Rest) == 0) {
    return extremes.between(row, at.low, at.high, [&](i64 i) { return array[i]; });
  } else {
    const auto under = [&](i64 i) {
      return elements<kAxis + 1>(array[i], extremes, row * size + i, rest...);
    };
    const auto all = intervals::anything<decltype(under(0).low)>();
    if (at.high - at.low >= Extremes::kFew) return all;
    decltype(under(0)) found = {all.high, all.low};
    NO_UNROLL for (i64 i = at.low; i <= at.high; ++i) found = join(found, under(i));
    return found;
  }
}

// The variables of a mask over a box. The plan supplies the included body (_mods/intervals.py).
// The leading underscores keep clear of the user's names.
struct BoxScope : Scope {
  const Box& _box;
  const RuleExtremes& _extremes;
  const intervals::Interval<int> _q_pos = {q_pos, q_pos + (_box.queries - 1)},
                                 _kv_pos = {kv_pos, kv_pos + (_box.keys - 1)};

  template <class Array, class... Index>
  DEVICE auto _element(const Array& array, Index... indices) const {
    const Extremes& own = _extremes.mod_arguments[&array.array - problem_.mod_arguments];
    return elements<0>(array, own, batch_index_ * own.by_example, indices...);
  }

  DEVICE auto mask_bounds() const {
#include "plan/mask_bounds"
  }
};

}  // namespace mods

DEVICE Coverage bound(const MaskModRule& rule, const Box& box, const RuleExtremes& extremes) {
  const auto seen = truth(mods::BoxScope{{rule.problem, box.corner}, box, extremes}.mask_bounds());
  return {seen.high, !seen.low};
}
