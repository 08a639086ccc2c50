// precision="8bit": K and V in bytes, as round_keys.cu leaves them for eight_bit_forward.cu.
//
// Each sequence's keys are cut into tiles, which lie in scratch exactly as in shared memory. A tile
// has one scale for K and one for V. Keys that no query's band holds are zeros, and reach no scale.
//
// K is in integers, which are finer than FP8 where values are alike in size. First the sequence's
// `centre` is taken off, for keys often share a part that is much larger than what tells them
// apart. That lowers all of a query's products by q . centre, which the pipeline adds back.
//
// V is in FP8, transposed because wgmma sums bytes only along rows. Each 16 keys lie in the order
// 0 1 8 9 2 3 10 11 4 5 12 13 6 7 14 15, in which a lane's scores are its part of P. Eight more
// channels hold 448 for every key, so that P V also gives each lane its rows' sums of P.
#pragma once
#include "attention/common/work.cuh"
#include "hopper/tile.cuh"

constexpr int kRoundedKeys = 128;  // in a tile
constexpr int kSumChannels = 8;
constexpr float kLargestInteger = 127, kLargestFp8 = 448;
constexpr int kLargestFp8Bits = 0x7e;

using KeyTile = SharedTile<s8, kRoundedKeys, kHeadDim>;
using ValueTile = SharedTile<e4m3, kValueDim + kSumChannels, kRoundedKeys>;

struct alignas(8) TileScales {
  float key;    // what 1 stands for
  float value;  // what 448 stands for
};

struct Rounded {
  u8* keys;  // each array has an item for every slot
  u8* values;
  TileScales* scales;
  float* centres;
  int slots;  // for each key head: see first_slot

  // Of a sequence's first tile, and of its centre.
  DEVICE i64 first(const Problem& problem, const Work& work, int key_head, int key_start) const {
    const i64 plane = i64(work.example) * (problem.heads / problem.group) + key_head;
    return plane * slots + first_slot(key_start, work.sequence, kRoundedKeys, 1);
  }

  DEVICE u8* key_tile(i64 slot) const { return keys + slot * sizeof(KeyTile); }
  DEVICE u8* value_tile(i64 slot) const { return values + slot * sizeof(ValueTile); }
  DEVICE float* centre(i64 slot) const { return centres + slot * kHeadDim; }
};

// The largest magnitude of some values, or NaN if one is. It is not so small that 448 over it is
// infinite.
struct Peak {
  u32 bits = (127 - 118) << 23;

  DEVICE void take(float x) { bits = max(bits, __float_as_uint(x) & 0x7fffffff); }

  // Over each `lanes` neighbours.
  DEVICE float among(int lanes) {
    UNROLL for (int step = 1; step < lanes; step *= 2) bits =
        max(bits, __shfl_xor_sync(kAllLanes, bits, step));
    return __uint_as_float(bits);
  }
};

// Eight values times `factor`, as the nearest integers. Adding 3 * 2^22 leaves those in the low
// bits.
DEVICE uint2 round_to_integers(const float (&values)[8], float factor) {
  const auto pair = [&](int i) {
    return __byte_perm(__float_as_uint(fma(values[i], factor, 0x3p22f)),
                       __float_as_uint(fma(values[i + 1], factor, 0x3p22f)), 0x40);
  };
  return {__byte_perm(pair(0), pair(2), 0x5410), __byte_perm(pair(4), pair(6), 0x5410)};
}
