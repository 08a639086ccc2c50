// Where a sequence lies in the arrays, and how much of it is real: lengths, q_offset and packing.
//
// An example is one sequence, or with `cu_seqlens` several. The rows before the first offset and
// after the last are then two more, with nothing real in them, so that every row has an owner.
// Negative offsets at the end mark unused sequences, the first of which owns the remaining rows.
// With kPackedPages only the queries are packed, for each sequence's keys lie in pages of its own.
// A call with pages may give its long and its short sequences to different kernels, and to each of
// those the other's have no rows at all.
// All index data is clamped here, so no value can lead outside an array.
#pragma once
#include "attention/common/band.cuh"
#include "attention/common/problem.cuh"

// Where a packing's offset falls in a span.
struct Cut {
  int row;
  bool unused;  // whether the sequence that ends here is
};

// A sequence's queries or its keys: `room` rows from `start` on, the first `length` of them real.
struct Span {
  int start, room, length;

  DEVICE Cut cut(const Problem& problem, const Array& starts, int example, int number) const {
    const int offset = problem.at<int>(starts, example, number);
    const bool unused = (offset & problem.at<int>(starts, example, problem.packed_sequences)) < 0;
    return {unused ? start + room : clamp(offset, start, start + room), unused};
  }

  DEVICE Span before(Cut cut) const {
    return {start, cut.row - start, cut.unused ? 0 : cut.row - start};
  }

  DEVICE Span after(Cut cut) const {
    const int rest = start + room - cut.row;
    return {cut.row, rest, min(length, rest)};
  }
};

// Kernels that pack heads meet packed sequences only through a page table.
DEVICE bool is_packed(const Problem& problem) {
  return kPacksHeads ? kPackedPages : kRagged && problem.q_starts.data;
}

// Tiles and scratch slabs are numbered across a packed example with no prefix sum: a sequence's
// first is start / unit + gap * (sequences before it), which leaves each enough.
// Sequences of half a tile or more need no gap if each half has a slot, so short ones take none.
DEVICE int first_slot(int start, int number, int unit, int gap) {
  if constexpr (kFewestQueries) return start / (unit / 2);
  return start / unit + (number + 1) * gap;
}

// A query's rows in a tile: with kPacksHeads, one for each head of a group.
DEVICE int rows_per_query(const Problem& problem) { return kPacksHeads ? problem.group : 1; }

struct Sequence {
  int number;  // -1 unless the example is packed
  Span queries, keys;
  int q_offset;

  // The one that owns `slot`, where slots count its queries, or its keys with kKeyRows.
  template <bool kKeyRows>
  static DEVICE Sequence of(const Problem& problem, int example, int slot, int unit, int gap) {
    Sequence found = {-1,
                      {0, problem.queries, problem.queries},
                      {0, problem.keys, problem.keys},
                      problem.q_offset};
    if constexpr (kRagged) {
      if (is_packed(problem)) found.search<kKeyRows>(problem, example, slot, unit, gap);
      found.read_index_data(problem, example);
      const int length = found.queries.length;
      if ((kFewestQueries && length < kFewestQueries) || (kMostQueries && length > kMostQueries))
        found.queries.room = found.queries.length = 0;
    }
    return found;
  }

  // The sides of a window on the device may be negative. If they cross, the band lies past the
  // keys.
  DEVICE Band band(const Problem& problem, int example) const {
    const auto limit = [&](i64 diagonal) {
      return int(clamp<i64>(diagonal, -queries.length, keys.length));
    };
    int left = problem.left, right = problem.right;
    if constexpr (kDeviceWindow) {
      left = min(left, problem.at<int>(problem.window, example, 0));
      right = min(right, problem.at<int>(problem.window, example, 1));
      if (i64(left) + right < 0) return {queries.length, keys.length, keys.length, keys.length};
    }
    return {queries.length, keys.length, limit(i64(q_offset) - left), limit(i64(q_offset) + right)};
  }

 private:
  // Bisects the offsets. Each cuts only the rows that the earlier ones have left, so sequences
  // never overlap, even where the offsets decrease.
  template <bool kKeyRows>
  DEVICE void search(const Problem& problem, int example, int slot, int unit, int gap) {
    for (int end = problem.packed_sequences + 1; end - number > 1;) {
      const int middle = (number + end) / 2;
      const Cut q = queries.cut(problem, problem.q_starts, example, middle);
      const Cut kv = kPackedPages ? Cut{} : keys.cut(problem, problem.kv_starts, example, middle);
      const int start = (kKeyRows ? kv.row : q.row) * rows_per_query(problem);
      const bool later = first_slot(start, middle, unit, gap) <= slot;
      number = later ? middle : number, end = later ? end : middle;
      queries = later ? queries.after(q) : queries.before(q);
      if constexpr (!kPackedPages) keys = later ? keys.after(kv) : keys.before(kv);
    }
  }

  DEVICE void read_index_data(const Problem& problem, int example) {
    const bool padding = is_packed(problem) && (number < 0 || number == problem.packed_sequences);
    const auto read = [&](const Array& array, int otherwise) {
      return padding ? 0 : array.data ? problem.at<int>(array, example, max(number, 0)) : otherwise;
    };
    queries.length = clamp(read(problem.q_lengths, queries.length), 0, queries.length);
    keys.length = clamp(read(problem.kv_lengths, keys.length), 0, keys.length);
    constexpr int kFarthest = (1 << 30) - 1;
    const bool aligns_ends =
        problem.aligns_ends && !(problem.pads_alike && queries.room == keys.room);
    q_offset = clamp(read(problem.q_offsets, aligns_ends ? keys.length - queries.length : q_offset),
                     -kFarthest, kFarthest);
  }
};
