// Rounds the squares of features/bias_gradient.cuh into dbias, which is contiguous.
//
// A warp takes one square. A block's squares are neighbours along the keys, so that they write
// whole lines between them. There are no barriers.
#include "tile/fragment.cuh"

using Gradient = PLANNED;

struct Params {
  const float4* squares;  // (plane, key square, query square)
  Gradient* dbias;        // (plane, query, key)
  u32 planes, queries, keys;
};

extern "C" __global__ void __launch_bounds__(kThreads)
    attention_squares_finish(const __grid_constant__ Params params) {
  const u32 down = (params.queries + 15) / 16, across = (params.keys + 15) / 16;
  const u32 warp = blockIdx.x * (kThreads / 32) + threadIdx.x / 32, rest = warp / across;
  const u32 key_square = warp % across, query_square = rest % down;
  const u64 plane = rest / down;
  if (plane >= params.planes) return;
  const float4* square =
      params.squares + ((plane * across + key_square) * down + query_square) * 64;
  const float4 left = square[lane_index()], right = square[32 + lane_index()];
  const float sums[8] = {left.x, left.y, left.z, left.w, right.x, right.y, right.z, right.w};
  UNROLL for (int i = 0; i < 8; ++i) {
    const u32 query = 16 * query_square + slab_column(i),
              key = 16 * key_square + slab_row(half_of(i));
    if (query < params.queries && key < params.keys)
      params.dbias[(plane * params.queries + query) * params.keys + key] =
          from_float<Gradient>(sums[i]);
  }
}
