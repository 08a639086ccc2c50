// The one tile size that a pipeline shares with the passes that cut its keys and merge its parts.
#pragma once

constexpr int kTileQ = PLANNED;  // the queries in a tile, or with kPacksHeads its rows
