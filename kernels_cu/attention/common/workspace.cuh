// How the backward pass lays out its scratch: each query's statistics, and the sums behind dQ.
#pragma once
#include "attention/common/work.cuh"
#include "ptx/sm80.cuh"

constexpr bool kVectorSums = PLANNED_OR(false);    // whether one atomic adds four floats
constexpr bool kTransposedDq = PLANNED_OR(false);  // whether the sums are of dQ^T

// The RowStats and delta of 16 queries, in the order that a transposed fragment reads them.
struct alignas(16) SlabStats {
  Real shift[kSlabRows], log_sum[kSlabRows], delta[kSlabRows];

  static DEVICE int place(int query) { return query % 8 / 2 * 4 + query / 8 * 2 + query % 2; }
};

// How far a slab's sums have come, where the main kernel looks after them (upkeep.cuh).
struct Progress {
  int cleared, summed;  // shares and works of the plane, in its first slab
  int rounded;
};
static_assert(sizeof(Progress) == 12, "see planning/backward.py");

// Transposes the 8 x 8 floats of which each lane has two, as in a fragment.
DEVICE void transpose_square(float& left, float& right) {
  const u32 a = __float_as_uint(left), b = __float_as_uint(right);
  const u32 low = transpose_matrix(__byte_perm(a, b, 0x5410));
  const u32 high = transpose_matrix(__byte_perm(a, b, 0x7632));
  left = __uint_as_float(__byte_perm(low, high, 0x5410));
  right = __uint_as_float(__byte_perm(low, high, 0x7632));
}

// Scratch arrays of the backward pass, by slab of queries. backward_prepare.cu fills them.
struct Workspace {
  SlabStats* stats;
  float4* dq_sums;     // dQ / scale, in fragment order: kHeadDim / 8 blocks of one float4 a lane
  Real* dsinks;        // each slab's share
  Progress* progress;  // null without upkeep
  int slabs;           // for each query head, padded to whole tiles
  int gap;             // between packed sequences (see first_slot): the slabs of the tallest tile

  template <bool kKeyRows>
  DEVICE u32 slab(const Problem& problem, const Work& work, int head, int query) const {
    const int first = kRagged ? first_slot(kKeyRows ? work.column_start : work.row_start,
                                           work.sequence, kSlabRows, gap)
                              : 0;
    return u32(work.example * problem.heads + head) * slabs + first + u32(query) / kSlabRows;
  }

  // This lane's first float4 in the block of 8 columns from `column` on. Blocks are 32 apart.
  DEVICE float4* dq_sum(u32 slab, int column) const {
    return dq_sums + (u64(slab) * (kHeadDim / 8) + column / 8) * 32 + lane_index();
  }

  // GPUs before sm_90 add one float at a time. So that those additions coalesce too, their blocks
  // hold every lane's first value, then every lane's second, and so on.
  DEVICE float* scalar_dq_sum(u32 slab, int column, int i) const {
    return reinterpret_cast<float*>(dq_sum(slab, column) - lane_index()) + 32 * i + lane_index();
  }

  DEVICE void clear_dq(u32 slab) const {
    UNROLL for (int column = 0; column < kHeadDim; column += 8) * dq_sum(slab, column) = {};
  }

  // Adds a fragment whose first column is `column`.
  template <bool kVectors, int kValues>
  DEVICE void add_dq(u32 slab, int column, const Real (&dq)[kValues]) const {
    UNROLL for (int i = 0; i < kValues; i += kVectors ? 4 : 1) {
      if constexpr (kVectors) {
        reduce_add(dq_sum(slab, column) + 8 * i,
                   {float(dq[i]), float(dq[i + 1]), float(dq[i + 2]), float(dq[i + 3])});
      } else {
        reduce_add(scalar_dq_sum(slab, column, i), dq[i]);
      }
    }
  }

  // A warpgroup adds its fragments of dQ^T, whose rows are the 64 columns from `column` on. Each
  // 16 x 16 square takes the usual place, but stays transposed.
  template <int kValues>
  DEVICE void add_transposed_dq(u32 slab, int column, const float (&dq)[kValues]) const {
    const u32 thread = opaque(threadIdx.x);
    float4* sums = dq_sums + (u64(slab) * (kHeadDim / 8) + column / 8) * 32;
    sums += thread / 32 % 4 * 64 + thread % 32;
    UNROLL for (int i = 0; i < kValues; i += 4) {
      reduce_add(sums + (i / 8 * (kHeadDim / 8) + i / 4 % 2) * 32,
                 {dq[i], dq[i + 1], dq[i + 2], dq[i + 3]});
    }
  }

  // The fragment whose first column is `column`, however it was added.
  template <int kValues>
  DEVICE void read_dq(u32 slab, int column, float (&dq)[kValues]) const {
    UNROLL for (int i = 0; i < kValues; i += kVectorSums ? 4 : 1) {
      if constexpr (kVectorSums) {
        const float4 sum = dq_sum(slab, column)[8 * i];
        const int first = kTransposedDq ? i / 8 * 8 + i % 8 / 2 : i, gap = kTransposedDq ? 4 : 2;
        dq[first] = sum.x, dq[first + 1] = sum.y;
        dq[first + gap] = sum.z, dq[first + gap + 1] = sum.w;
      } else {
        dq[i] = *scalar_dq_sum(slab, column, i);
      }
    }
    if constexpr (kTransposedDq) {
      UNROLL for (int i = 0; i < kValues; i += 2) transpose_square(dq[i], dq[i + 1]);
    }
  }
};

// For kernels with a warp for each slab of the workspace. Neighbouring warps take neighbouring
// heads, which are usually neighbours in memory.
struct WarpSlab {
  int example, head, slot;

  DEVICE WarpSlab(int example, int head, int slot) : example(example), head(head), slot(slot) {}

  DEVICE WarpSlab(const Problem& problem, const Workspace& workspace) {
    const u32 warp = blockIdx.x * (kThreads / 32) + threadIdx.x / 32, rest = warp / problem.heads;
    example = rest / workspace.slabs, head = warp % problem.heads, slot = rest % workspace.slabs;
  }

  DEVICE Work work(const Problem& problem, const Workspace& workspace) const {
    return Work::of<false, kSlabRows>(problem, example, head, slot, workspace.gap);
  }
};
