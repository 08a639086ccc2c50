// Where each query chooses its own blocks, its neighbours share few of them, so a tile of
// neighbours would be nearly empty. The gathered kernels go by the keys instead: a tile's queries
// are some of those that chose one span of keys, which is a block, or an even share of a wide one.
//
//   query 0 chose spans 0        span 0 is chosen by queries 0 1 2 3  --> chunks (0 1 2) (3)
//   query 1 chose spans 0 2      span 1 by 2                          --> (2)
//   query 2 chose spans 0 1      span 2 by 1 3                        --> (1 3)
//   query 3 chose spans 0 2
//
// A work takes one chunk for one head, so a span that all choose makes many works, not a long one.
// What it finds for a query is a part of that row's result, and join_parts.cu puts those together.
//
// Parts are large, so a head's queries are cut into ranges, with an inverted plane each. A unit is
// one range of one head of one example, and a launch takes as many units as its parts have room
// for.
#pragma once
#include "attention/lists/lines.cuh"
#include "tile/fours.cuh"

struct Chunk {
  int start, count;  // of its items
  int line;          // of its span
};
static_assert(sizeof(Chunk) == 12, "see planning/gathering.py");

// One of a launch's units.
struct Unit {
  int example, head;
  int plane;       // the inverted one
  int first_line;  // of its queries
  i64 first_part;
};

struct Gathering {
  const int* items;
  const Chunk* chunks;
  const int* chunk_counts;  // of each plane
  u32 chunk_room;           // in each plane
  u32 tickets;  // for each unit. With pages they may be fewer, and a block then takes several turns
  u32 ranges, range_lines;
  u32 room;  // in a query's list
  int span;
  int first_unit, unit_step;

  DEVICE Unit unit(const Problem& problem, u32 index) const {
    const u32 number = first_unit + index * unit_step, range = number % ranges;
    const int example = number / ranges / problem.heads, head = number / ranges % problem.heads;
    return {example, head, int(plane_of(problem.tile_lists, example, head) * ranges + range),
            int(range * range_lines), i64(index) * range_lines * room};
  }
};

// A chunk, for one head. Its work has queries for rows, and ends where the span does.
class Gathered {
 public:
  Work work;
  int count = 0;  // of its queries. There is room for more chunks than exist, and those have none
  int first_key;

  DEVICE Gathered(const Gathering& gathering, const Problem& problem, u32 ticket, u32 turn = 0)
      : room(gathering.room) {
    const Unit unit = gathering.unit(problem, ticket / gathering.tickets);
    const u32 index = ticket % gathering.tickets + turn * gathering.tickets;
    if (index >= gathering.chunk_counts[unit.plane]) return;
    const Chunk chunk = gathering.chunks[unit.plane * gathering.chunk_room + index];
    items = gathering.items + chunk.start, count = chunk.count, first_part = unit.first_part;
    const int line = kRagged ? items[0] / room : 0;  // any query tells the sequence
    work = work_of_line<kSlabRows, true>(problem, unit.example, unit.head, unit.first_line + line);
    first_query = work.row - line, work.row = 0;
    const int span = chunk.line - first_key_line<true>(problem, work, gathering.span);
    const int start = span * gathering.span - work.column_start;
    first_key = max(start, 0), work.band.columns = min(work.band.columns, start + gathering.span);
    none = work.band.rows;
  }

  // Past the last, it gives a query that lies past the sequence's end.
  DEVICE int query(int index) const {
    return index < count ? first_query + items[index] / room : none;
  }

  DEVICE i64 part(int index) const { return first_part + items[index]; }

 private:
  const int* items;
  u32 room;
  int first_query, none;
  i64 first_part;
};

// What each choice of a launch's units has left, as (unit, line, choice).
struct Parts {
  Real* states;  // two each: an OnlineSoftmax::State, or 0 and a sum
  Real* values;  // rows, in fours

  DEVICE Two<Real>& state(i64 part) const { return reinterpret_cast<Two<Real>*>(states)[part]; }

  template <int kWidth>
  DEVICE Four<Real>* row(i64 part, int column = 0) const {
    return reinterpret_cast<Four<Real>*>(values + part * kWidth + column);
  }

  // One of each lane's two rows.
  template <int kValues>
  DEVICE void store(i64 part, const Real (&sums)[kValues], int half) const {
    Four<Real>* const fours = row<2 * kValues>(part);
    for_each_four(sums, half, [&](int place, auto... four) { fours[place] = {four...}; });
  }
};
