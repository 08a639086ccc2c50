// Rotary embedding: turns each pair of a head's channels by its frequency times the position.
//
// Algorithm. At position 2^24 an angle has 22 bits of whole turns, which leave a float none for the
// rest. So it is found in double and in turns, where dropping the whole ones is exact. What remains
// is at most half a turn, and its sine and cosine are taken in float. All heads share them.
//
// Tiles. A thread takes two 16-byte vectors, which hold whole pairs, of each of kHeads heads of one
// token. It finds the angles while its loads are on their way. It writes only what it has read
// itself, so `out` may be `x`. After the pieces of a row that are rotated come those that are only
// copied. There is no shared memory and there are no barriers.
//
// Planner. cuflash/_cache/rope.py.
#include "ptx/grid.cuh"
#include "tile/element.cuh"
#include "tile/vector.cuh"

using Word = PLANNED;                   // an unsigned integer as wide as an element
using Frequency = PLANNED;              // the type of the frequencies, if they are an array
using Index = PLANNED;                  // an unsigned integer that can count the grid's threads
constexpr int kOuterAxes = PLANNED;     // before the heads, once those that can be are merged
constexpr int kHeads = PLANNED;         // the most that a thread takes
constexpr bool kInterleaved = PLANNED;  // whether a pair is neighbours, or lies `pairs` apart
constexpr bool kAligned = PLANNED;      // whether every piece is made of whole aligned vectors

constexpr int kRun = Row<Word>::kRun;
constexpr double kTurnsPerRadian = 0.15915494309189535;

struct Tokens {
  u8* data;
  i64 strides[kOuterAxes], head, step;  // in bytes; `step` is from channel to channel

  DEVICE i64 offset(const Index (&token)[kOuterAxes]) const {
    i64 sum = 0;
    UNROLL for (int axis = 0; axis < kOuterAxes; ++axis) sum += i64(token[axis]) * strides[axis];
    return sum;
  }
};

struct Params {
  Tokens x, out, positions;
  const u8* frequencies;  // if null, pair i has ratio^i
  i64 frequency_step;
  double ratio, log2_ratio;
  i64 shape[kOuterAxes];
  int heads, columns, pairs;
  int rotated_pieces, pieces;  // of a row
};

// Where a piece's two vectors start in a row, and where the channels that each may hold end.
struct Piece {
  int first[2], end[2];

  static DEVICE Piece of(const Params& params, int number) {
    const int rotated = 2 * params.pairs, copied = number - params.rotated_pieces;
    if (copied >= 0) return neighbours(rotated + 2 * kRun * copied, params.columns);
    if (kInterleaved) return neighbours(2 * kRun * number, rotated);
    return {{kRun * number, kRun * number + params.pairs}, {params.pairs, rotated}};
  }

  static DEVICE Piece neighbours(int first, int end) { return {{first, first + kRun}, {end, end}}; }
};

// The rotations of the kRun pairs from `first` on.
struct Rotations {
  float cosines[kRun], sines[kRun];

  DEVICE Rotations(const Params& params, int position, int first) {
    const double turns_per_frequency = position * kTurnsPerRadian;
    double frequency = params.frequencies ? 0 : exp2(first * params.log2_ratio);
    UNROLL for (int i = 0; i < kRun; ++i, frequency *= params.ratio) {
      if (params.frequencies) {
        const i64 offset = min(first + i, params.pairs - 1) * params.frequency_step;
        frequency = *reinterpret_cast<const Frequency*>(params.frequencies + offset);
      }
      const double turns = turns_per_frequency * frequency;
      sincospif(2 * float(turns - rint(turns)), &sines[i], &cosines[i]);
    }
  }

  DEVICE void apply(uint4 (&vectors)[2]) const {
    float results[2][kRun];
    UNROLL for (int i = 0; i < kRun; ++i) {
      const int a = kInterleaved ? 2 * i : i, b = kInterleaved ? a + 1 : a + kRun;
      const float x = element<Element>(vectors[a / kRun], a % kRun);
      const float y = element<Element>(vectors[b / kRun], b % kRun);
      // Spelled out, so that a token has the same bits in every variant of this kernel.
      results[a / kRun][a % kRun] = fma(x, cosines[i], -mul_rn(y, sines[i]));
      results[b / kRun][b % kRun] = fma(x, sines[i], mul_rn(y, cosines[i]));
    }
    UNROLL for (int i = 0; i < 2; ++i) vectors[i] = pack_vector<Element>(results[i]);
  }
};

extern "C" __global__ void __launch_bounds__(kThreads)
    cache_rope(const __grid_constant__ Params params) {
  const Index thread = Index(blockIdx.x) * kThreads + threadIdx.x;
  const Index groups = (params.heads + kHeads - 1) / kHeads, line = thread / Index(params.pieces);
  const int number = thread % Index(params.pieces), first_head = line % groups * kHeads;
  Index token[kOuterAxes], rest = line / groups;
  UNROLL for (int axis = kOuterAxes - 1; axis >= 0; --axis) {
    token[axis] = axis ? rest % Index(params.shape[axis]) : rest;
    if (axis) rest /= Index(params.shape[axis]);
  }
  follow_previous_kernel();
  if (rest >= Index(params.shape[0])) return;  // a spare thread of the last block

  const Piece piece = Piece::of(params, number);
  // `opaque` keeps the compiler from finding the start anew for each vector.
  const auto rows_of = [&](const Tokens& array) {
    u8* const start = array.data + opaque(array.offset(token) + first_head * array.head);
    return [&, start](int head, int i) {
      const int columns = first_head + head < params.heads ? piece.end[i] : 0;
      return Row<Word>{start + head * array.head, array.step, columns};
    };
  };
  const auto x = rows_of(params.x), out = rows_of(params.out);
  const int position =
      *reinterpret_cast<const int*>(params.positions.data + params.positions.offset(token));
  uint4 vectors[kHeads][2];
  UNROLL for (int head = 0; head < kHeads; ++head) {
    UNROLL for (int i = 0; i < 2; ++i) {
      vectors[head][i] = x(head, i).load<kAligned>(piece.first[i], 0);
    }
  }
  if (number < params.rotated_pieces) {
    const Rotations rotations(params, position, kRun * number);
    UNROLL for (int head = 0; head < kHeads; ++head) rotations.apply(vectors[head]);
  }
  UNROLL for (int head = 0; head < kHeads; ++head) {
    UNROLL for (int i = 0; i < 2; ++i) {
      out(head, i).store<kAligned>(piece.first[i], vectors[head][i]);
    }
  }
}
