// Whose lists the lines of a plane (common/tile_lists.cuh) are.
#pragma once
#include "attention/common/tile_lists.cuh"

// With kListsQueries each query has a line of its own, and they are numbered by slabs. Its items
// are then spans of keys (gathering.cuh), which count from the array's first row, as blocks do.
template <int kRows, bool kListsQueries>
DEVICE Work work_of_line(const Problem& problem, int example, int head, u32 line) {
  static_assert(!kListsQueries || kRows == kSlabRows);
  Work work = Work::of<false, kRows>(problem, example, head, kListsQueries ? line / kRows : line);
  if constexpr (kListsQueries) work.row += line % kRows;
  return work;
}

// The same, where the lines of all planes are numbered together.
template <int kRows, bool kListsQueries>
DEVICE Work work_of_line(const Problem& problem, u32 line) {
  const TileLists& lists = problem.tile_lists;
  const u32 plane = line / lists.lines, heads = problem.heads / lists.sharing;
  return work_of_line<kRows, kListsQueries>(problem, plane / heads, plane % heads * lists.sharing,
                                            line % lists.lines);
}

// In an inverted plane, the line of a work's item 0. A span that two sequences share has two lines.
template <bool kListsQueries>
DEVICE int first_key_line(const Problem& problem, const Work& work, int width) {
  if constexpr (kPackedPages) {  // the table may have room for more keys than can be chosen
    const i64 known = i64(problem.key_blocks) * problem.block_size[1];
    return work.sequence * ((int(clamp<i64>(known, 1, problem.keys)) - 1) / width + 1);
  }
  return kListsQueries ? work.sequence + 1 : first_slot(work.column_start, work.sequence, width, 1);
}
