// The tile map, which summarise.cu writes: what the visibility rules leave of each tile.
#pragma once
#include "attention/common/work.cuh"

// A work's line of the tile map, of which only the words that meet its band exist. Word w has a bit
// for each of the tiles from 32 w on in its low half, set if the tile is live, and another in its
// high half, set if a rule hides some of it. If none is live, the high half is instead a number of
// words after it that are empty too. With kPacksHeads, `head` is a key head, and a tile is live if
// it is for any of the group.
template <int kColumns>
DEVICE u64* tile_map_line(const Problem& problem, const Work& work, int head) {
  const TileMap& map = problem.tile_map;
  const u32 first_word = u32(columns_seen(problem, work, 1).begin) / kColumns / 32;
  return map.words + work.example * map.example + head * map.head + work.tile * map.tile -
         first_word;
}

// A line, for kernels that need no count of their tiles. Without a map, all are live and mixed.
template <int kColumns>
class MapLine {
 public:
  DEVICE MapLine(const Problem& problem, const Work& work) {
    if (kSparse && problem.tile_map.words)
      line = tile_map_line<kColumns>(problem, work, u32(work.head) / rows_per_query(problem));
  }

  // One of several pieces of the tiles in the band.
  DEVICE Range piece(Range band, int index, int pieces) const { return band.piece(index, pieces); }

  // The first live tile from `tile` on, or one from `end` on.
  DEVICE int first_live(int tile, int end) const {
    for (; kSparse && line && tile < end; tile = (tile | 31) + 1) {
      if (const u32 bits = u32(line[tile / 32]) >> tile % 32) return tile + __ffs(bits) - 1;
    }
    return tile;
  }

  DEVICE bool is_mixed(int tile) const {
    return kSparse && (!line || line[tile / 32] >> (32 + tile % 32) & 1);
  }

 private:
  const u64* line = nullptr;
};
