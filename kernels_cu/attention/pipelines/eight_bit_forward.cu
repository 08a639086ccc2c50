// The forward pass on Hopper for precision="8bit".
//
// Algorithm. round_keys.cu has rounded K to integers and V to FP8 (eight_bits/rounded.cuh).
// Persistent blocks take works, as in hopper_forward.cu. Each warp rounds its queries to integers,
// with a scale for each. Then, for each tile of keys,
//
//   S = Q K^T, exactly       P = exp(S - the tile's maximum), in FP8       O += factor * (P V)
//
// The tensor cores keep only 13 bits of a sum of FP8, so each tile's P V starts from zero, and O
// never enters them. The same product gives the sums of P (eight_bits/tile_softmax.cuh).
//
// Tiles. Each math warpgroup owns 64 queries, and keeps their O in registers. S and P V take turns
// in the other registers, the second in spans of kSpan channels. So a warpgroup waits for each of
// its products, and it is the other warpgroups that keep the tensor cores busy meanwhile.
//
// Barriers. The rings are those of forward_producer.cuh, and a key tile comes with its scales. The
// queries are released once they are rounded, and named barrier 1 + g then tells warpgroup g that
// all its rows are.
//
// Planner. cuflash/_attention/pipelines/eight_bit_forward.py.
#include "attention/common/results.cuh"
#include "attention/eight_bits/tile_softmax.cuh"
#include "attention/pipelines/forward_producer.cuh"
#include "hopper/roles.cuh"
#include "tile/vector.cuh"

constexpr int kSpan = PLANNED;  // how many of V's channels a product takes
static_assert(kTileK == kRoundedKeys && kQStages == 1);

struct Params {
  TmaTensor q;
  Problem problem;
  Schedule schedule;
  Results results;
  Rounded rounded;
};

constexpr int kMathGroups = kTileQ / kGroupRows;

struct Shared {
  SharedTile<Element, kTileQ, kHeadDim> q[kQStages];
  SharedTile<s8, kTileQ, kHeadDim> rounded_q;
  KeyTile k[kKvStages];
  ValueTile v[kKvStages];
  TileScales scales[kKvStages];
  Visit visits[kKvStages];
  Work works[kWorkStages];
  int steps[kWorkStages];
  Ring<kWorkStages> work_ring;
  Ring<kQStages> q_ring;
  Ring<kKvStages> k_ring, v_ring;
  Ring<1> ending_ring;
};
static_assert(sizeof(Shared) <= kSharedBytes);

DEVICE i64 first_tile(const Params& params, const Work& work) {
  const int key_head = u32(work.head) / params.problem.group;
  return params.rounded.first(params.problem, work, key_head, work.column_start);
}

// Finds a visit's tiles. One past the last key, where a walk sees nothing, has none.
template <bool kValues>
struct RoundedSource {
  const Rounded& rounded;
  const i64 first;
  const int keys;
  const void* tile;
  TileScales scales;

  DEVICE void look_up(int key) {
    const i64 slot = first + u32(key) / kTileK;
    tile = nullptr;
    if (key >= keys) return;
    if constexpr (kValues) {
      tile = rounded.value_tile(slot);
    } else {
      tile = rounded.key_tile(slot), scales = rounded.scales[slot];
    }
  }
};

// A warp fills the k ring, or the v ring.
template <bool kValues, class Tile>
DEVICE void feed(const Params& params, Shared& shared, Tile* tiles, Ring<kKvStages>& ring) {
  Cursor<kKvStages> at;
  feed_visits<kValues>(
      params.problem, shared, ring, at,
      [&](const Work& work) {
        return RoundedSource<kValues>{params.rounded, first_tile(params, work), work.band.columns};
      },
      [&](const auto& source, int stage, const Work&, const Visit& visit) -> u32 {
        if (elect_one()) {
          if (source.tile) bulk_load(&tiles[stage], source.tile, sizeof(Tile), ring.full[stage]);
          if (!kValues) shared.visits[stage] = visit, shared.scales[stage] = source.scales;
        }
        return source.tile ? sizeof(Tile) : 0;
      });
}

class MathGroup {
 public:
  DEVICE MathGroup(const Params& params, Shared& shared, int group)
      : params(params), shared(shared), group(group) {}

  DEVICE void run() {
    const Problem& problem = params.problem;
    while (int steps = warp_uniform(shared.steps[shared.work_ring.acquire(work_at)])) {
      const Work& work = shared.works[work_at.stage()];
      RowScale rows[2];
      round_queries(work, rows);
      TileSoftmax softmax(rows);
      clear(o);
      NO_UNROLL for (; steps; --steps) step(work, softmax);
      Rescale lag;
      Rescale scales = params.results.store_statistics(softmax.finish(lag, problem), problem, work,
                                                       math_slab_offset());
      scale_rows(o, lag.factors[0] * scales.factors[0], lag.factors[1] * scales.factors[1]);
      params.results.store_output<Element>(o, scales, problem, work, math_slab_offset());
      shared.work_ring.release(work_at);
    }
  }

