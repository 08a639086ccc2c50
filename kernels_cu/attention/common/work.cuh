// A block's unit of work, and the logical positions that features see.
#pragma once
#include "attention/common/sequence.cuh"

// One entry of the score matrix. Features see only this, never lanes or tiles.
struct Position {
  int example;  // in the batch, for addressing
  int id;       // the example as the caller counts it, or the packed sequence's number
  int head;     // the query head
  int i, j;     // the query and the key, within their sequence
  int q_start, kv_start, q_offset;

  DEVICE int query() const { return q_start + i; }  // rows of the arrays
  DEVICE int key() const { return kv_start + j; }
  DEVICE int q_pos() const { return q_offset + i; }

  DEVICE Position moved(int di, int dj) const {
    return {example, id, head, i + di, j + dj, q_start, kv_start, q_offset};
  }
};

// The elements of an (H, T, S) array at small distances from one of them.
template <class T>
struct Neighbours {
  u8* corner;
  i64 query_stride, key_stride;

  // Left to itself, the compiler would keep every multiple of a stride in a register for good.
  DEVICE Neighbours(const Problem& problem, const Array& array, const Position& at)
      : corner(&problem.at<u8>(array, at.example, at.head, at.query(), at.key())),
        query_stride(opaque(array.strides[1])),
        key_stride(opaque(array.strides[2])) {}

  template <bool kKeysAreContiguous = false>
  DEVICE T* at(int di, int dj) const {
    return reinterpret_cast<T*>(corner + di * query_stride +
                                dj * (kKeysAreContiguous ? i64(sizeof(T)) : key_stride));
  }
};

// Where the call's part lies in a problem that is spread over several devices. Dropout and mods
// count from here, so that they do not depend on the split.
struct Origin {
  int id = 0, head = 0, i = 0, j = 0;

  DEVICE Origin(const Problem& problem, int example) {
    if constexpr (kOrigin) {
      const auto read = [&](int index) { return problem.at<int>(problem.origin, example, index); };
      id = read(0), head = read(1), i = read(2), j = read(3);
    }
  }
};

// With kPacksHeads, a tile's rows run through the heads of a group and then on to the next query.
struct HeadAndRow {
  int head, row;  // the head counts from the work's
};

DEVICE HeadAndRow unpack_row(const Problem& problem, int row) {
  if constexpr (kPacksHeads) return {int(u32(row) % problem.group), int(u32(row) / problem.group)};
  return {0, row};
}

// With kSplitKeys, a work visits only one piece of its tiles of columns.
template <bool kSplit>
struct PieceOfWork {
  int piece, pieces;

  DEVICE void set_piece(int index, int count) { piece = index, pieces = count; }
};

template <>
struct PieceOfWork<false> {
  static constexpr int piece = 0, pieces = 1;

  DEVICE void set_piece(int, int) {}
};

// One tile of rows of one head of one sequence. With kKeyRows the rows are keys, the columns are
// queries, and `head` is a key head unless kSplitGroup. Rows and columns count from the sequence's
// start.
struct Work : PieceOfWork<kSplitKeys> {
  int example, head, tile, row;
  Band band;
  int row_start, column_start;  // of the sequence, in the arrays
  int room;                     // the sequence's rows, padding included: all get a result
  int sequence, q_offset;

  // `tile` is a slot (see sequence.cuh) of kRows rows. A spare slot has row >= room.
  template <bool kKeyRows, int kRows>
  static DEVICE Work of(const Problem& problem, int example, int head, int tile, int gap = 1) {
    static_assert(!kFewestQueries || kRows <= 2 * kFewestQueries, "see first_slot");
    const Sequence sequence = Sequence::of<kKeyRows>(problem, example, tile, kRows, gap);
    const Span rows = kKeyRows ? sequence.keys : sequence.queries;
    const Span columns = kKeyRows ? sequence.queries : sequence.keys;
    const Band band = sequence.band(problem, example);
    const int first = first_slot(rows.start * rows_per_query(problem), sequence.number, kRows, gap);
    const int row = (tile - first) * kRows;
    return {{},
            example,
            head,
            tile,
            row,
            kKeyRows ? band.transposed() : band,
            rows.start,
            columns.start,
            rows.room,
            sequence.number,
            sequence.q_offset};
  }

  template <bool kKeyRows>
  DEVICE Position position(const Problem& problem, int query_head, int at_row,
                           int at_column) const {
    const int own = kMapped ? u32(example) % problem.examples_per_call : example;
    const int id = is_packed(problem) ? sequence : own;
    if constexpr (kKeyRows)
      return {example, id, query_head, at_column, at_row, column_start, row_start, q_offset};
    return {example, id, query_head, at_row, at_column, row_start, column_start, q_offset};
  }
};

// The columns that any of a work's first `rows` sees.
DEVICE Range columns_seen(const Problem& problem, const Work& work, int rows) {
  const int first = unpack_row(problem, work.row).row,
            last = unpack_row(problem, work.row + rows - 1).row;
  return work.band.seen_by_any(first, last + 1 - first);
}
