// The steps of jvp.cu, hvp.cu and the gathered kernels, which are one text for both families.
//
// Tiles. A block keeps tiles of rows and streams tiles of columns past them, all by cp.async. Each
// warp owns one slab of the rows. The families' tiles and fragments lie alike, so only the products
// differ: with kWgmma a warpgroup issues them together, and otherwise each warp runs its own.
//
// Barriers. One a step, which hands over this step's stage and frees the other. The next tiles then
// load under the whole step. If there is only one stage, a second barrier frees it.
#pragma once
#include "attention/common/tangents.cuh"
#include "attention/sources/plane.cuh"
#include "portable/product.cuh"
#include "ptx/sm90.cuh"

namespace hopper {  // its tiles have the same names as the portable ones
using ::pin;
#include "hopper/tile.cuh"
}  // namespace hopper

constexpr bool kWgmma = PLANNED;
constexpr int kStages = PLANNED;   // the tiles of each streamed array in shared memory
constexpr int kColumns = PLANNED;  // in such a tile
constexpr int kRows = kWarps * kSlabRows;
static_assert(kStages == 1 || kStages == 2);

DEVICE int slab_offset() { return threadIdx.x / 32 * kSlabRows; }

// The block starts copying one array's tile of the work's rows, or of a visit's columns.
template <class Tile>
DEVICE void load_rows(Tile& tile, const Tensor& tensor, int width, const Problem& problem,
                      const Work& work) {
  Plane{tensor, work.example, work.head, work.row_start, work.band.rows, width}.load(tile, problem,
                                                                                     work.row);
}

template <bool kKeyRows, class Tile>
DEVICE void load_columns(Tile& tile, const Tensor& tensor, int width, const Problem& problem,
                         const Work& work, const Visit& visit) {
  const int head = kKeyRows ? visit.head : u32(work.head) / problem.group;
  Plane{tensor, work.example, head, work.column_start, work.band.columns, width}.load(tile, problem,
                                                                                      visit.column);
}

// Afterwards every warp's products see what any thread has written to shared memory.
DEVICE void hand_over_tiles() {
  if constexpr (kWgmma) fence_async_proxy();
  __syncthreads();
}

// Calls `keep()`, and then for each visit `load(visit, stage)` and `step(visit, stage, ahead)`. A
// step calls `ahead()` once, early. `end_run()` is called as long_sums.cuh asks.
template <bool kKeyRows, class AnyWalk, class Keep, class Load, class Step, class EndRun>
DEVICE void take_steps(const Problem& problem, const Work& work, AnyWalk walk, Keep keep, Load load,
                       Step step, EndRun end_run) {
  const int steps = walk.remaining;
  Visit upcoming;
  const auto load_next = [&](int stage) {
    if (walk.remaining) load(upcoming = walk.next(), stage);
  };
  if (steps) keep();
  load_next(0);
  NO_UNROLL for (int done = 0; done < steps; ++done) {
    const int stage = done & (kStages - 1);
    copy_async_commit();
    copy_async_wait<0>();
    hand_over_tiles();
    step(Visit(upcoming), stage, [&] {
      if constexpr (kStages == 2) load_next(stage ^ 1);
    });
    if constexpr (kStages == 1) __syncthreads(), load_next(0);
    if (ends_run<kColumns>(work, done + 1, heads_visited<kKeyRows>(problem))) end_run();
  }
}

template <int kValues>
DEVICE auto& as_one_slab(Real (&values)[kValues]) {
  return reinterpret_cast<Real(&)[1][kValues]>(values);
}

template <class Tile>
DEVICE auto& for_wgmma(const Tile& tile) {
  return reinterpret_cast<const hopper::SharedTile<Element, Tile::kRows, Tile::kColumns>&>(tile);
}

// d = rows x columns^T, from a kept tile and a streamed one. With kAdds, d += that.
template <bool kAdds, int kValues, class Rows, class Columns>
struct TileProduct {
  Real (&d)[kValues];
  const Rows& rows;
  const Columns& columns;

  DEVICE void before() const {}
  DEVICE void after() const { hopper::pin(d); }

  DEVICE void issue() const {
    if constexpr (kWgmma) {
      const auto a = for_wgmma(rows).rows(warp_index() / hopper::kGroupWarps * hopper::kGroupRows);
      const auto b = for_wgmma(columns).rows();
      UNROLL for (int k = 0; k < Rows::kColumns; k += 16) {
        Wgmma<Element, 2 * kValues>::template from_shared<false, false>(
            d, a.descriptor(k), b.descriptor(k), kAdds || k > 0);
      }
    } else {
      multiply<kAdds>(as_one_slab(d), rows.template rows<kLeft>(slab_offset()),
                      columns.template rows<kRight>());
    }
  }
};

template <int kValues, class Rows, class Columns>
DEVICE auto assign(Real (&d)[kValues], const Rows& rows, const Columns& columns) {
  return TileProduct<false, kValues, Rows, Columns>{d, rows, columns};
}

template <int kValues, class Rows, class Columns>
DEVICE auto add(Real (&d)[kValues], const Rows& rows, const Columns& columns) {
  return TileProduct<true, kValues, Rows, Columns>{d, rows, columns};
}

// A fragment of a visit, as the left side of products.
template <int kValues>
struct LeftSide {
  Real (&values)[kValues];
  u32 pairs[kWeightParts * kValues / 2];  // with kWgmma

  DEVICE LeftSide(Real (&values)[kValues]) : values(values) {
    if constexpr (kWgmma) pack_fragment<Element>(pairs, values);
  }
};

// d += terms x columns, from the tile's column `first` on. Only mma.sync takes one but 0.
template <int kValues, class Columns>
struct FragmentProduct {
  Real (&d)[kValues];
  LeftSide<Columns::kRows / 2>& terms;
  const Columns& columns;
  int first;

  DEVICE void before() const { hopper::pin(d), hopper::pin(terms.pairs); }
  DEVICE void after() const { before(); }

  DEVICE void issue() const {
    if constexpr (kWgmma) {
      const auto b = for_wgmma(columns).columns();
      UNROLL for (int k = 0; k < kWeightParts * kColumns; k += 16) {
        Wgmma<Element, 2 * kValues>::template from_registers<true>(
            d, terms.pairs + k / 4, b.descriptor(k % kColumns), true);
      }
    } else {
      accumulate<kWeightParts>(as_one_slab(d), as_one_slab(terms.values),
                               columns.template columns<kRight>(first));
    }
  }
};

template <int kValues, int kTerms, class Columns>
DEVICE auto add(Real (&d)[kValues], LeftSide<kTerms>& terms, const Columns& columns,
                int first = 0) {
  return FragmentProduct<kValues, Columns>{d, terms, columns, first};
}

// Runs products in order, and `meanwhile()`, which must leave their operands alone.
template <class Meanwhile, class... Products>
DEVICE void run_products(Meanwhile meanwhile, Products... products) {
  if constexpr (kWgmma) {
    (products.before(), ...);
    wgmma_fence();
    (products.issue(), ...);
    wgmma_commit();
    meanwhile();
    wgmma_wait<0>();
    (products.after(), ...);
  } else {
    meanwhile();
    (products.issue(), ...);
  }
}
