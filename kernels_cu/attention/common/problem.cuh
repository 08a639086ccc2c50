// The run-time description of an attention call, and how its arrays are addressed.
#pragma once
#include "attention/common/constants.cuh"
#include "tile/fragment.cuh"

// The options' flags, so that the code of an unused one is never compiled. They are grouped by the
// file that acts on them, as the fields of Problem are.
// sequence.cuh
constexpr bool kRagged = PLANNED_OR(false);        // lengths, offsets or a window are on the device
constexpr bool kDeviceWindow = PLANNED_OR(false);  // the window is
constexpr bool kPackedPages = PLANNED_OR(false);   // queries are packed, and keys lie in pages
constexpr int kFewestQueries = PLANNED_OR(0);  // if not 0, it leaves shorter sequences to another
constexpr int kMostQueries = PLANNED_OR(0);    // or longer ones
// features/visibility.cuh
constexpr bool kSparse = PLANNED_OR(false);  // a rule hides scores, and walks follow a TileMap,
constexpr bool kListed = PLANNED_OR(false);  // or TileLists, if a block mask has indices
// features/logits.cuh and features/bias_gradient.cuh
constexpr bool kScales = PLANNED_OR(false);            // the scale is an array
constexpr bool kScalesVary = PLANNED_OR(false);        // within a head
constexpr bool kSoftcap = PLANNED_OR(false);           // logits are capped by a tanh
constexpr bool kDeviceCap = PLANNED_OR(false);         // the cap is on the device
constexpr bool kBias = PLANNED_OR(false);              // an array is added to the logits
constexpr bool kBiasIsContiguous = PLANNED_OR(false);  // along the keys
constexpr bool kScoreTiles = PLANNED_OR(false);        // the pipeline brings it: see Slab::tiled
using BiasElement = PLANNED_OR(float);                 // its type
constexpr int kBiasGradient = PLANNED_OR(0);           // this pass's SumStep for dbias
constexpr bool kAlibi = PLANNED_OR(false);             // logits fall with distance
constexpr bool kSinks = PLANNED_OR(false);             // each head has one more logit
using SinkElement = PLANNED_OR(float);                 // its type, and dsinks's
// features/stored_scales.cuh
constexpr bool kKeyScales = PLANNED_OR(false);    // k_scale is an array
constexpr bool kValueScales = PLANNED_OR(false);  // v_scale is
// long_sums.cuh
constexpr bool kLongSums = PLANNED_OR(false);  // a walk may be too long for one sum
// results.cuh
constexpr bool kReturnsMax = PLANNED_OR(false);  // each row's largest logit is a result
// work.cuh
constexpr bool kOrigin = PLANNED_OR(false);  // the call is part of a larger problem
constexpr bool kMapped = PLANNED_OR(false);  // jax.vmap joined calls that features tell apart
// features/dropout.cuh
constexpr bool kDropout = PLANNED_OR(false);  // some weights are dropped at random
// features/mods.cuh
constexpr bool kScoreMod = PLANNED_OR(false);  // the user's expression changes logits
constexpr bool kMaskMod = PLANNED_OR(false);   // the user's expression hides scores
constexpr int kModArguments = PLANNED_OR(1);   // of both together, and at least 1
constexpr int kModRank = PLANNED_OR(1);        // the most axes of any, and at least 1
using ModIndex = PLANNED_OR(int);              // holds their sizes, and any offset in them
// features/trained.cuh
constexpr int kTraining = PLANNED_OR(0);  // this pass's SumStep for the arrays that it trains
constexpr int kReads = PLANNED_OR(1);     // of those, and at least 1

// An option's array, with up to three axes beside the batch. `data` is null if it is not given.
struct Array {
  u8* data;
  i64 batch[kBatchAxes], strides[3];  // in bytes; 0 where it is broadcast
};

// A named argument of the user's mods: an array or a scalar.
struct ModArgument {
  const u8* data;
  i64 batch[kBatchAxes];
  ModIndex strides[kModRank], sizes[kModRank];  // in elements
  i64 integer;
  Real real;
};

