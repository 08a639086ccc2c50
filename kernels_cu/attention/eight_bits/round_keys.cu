// Rounds K and V to bytes for precision="8bit", in the form that eight_bits/rounded.cuh describes.
//
// A block takes one tile of K, or one of V. It holds that in registers while it finds the peak, so
// each is read once. A thread has the four keys that share a word of V's tile, and 8 of each 64
// channels.
//
// The centre is the mean of 32 keys, evenly spread over the sequence. Any vector near the true
// mean does as well, and each block can find this one for itself.
//
// Planner. cuflash/_attention/pipelines/eight_bit_forward.py.
#include "attention/eight_bits/rounded.cuh"
#include "tile/vector.cuh"

struct Params {
  Tensor k, v;
  Problem problem;
  Rounded rounded;
};

constexpr int kWarps = kThreads / 32;
constexpr int kBlocksTogether = PLANNED;  // on a multiprocessor
static_assert(kThreads == 256);

struct Shared {
  alignas(16) float centre[kHeadDim];
  float peaks[kWarps];
};
static_assert(sizeof(Shared) <= kSharedBytes);

// A thread's part of a tile that is kColumns wide.
template <int kColumns>
class Share {
 public:
  static constexpr int kRounds = (kColumns + 63) / 64;

  // `seen` counts from the tile's first row, which lies at `top`.
  DEVICE Share(const u8* top, i64 row_bytes, Range seen, int columns) : seen(seen) {
    UNROLL for (int round = 0; round < kRounds; ++round) {
      UNROLL for (int i = 0; i < 4; ++i) {
        const u8* source = top + key(i) * row_bytes + column(round) * sizeof(Element);
        vectors[round][i] =
            is_seen(i) && column(round) < columns ? load_vector<kLastUse>(source) : uint4{};
      }
    }
  }

  static DEVICE int word() { return threadIdx.x % 128 / 4; }
  static DEVICE int key(int i) { return word() / 4 * 16 + word() % 4 * 2 + i / 2 * 8 + i % 2; }
  static DEVICE int column(int round) {
    return 64 * round + threadIdx.x / 128 * 32 + threadIdx.x % 4 * 8;
  }
  DEVICE bool is_seen(int i) const { return seen.begin <= key(i) && key(i) < seen.end; }
  DEVICE float at(int round, int i, int channel) const {
    return element<Element>(vectors[round][i], channel);
  }

  // Calls `use(round)` for those in which this thread has columns.
  template <class Use>
  static DEVICE void for_each_round(Use use) {
    UNROLL for (int round = 0; round < kRounds; ++round) {
      if (64 * round + 64 <= kColumns || column(round) < kColumns) use(round);
    }
  }

  // The largest magnitude of `value(round, i, channel)` over the block.
  template <class Value>
  DEVICE float peak(Shared& shared, Value value) {
    Peak own, all;
    for_each_round([&](int round) {
      UNROLL for (int i = 0; i < 4; ++i) {
        if (!is_seen(i)) continue;
        UNROLL for (int channel = 0; channel < 8; ++channel) own.take(value(round, i, channel));
      }
    });
    const float of_warp = own.among(32);
    if (lane_index() == 0) shared.peaks[threadIdx.x / 32] = of_warp;
    __syncthreads();
    all.take(shared.peaks[lane_index() % kWarps]);
    for_each_round([&](int round) {  // or the values would be kept as floats
      for (uint4& vector : vectors[round])
        pin(vector.x), pin(vector.y), pin(vector.z), pin(vector.w);
    });
    return all.among(kWarps);
  }

 private:
  const Range seen;
  uint4 vectors[kRounds][4];
};

// Two channels of the centre for each lane of a warp. A sample that is not finite counts as 0, and
// so spoils only its own tile.
DEVICE float2 sampled_mean(const u8* channels, i64 row_bytes, Range seen) {
  const u32 own = seen.begin + u64(2 * lane_index() + 1) * u32(seen.end - seen.begin) / 64;
  float2 mean = {};
  NO_UNROLL for (int first = 0; first < 32; first += 16) {  // as many loads as registers allow
    u32 samples[16];
    UNROLL for (int i = 0; i < 16; ++i) {
      const u32 row = __shfl_sync(kAllLanes, own, first + i);
      samples[i] = *reinterpret_cast<const u32*>(channels + row * row_bytes);
    }
    UNROLL for (int i = 0; i < 16; ++i) {
      const float2 pair = unpack_pair(Element(), samples[i]);
      if (fabs(pair.x) < -minus_infinity()) mean.x = fma(pair.x, 1.0f / 32, mean.x);
      if (fabs(pair.y) < -minus_infinity()) mean.y = fma(pair.y, 1.0f / 32, mean.y);
    }
  }
  return mean;
}

