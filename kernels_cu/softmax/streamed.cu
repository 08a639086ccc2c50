// Softmax along an axis of any length. It is read twice, the second time from L2 if that fits.
//
// Algorithm. Tickets number the chunks of all groups. A block measures the chunk of its ticket, and
// then writes the one of `lag` tickets before. The lag is a little over one group, so that group
// has just been measured. Its chunks are written last to first, for L2 keeps the latest.
//
// Tiles. Any number of rounds of one chunk (share.cuh). The chunks' normalisers meet in global
// memory, and each writer merges its group's.
//
// Barriers. Block-wide ones round each merge, and a count of each group's measured chunks, which
// its writers wait for. They wait only for earlier tickets, and a block draws its ticket once it
// runs, so it does not matter how many blocks run at once or in which order they start.
//
// Words. A group is the softmaxes that a block works on together. Their axis is cut into chunks, a
// block each, and a chunk into rounds (share.cuh). A team is the threads that share a softmax, and
// its normaliser is its maximum and its sum (normaliser.cuh).
//
// Planner. cuflash/_softmax/planner.py.
#include "ptx/grid.cuh"
#include "softmax/share.cuh"

struct Params {
  Axis axis;
  Normaliser* of_chunks;  // for each chunk, one for each of its softmaxes
  int* tickets;           // zero at launch
  int* measured;          // the same, for each group
  u32 all_chunks, lag;
  u32 zero;  // see `keep_packed`
};

DEVICE Normaliser* of_chunk(const Params& params, u32 group, u32 chunk) {
  return params.of_chunks + i64(group * params.axis.chunks + chunk) * kSoftmaxes;
}

DEVICE void measure_chunk(const Params& params, u32 group, u32 chunk) {
  const Share share(params.axis, group, chunk);
  Normalisers normalisers;
  Vectors vectors;
  clear(normalisers);
  NO_UNROLL for (int round = 0; round < params.axis.rounds; ++round) {
    share.load(vectors, round);
    measure(normalisers, vectors, params.zero);
  }
  gather(of_chunk(params, group, chunk), normalisers, share.seat);
  __syncthreads();
  if (threadIdx.x == kThreads - 1) count_up(params.measured[group]);  // not the warp that waits
}

DEVICE void write_chunk(const Params& params, u32 group, u32 chunk) {
  const Share share(params.axis, group, chunk);
  Normalisers normalisers;
  Vectors vectors;
  share.load<kLastUse>(vectors, 0);
  if (threadIdx.x == 0) wait_for_count(params.measured[group], params.axis.chunks);
  __syncthreads();
  clear(normalisers);
  NO_UNROLL for (int other = member_index(); other < params.axis.chunks; other += kTeam) {
    UNROLL for (int i = 0; i < kOwn; ++i) {
      normalisers[i].merge(of_chunk(params, group, other)[share.seat.softmax_index(i)]);
    }
  }
  merge_over_team(normalisers, share.seat);
  NO_UNROLL for (int round = 0;;) {
    share.store<kLastUse>(vectors, round, normalisers);
    if (++round == params.axis.rounds) break;
    share.load<kLastUse>(vectors, round);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocks)
    softmax_streamed(const __grid_constant__ Params params) {
  u32& drawn = shared_memory<Shared>().ticket;
  if (threadIdx.x == 0) drawn = atomicAdd(params.tickets, 1);
  __syncthreads();
  const u32 ticket = drawn, earlier = ticket - params.lag, chunks = params.axis.chunks;
  if (ticket < params.all_chunks) measure_chunk(params, ticket / chunks, ticket % chunks);
  if (ticket >= params.lag) write_chunk(params, earlier / chunks, chunks - 1 - earlier % chunks);
}
