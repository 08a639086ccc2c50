// Splits float32 values into kParts bfloat16 parts, largest first, that the tensor cores can take.
//
// Each part is what the earlier ones left over, rounded: three hold all 24 bits. A thread takes 8
// neighbours of a row. There is no shared memory and there are no barriers.
//
// An infinity or NaN goes in the last part, with its sign as +-1 in the first. The last part only
// ever meets the other operand's first (matmul/problem.cuh), which has that value's sign and is
// zero only if the value is. So the product is the infinity or NaN that float32 would give.
#include "ptx/grid.cuh"
#include "tile/row_pairs.cuh"

constexpr int kParts = PLANNED;  // 2 or 3

struct Params {
  RowPairs rows;
  i64 part_bytes;  // from one part of the target to the next
};

constexpr float kLargestBf16 = 0x1.fep127f, kLargestFloat = 0x1.fffffep127f;

// Returns the part, and leaves in `rest` what the later parts must hold.
DEVICE float take_part(float& rest, int part) {
  if (part == kParts - 1) return rest;
  if (!(fabsf(rest) <= kLargestFloat)) return part ? 0 : rest < 0 ? -1 : 1;
  const float rounded = to_float(from_float<bf16>(fminf(fmaxf(rest, -kLargestBf16), kLargestBf16)));
  rest -= rounded;
  return rounded;
}

extern "C" __global__ void __launch_bounds__(kThreads)
    matmul_split(const __grid_constant__ Params params) {
  auto piece = params.rows.piece<u32, u16>(grid_thread());
  const i64 first = piece.index * 8;
  follow_previous_kernel();
  if (!piece.exists) return;
  const uint4 low = piece.source.load(first, 0), high = piece.source.load(first + 4, 0);
  float rest[8], taken[8];
  UNROLL for (int i = 0; i < 8; ++i) rest[i] = element<float>(i < 4 ? low : high, i % 4);
  UNROLL for (int part = 0; part < kParts; ++part) {
    UNROLL for (int i = 0; i < 8; ++i) taken[i] = take_part(rest[i], part);
    piece.target.store<true>(first, pack_vector<bf16>(taken));
    piece.target.start += params.part_bytes;
  }
}
