// The constants that all attention kernels share (plan.cuh). The options' flags are in problem.cuh.
// They come from cuflash/_attention/planning/.
#pragma once
#include "tile/element.cuh"

// The head dims of Q and K, and of V, rounded up to a multiple of 32, or of 64 if wide and 16-bit.
constexpr int kHeadDim = PLANNED;
constexpr int kValueDim = PLANNED;
// The same to a multiple of 16, which is as far as the Hopper kernels' products go.
constexpr int kHeadUsed = PLANNED_OR(kHeadDim);
constexpr int kValueUsed = PLANNED_OR(kValueDim);

// Whether K and V are FP8 in memory. They are widened to Element, exactly, on their way to
// products.
constexpr bool kFp8 = PLANNED_OR(false);

// Whether a forward pass reads V from the first columns of K's tiles.
constexpr bool kValuesInKeys = PLANNED_OR(false);

// How many batch axes are left, once those that the arrays' strides allow are merged.
constexpr int kBatchAxes = PLANNED_OR(1);

// precision="high" (precision.cuh).
constexpr bool kHighPrecision = PLANNED_OR(false);

// Whether a tile's rows are the queries of all the heads that share a key head (work.cuh).
constexpr bool kPacksHeads = PLANNED_OR(false);

// Whether a tile's rows, or its columns, are queries from all over the sequence
// (lists/gathering.cuh).
constexpr bool kGatheredRows = PLANNED_OR(false);
constexpr bool kGatheredColumns = PLANNED_OR(false);
constexpr bool kGathered = kGatheredRows || kGatheredColumns;

// Whether a forward work visits only one piece of its keys, and leaves a part (partials.cuh).
constexpr bool kSplitKeys = PLANNED_OR(false);

// Whether each query head of a group is a backward work of its own (group_sums.cuh).
constexpr bool kSplitGroup = PLANNED_OR(false);