 private:
  // A quad shares two rows, and each of its lanes has 8 of every 32 channels.
  DEVICE void round_queries(const Work& work, RowScale (&rows)[2]) {
    const Problem& problem = params.problem;
    const Range seen = work.band.seen_by_any(0, work.band.rows);
    const bool needs_offset = kChangesScores || kSinks || kReturnsMax || params.results.lse.data;
    const float* centre = params.rounded.centre(first_tile(params, work));
    auto& q = shared.q[shared.q_ring.acquire(q_at)];
    const auto for_each_vector = [&](int row, auto use) {
      UNROLL for (int first = 0; first < kHeadDim; first += 32) {
        const int column = first + lane_index() % 4 * 8;
        const uint4 vector = *reinterpret_cast<const uint4*>(q.vector(row, column));
        float values[8];
        UNROLL for (int i = 0; i < 8; ++i) values[i] = element<Element>(vector, i);
        use(column, values);
      }
    };
    UNROLL for (int half = 0; half < 2; ++half) {
      const int row = math_slab_offset() + slab_row(half);
      Peak peak;
      float offset = 0;
      for_each_vector(row, [&](int, const float (&values)[8]) {
        UNROLL for (int i = 0; i < 8; ++i) peak.take(values[i]);
      });
      if (needs_offset && seen.begin < seen.end) {
        for_each_vector(row, [&](int column, const float (&values)[8]) {
          UNROLL for (int i = 0; i < 8; i += 4) {
            const float4 part = *reinterpret_cast<const float4*>(centre + column + i);
            offset += values[i] * part.x + values[i + 1] * part.y + values[i + 2] * part.z +
                      values[i + 3] * part.w;
          }
        });
      }
      // The scale's sign goes into Q, so that the largest product is the largest score.
      const float largest = peak.among(4), factor = problem.sign * kLargestInteger / largest;
      rows[half] = {largest * (1 / kLargestInteger), problem.sign * quad_sum(offset)};
      for_each_vector(row, [&](int column, const float (&values)[8]) {
        *reinterpret_cast<uint2*>(shared.rounded_q.vector(row, column)) =
            round_to_integers(values, factor);
      });
    }
    fence_async_proxy();
    shared.q_ring.release(q_at);
    barrier_wait(1 + group, kGroupThreads);
  }

  DEVICE void step(const Work& work, TileSoftmax& softmax) {
    const int stage = shared.k_ring.acquire(k_at);
    const Visit visit = shared.visits[stage];
    const TileScales scales = shared.scales[stage];
    if (warp_uniform(visit.masked) && warp_uniform(sees_nothing(work, visit))) {
      shared.k_ring.release(k_at);
      shared.v_ring.acquire(v_at);
      return shared.v_ring.release(v_at);
    }
    int s[kTileK / 2];
    start_product(s, shared.rounded_q.rows(group * kGroupRows), shared.k[stage].rows());
    shared.v_ring.acquire(v_at);
    finish_products<0>(s);
    shared.k_ring.release(k_at);
    softmax.update(s, scales.key, p, o, params.problem, Slab{work, visit, math_slab_offset()});
    add_values(softmax, softmax.factor(0) * scales.value, softmax.factor(1) * scales.value);
  }

  // Whether a tile lies outside the band for all this warpgroup's rows.
  DEVICE bool sees_nothing(const Work& work, const Visit& visit) const {
    return work.band.misses(work.row + group * kGroupRows, kGroupRows, visit.column, kTileK);
  }

  // Adds P V to o, with each row times its factor, for the channels from kFirst on. The last span
  // also has the sums of P.
  template <int kFirst = 0>
  DEVICE void add_values(TileSoftmax& softmax, float top, float bottom) {
    constexpr bool kIsLast = kFirst + kSpan >= kValueDim;
    constexpr int kCount = (kIsLast ? kValueDim - kFirst : kSpan) / 2;
    float span[kCount + kIsLast * kSumChannels / 2];
    start_accumulating(span, p, shared.v[v_at.stage()].rows(kFirst), true);
    finish_products<0>(span, p);
    if constexpr (kIsLast) shared.v_ring.release(v_at);
    UNROLL for (int i = 0; i < kCount; ++i) {
      float& sum = o[kFirst / 2 + i];
      sum = fma(span[i], half_of(i) ? bottom : top, sum);
      if constexpr (!kIsLast) pin(sum);  // so that the next span can have these registers
    }
    if constexpr (kIsLast) {
      softmax.count(span[kCount], span[kCount + 2]);
    } else {
      add_values<kFirst + kSpan>(softmax, top, bottom);
    }
  }

  const Params& params;
  Shared& shared;
  const int group;
  Cursor<kWorkStages> work_at;
  Cursor<kQStages> q_at;
  Cursor<kKvStages> k_at, v_at;
  float o[kValueDim / 2];
  TileSoftmax::Weights p;
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention_eight_bit_forward(const __grid_constant__ Params params) {
  Shared& shared = shared_memory<Shared>();
  if (threadIdx.x == 0) {
    constexpr int kMathWarps = kMathGroups * kGroupWarps;
    shared.work_ring.init(1, kMathWarps + 2);
    shared.q_ring.init(1, kMathWarps);
    shared.k_ring.init(1, kMathWarps);
    shared.v_ring.init(1, kMathWarps);
    shared.ending_ring.init(1, 1);
    fence_async_proxy();
  }
  __syncthreads();
  specialise<kMathGroups, kMathGroups == 2 ? 24 : 32>(
      [&] { open_works(params, shared); },
      [&](int group) __attribute__((always_inline)) { MathGroup(params, shared, group).run(); },
      [&](int warp) {
        if (warp == 1) feed<false>(params, shared, shared.k, shared.k_ring);
        if (warp == 2) feed<true>(params, shared, shared.v, shared.v_ring);
      });
}
