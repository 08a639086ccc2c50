// Ends a split-K product: adds up the splits' float32 sums, in a fixed order, and rounds once.
//
// A thread takes 4 neighbours of a row. The source's rows are whole aligned vectors. There is no
// shared memory and there are no barriers.
#include "ptx/grid.cuh"
#include "tile/row_pairs.cuh"

using Result = PLANNED;  // the type that it writes

constexpr int kAtOnce = 8;  // splits

struct Params {
  RowPairs rows;
  i64 split_bytes;  // from one split's sums to the next
  int splits;
};

extern "C" __global__ void __launch_bounds__(kThreads)
    matmul_reduce(const __grid_constant__ Params params) {
  const auto piece = params.rows.piece<u32>(grid_thread());
  const i64 first = piece.index * 4;
  follow_previous_kernel();
  if (!piece.exists) return;
  const u8* source = piece.source.start + first * sizeof(float);
  const int count = min(piece.target.columns - first, 4ll);
  float sums[4] = {};
  if (count == 4) {
    // Loads go out several at a time, or each would wait for the one before.
    for (int split = 0; split < params.splits; split += kAtOnce) {
      float4 terms[kAtOnce] = {};
      UNROLL for (int i = 0; i < kAtOnce; ++i, source += params.split_bytes) {
        if (split + i < params.splits) terms[i] = *reinterpret_cast<const float4*>(source);
      }
      UNROLL for (const float4& more : terms) {
        sums[0] += more.x, sums[1] += more.y, sums[2] += more.z, sums[3] += more.w;
      }
    }
  } else {  // nothing wrote the row's padding
    for (int split = 0; split < params.splits; ++split, source += params.split_bytes) {
      UNROLL for (int i = 0; i < 3; ++i) {
        if (i < count) sums[i] += reinterpret_cast<const float*>(source)[i];
      }
    }
  }
  struct alignas(4 * sizeof(Result)) Four {
    Result values[4];
  } four;
  UNROLL for (int i = 0; i < 4; ++i) four.values[i] = from_float<Result>(sums[i]);
  Result* target = reinterpret_cast<Result*>(piece.target.start) + first;
  if (count == 4 && u64(target) % sizeof(Four) == 0) {
    *reinterpret_cast<Four*>(target) = four;
  } else {
    UNROLL for (int i = 0; i < 4; ++i) {
      if (i < count) target[i] = four.values[i];
    }
  }
}