// Where the gradient of a trained array is summed, as (copies, calls, size). Blocks take the copies
// in turn, so that they do not all queue at a few addresses. jax.vmap makes several calls.
struct Trained {
  u8* sums;
  u32* peaks;
  u32 copies, calls, size;  // the first is a power of 2
  float headroom;           // multiplies the peaks, where a sum could have over 2^34 terms
};

// Which tiles of the score matrix the visibility rules leave: see summarise.cu.
struct TileMap {
  u64* words;
  i64 example, head, tile;  // strides in words, the first two 0 if the rules do not depend on them
};

struct List {
  int start, count;  // of its items
};
static_assert(sizeof(List) == 8, "see planning/lists.py");

// Which tiles a block mask's indices reach: see tile_lists.cuh.
struct TileLists {
  List* lists;  // (example, head, tile)
  int* items;
  int example;  // its stride in planes, or 0 if the examples share their lists
  int sharing;  // how many query heads share a plane
  int lines;    // the lists in a plane
  int mixed;    // whether a rule may hide some of a listed tile
};

struct Problem {
  int batch_shape[kBatchAxes];
  int examples_per_call;  // fewer than the batch has, where jax.vmap has added axes
  int queries, keys;
  int heads, group;         // query heads, and how many of them share a key head
  int head_dim, value_dim;  // in memory, where each fills whole 16-byte vectors
  Real scale;
  // A logit is score * logit_scale, and exponent_scale is that times log2(e). Both are positive,
  // so that the largest score is the largest logit and a masked score stays at minus infinity.
  Real sign, logit_scale, exponent_scale;
  // sequence.cuh
  int left, right;  // a query at p sees the keys from p - left to p + right
  int q_offset;
  int aligns_ends;  // whether the offset is kv length - q length instead, unless...
  int pads_alike;   // ...this is set and the sequence has as many query rows as key rows
  int packed_sequences;
  Array q_offsets, q_lengths, kv_lengths, q_starts, kv_starts, window;
  // features/visibility.cuh
  Array mask, blocks, choices, q_segments, kv_segments;
  int block_size[2], block_group;  // the last is how many query heads share a block
  int key_blocks, choice_count;    // the second is negative if tiles need not ask the choices
  TileMap tile_map;
  TileLists tile_lists;
  // features/logits.cuh and features/bias_gradient.cuh
  Real softcap, scale_over_softcap;
  Array scales, cap, bias, alibi_slopes, sinks, dbias_sums, dbias_peaks;
  // features/stored_scales.cuh
  Array k_scales, v_scales;
  Real v_scale;
  // work.cuh
  Array origin;
  // features/dropout.cuh
  u64 host_seed;
  Array seed;
  u32 drop_below;
  Real keep_scale;
  // features/mods.cuh
  ModArgument mod_arguments[kModArguments];
  // features/trained.cuh
  Trained trained[kReads];  // the array behind each read

  // The sum of an example's batch indices, each times its stride.
  template <class Stride>
  DEVICE Stride batch_offset(int example, const Stride (&strides)[kBatchAxes]) const {
    Stride offset = 0;
    UNROLL for (int axis = kBatchAxes - 1; axis > 0; --axis) {
      offset += example % batch_shape[axis] * strides[axis];
      example /= batch_shape[axis];
    }
    return offset + example * strides[0];
  }

  template <class T>
  DEVICE T& at(const Array& array, int example, int i, int j = 0, int k = 0) const {
    return *reinterpret_cast<T*>(array.data + batch_offset(example, array.batch) +
                                 i * array.strides[0] + j * array.strides[1] +
                                 k * array.strides[2]);
  }
};

// A strided array with a contiguous last axis. `data` is null if the call does without it.
struct Tensor {
  u8* data;
  i64 batch[kBatchAxes], head, row;  // strides, in bytes

  template <class T>
  DEVICE T* at(const Problem& problem, int example, int head_index, int row_index) const {
    return reinterpret_cast<T*>(data + problem.batch_offset(example, batch) + head_index * head +
                                row_index * row);
  }
};
