// An operand of 16-bit values that has one for each score, moved a tile at a time.
//
// The producer loads its tile by TMA, into a stage of the ring that brings the Visit. Each warp
// then reads its slab's part, in the layout of its scores, for `Slab::tiled`. Without kScoreTiles
// all this is nothing, and features read such an operand an element at a time.
#pragma once
#include "attention/common/walk.cuh"
#include "attention/sources/tma_tensor.cuh"
#include "hopper/ring.cuh"
#include "hopper/tile.cuh"

template <bool kKeyRows, int kQueries, int kKeys, int kStages>
class ScoreTiles {
  using Tile = SharedTile<Element, kQueries, kScoreTiles ? kKeys : 32>;  // only its size counts

 public:
  static constexpr u32 kBytes = kScoreTiles * sizeof(Tile);
  using Fragment = u32[(kKeyRows ? kQueries : kKeys) / 4];

  // The map's axes are (key, query, plane). The call is not packed, so a tile starts on a vector's
  // edge, unless it is one in which nothing is visible.
  DEVICE void load(int stage, const TmaTensor& tensor, const Problem& problem, const Work& work,
                   const Visit& visit, Mbarrier& barrier) {
    const int plane = tensor.plane(problem, work.example, visit.head);
    const int query = kKeyRows ? visit.column : work.row;
    const int key = kKeyRows ? work.row : visit.column & ~7;
    UNROLL for (int panel = 0; panel < kScoreTiles * kKeys; panel += Tile::kPanelColumns) {
      tma_load(tiles[stage].bytes + Tile::offset(0, panel), tensor.map, barrier, key + panel, query,
               plane);
    }
  }

  // Afterwards the stage may be released, although `pairs` have not been used.
  DEVICE void read(int stage, int slab_offset, Fragment& pairs) {
    if constexpr (kScoreTiles) {
      tiles[stage].template load<kKeyRows>(slab_offset, pairs);
      fence_async_proxy();  // a barrier alone does not keep TMA's next write behind these reads
    }
  }

 private:
  Stages<Tile, kScoreTiles * kStages> tiles;
};