DEVICE void round_keys(const Params& params, const Work& work, Range seen, i64 first) {
  const Problem& problem = params.problem;
  Shared& shared = shared_memory<Shared>();
  const u8* keys = params.k.at<u8>(problem, work.example, work.head, work.row_start);
  Share<kHeadDim> share(keys + work.row * params.k.row, params.k.row,
                        {seen.begin - work.row, seen.end - work.row}, problem.head_dim);
  if (warp_uniform(threadIdx.x / 32) * 64 < kHeadDim) {
    const int channel = 2 * threadIdx.x;
    const bool is_real = channel < problem.head_dim;
    float2 mean = sampled_mean(keys + is_real * channel * sizeof(Element), params.k.row, seen);
    if (!is_real) mean = {};
    if (channel < kHeadDim) *reinterpret_cast<float2*>(shared.centre + channel) = mean;
    if (channel < kHeadDim && work.row <= seen.begin)
      *reinterpret_cast<float2*>(params.rounded.centre(first) + channel) = mean;
  }
  __syncthreads();
  const auto centred = [&](int round, int i, int channel) {
    return share.at(round, i, channel) - shared.centre[share.column(round) + channel];
  };
  const float peak = share.peak(shared, centred), factor = kLargestInteger / peak;
  const i64 slot = first + work.row / kRoundedKeys;
  u8* const tile = params.rounded.key_tile(slot);
  if (threadIdx.x == 0) params.rounded.scales[slot].key = peak / kLargestInteger;
  share.for_each_round([&](int round) {
    float values[4][8];
    UNROLL for (int i = 0; i < 32; ++i) values[i / 8][i % 8] = centred(round, i / 8, i % 8);
    UNROLL for (int i = 0; i < 4; ++i) {
      *reinterpret_cast<uint2*>(tile + KeyTile::place(share.key(i), share.column(round))) =
          round_to_integers(values[i], share.is_seen(i) ? factor : 0);
    }
  });
}

DEVICE void round_values(const Params& params, const Work& work, Range seen, i64 first) {
  const Problem& problem = params.problem;
  Share<kValueDim> share(
      params.v.at<u8>(problem, work.example, work.head, work.row_start + work.row), params.v.row,
      {seen.begin - work.row, seen.end - work.row}, problem.value_dim);
  const float peak =
      share.peak(shared_memory<Shared>(), [&](auto... at) { return share.at(at...); });
  const float factor = kLargestFp8 / peak;
  const i64 slot = first + work.row / kRoundedKeys;
  const auto word = [tile = params.rounded.value_tile(slot)](int channel, int index) -> u32& {
    return *reinterpret_cast<u32*>(tile + ValueTile::place(channel, 4 * index));
  };
  if (threadIdx.x == 0) params.rounded.scales[slot].value = peak;
  share.for_each_round([&](int round) {
    UNROLL for (int channel = 0; channel < 8; ++channel) {
      const auto pair = [&](int i) -> u32 {
        return pack_pair(e4m3(), share.at(round, i, channel) * factor,
                         share.at(round, i + 1, channel) * factor);
      };
      word(share.column(round) + channel, share.word()) = pair(0) | pair(2) << 16;
    }
  });
  word(kValueDim + threadIdx.x / 32, lane_index()) = kLargestFp8Bits * 0x01010101u;
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksTogether)
    attention_round_keys(const __grid_constant__ Params params) {
  const Problem& problem = params.problem;
  const u32 key_heads = problem.heads / problem.group, slots = params.rounded.slots;
  const u32 head = blockIdx.x % key_heads, rest = blockIdx.x / key_heads;
  const Work work = Work::of<true, kRoundedKeys>(problem, rest / 2 / slots, head, rest / 2 % slots);
  const Range seen = work.band.transposed().seen_by_any(0, work.band.columns);
  if (max(work.row, seen.begin) >= min(work.row + kRoundedKeys, seen.end)) return;
  const i64 first = params.rounded.first(problem, work, head, work.row_start);
  rest % 2 ? round_values(params, work, seen, first) : round_keys(params, work, seen, first);
}
