// Which values of a softmax each thread reads and writes.
//
// A group is the softmaxes that a block works on together. Their axis is cut into chunks, a block
// each, and a chunk into rounds of kVectors vectors a thread.
#pragma once
#include "softmax/normaliser.cuh"
#include "tile/row_pairs.cuh"

constexpr int kMinusInfinityBits = PLANNED;      // as an Element, for what lies past the axis
constexpr int kBlocks = PLANNED;                 // how many must fit on a multiprocessor
constexpr int kMaxCluster = PLANNED;             // the most chunks that held.cu can have
constexpr bool kChunked = PLANNED_OR(false);     // whether there may be more than one
constexpr bool kAligned = PLANNED_OR(false);     // whether rows are whole aligned vectors
constexpr bool kContiguous = PLANNED_OR(false);  // whether a row's elements are neighbours

struct Axis {
  RowPairs rows;  // a piece is a whole row or, with kAcross, one vector of it
  i64 length, source_step, target_step;  // with kAcross
  int chunks, rounds;
};

// The vectors that one thread takes, which lie kTeam positions apart along the axis.
class Share {
 public:
  DEVICE Share(const Axis& axis, Index group, int chunk)
      : axis(axis), piece(axis.rows.piece<Word>(group * kTeams + team_index())), chunk(chunk) {}

  template <Reuse kReuse = kReused>
  DEVICE void load(Vectors& vectors, int round) const {
    const Row<Word> first = first_row(piece.source, axis.source_step, round);
    UNROLL for (int i = 0; i < kVectors; ++i) {
      vectors[i] = row(first, axis.source_step, round, i)
                       .template load<kAligned, kReuse>(column(round, i), Word(kMinusInfinityBits));
    }
  }

  template <Reuse kReuse = kReused>
  DEVICE void store(const Vectors& vectors, int round, const Normalisers& normalisers) const {
    const Row<Word> first = first_row(piece.target, axis.target_step, round);
    UNROLL for (int i = 0; i < kVectors; ++i) {
      row(first, axis.target_step, round, i)
          .template store<kAligned, kReuse>(column(round, i), normalise(normalisers, vectors[i]));
    }
  }

 private:
  // Of the round's first vector.
  DEVICE i64 position(int round) const {
    return (i64(chunk) * axis.rounds + round) * (kVectors * kTeam) + member_index();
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
    if constexpr (kAcross) return piece.index * kRun;
    const i64 first = position(round) * kRun;
    return (kAligned ? first : opaque(first - piece.target.skew())) + i * kTeam * kRun;
  }

  const Axis& axis;
  const RowPairs::Piece<Word, Word> piece;
  const int chunk;
};
