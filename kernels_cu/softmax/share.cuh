// Which values of a softmax each thread reads and writes.
//
// A group is the softmaxes that a block works on together. Their axis is cut into chunks, a block
// each, and a chunk into rounds of kVectors vectors a thread.
//
// With kSkewed, vectors lie across the axis in rows that start anywhere. They are still aligned, so
// each starts up to kRun - 1 columns early. A warp takes rows that lie a multiple of kRun apart,
// which have the same skew. A skewed vector holds a few of its neighbour's columns, so a block's
// first and last teams only help to measure those, and other blocks write their vectors.
#pragma once
#include "ptx/sm80.cuh"
#include "softmax/normaliser.cuh"
#include "tile/row_pairs.cuh"

constexpr int kMinusInfinityBits = PLANNED;      // as an Element, for what lies past the axis
constexpr int kBlocks = PLANNED;                 // how many must fit on a multiprocessor
constexpr bool kAligned = PLANNED_OR(false);     // whether rows are whole aligned vectors
constexpr bool kContiguous = PLANNED_OR(false);  // whether a row's elements are neighbours

constexpr int kTeamWarps = kTeam / kInWarp;
static_assert(!kSkewed || (kAcross && kContiguous && kTeamWarps % kRun == 0));

struct Axis {
  RowPairs rows;  // a piece is a whole row or, with kAcross, one vector of it
  i64 length, source_step, target_step;  // with kAcross
  i64 dense_bytes;                       // of a source with no gaps, or else 0
  int chunks, rounds;
};

// The vectors that one thread takes, which lie kTeam positions apart along the axis.
class Share {
  const Axis& axis;
  const RowPairs::Piece<Word, Word> piece;
  const int chunk;

 public:
  Seat seat = {};

  DEVICE Share(const Axis& axis, Index group, int chunk)
      : axis(axis),
        piece(axis.rows.piece<Word>(group * (kTeams - 2 * kSkewed) + team_index() - kSkewed)),
        chunk(chunk) {
    if constexpr (kSkewed) {
      const Row<Word> first = first_row(piece.target, axis.target_step, 0);
      seat.skew = first.skew();
      seat.begin = piece.index && team_index() ? 0 : seat.skew;
      seat.end = piece.exists ? min(first.columns - column(0, 0), i64(kRun)) : 0;
    }
  }

  template <Reuse kReuse = kReused>
  DEVICE void load(Vectors& vectors, int round) const {
    const Row<Word> first = first_row(piece.source, axis.source_step, round);
    UNROLL for (int i = 0; i < kVectors; ++i) {
      const Row<Word> source = row(first, axis.source_step, round, i);
      const i64 at = column(round, i);
      vectors[i] = kSkewed && is_vector(source, at)
                       ? load_vector<kReuse>(source.start + at * sizeof(Word))
                       : source.load<kAligned, kReuse>(at, Word(kMinusInfinityBits));
    }
  }

  // The same into shared memory, by cp.async where it can.
  DEVICE void fetch(uint4 (&vectors)[kVectors][kThreads], int round) const {
    const Row<Word> first = first_row(piece.source, axis.source_step, round);
    UNROLL for (int i = 0; i < kVectors; ++i) {
      const Row<Word> source = row(first, axis.source_step, round, i);
      const i64 at = column(round, i);
      if (is_vector(source, at))
        copy_async(&vectors[i][threadIdx.x], source.start + at * sizeof(Word), true);
      else
        vectors[i][threadIdx.x] = source.load<kAligned>(at, Word(kMinusInfinityBits));
    }
  }

  template <Reuse kReuse = kReused>
  DEVICE void store(const Vectors& vectors, int round, const Normalisers& normalisers) const {
    if (kSkewed && (team_index() == 0 || team_index() == kTeams - 1)) return;
    const Row<Word> first = first_row(piece.target, axis.target_step, round);
    UNROLL for (int i = 0; i < kVectors; ++i) {
      row(first, axis.target_step, round, i)
          .template store<kAligned, kReuse>(column(round, i), normalise(normalisers, vectors[i]));
    }
  }

 private:
  // Of the round's first vector.
  DEVICE i64 position(int round) const {
    const int member = member_index();
    const int place = kSkewed ? member / kInWarp + member % kInWarp * kTeamWarps : member;
    return (i64(chunk) * axis.rounds + round) * (kVectors * kTeam) + place;
  }

  DEVICE Row<Word> first_row(const Row<Word>& start, i64 step, int round) const {
    return {start.start + (kAcross ? position(round) * step : 0),
            kContiguous ? i64(sizeof(Word)) : start.step, piece.exists ? start.columns : 0};
  }

  DEVICE Row<Word> row(const Row<Word>& first, i64 step, int round, int i) const {
    if constexpr (!kAcross) return first;
    return {first.start + i * kTeam * step, first.step,
            i * kTeam < axis.length - position(round) ? first.columns : 0};
  }

  DEVICE i64 column(int round, int i) const {
    if constexpr (kAcross) return piece.index * kRun - seat.skew;
    const i64 first = position(round) * kRun;
    return (kAligned ? first : opaque(first - piece.target.skew())) + i * kTeam * kRun;
  }

  // Whether one aligned load will do. Across the axis it may run into the next row, since each
  // value stays in a softmax of its own.
  DEVICE bool is_vector(const Row<Word>& source, i64 at) const {
    if constexpr (kAligned) return at < source.columns;
    const u8* address = source.start + at * sizeof(Word);
    const i64 offset = address - axis.rows.source.data;
    const bool in_row = at >= 0 && at + kRun <= source.columns;
    const bool in_array =
        source.columns && offset >= 0 && offset + kVectorBytes <= axis.dense_bytes;
    return kContiguous && !misalignment(address) && (in_row || (kSkewed && in_array));
  }
};
