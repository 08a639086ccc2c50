// From products to scores: where the band and the features meet a warp's fragment. Every kernel
// goes through here, and none names a feature.
#pragma once
#include "attention/common/walk.cuh"
#include "attention/features/logits.cuh"
#include "attention/features/stored_scales.cuh"
#include "attention/features/visibility.cuh"

// Where a warp's fragment lies in the score matrix.
struct Slab {
  const Work& work;
  Visit visit;
  int row;                       // relative to the work's first
  const u32* tiled = nullptr;    // with kScoreTiles, an operand's values, packed like the scores
  const int* queries = nullptr;  // with kGathered, the tile's

  DEVICE HeadAndRow own_row(const Problem& problem, int half) const {
    if constexpr (kGatheredRows) return {0, queries[row + slab_row(half)]};
    return unpack_row(problem, work.row + row + slab_row(half));
  }

  DEVICE int column(int offset) const {
    return kGatheredColumns ? queries[offset] : visit.column + offset;
  }

  // The position of this lane's first value in one of its rows. With kGathered, its query is 0.
  template <bool kKeyRows>
  DEVICE Position corner(const Problem& problem, int half = 0) const {
    const HeadAndRow own = own_row(problem, half);
    return work.position<kKeyRows>(problem, visit.head + own.head, kGatheredRows ? 0 : own.row,
                                   kGatheredColumns ? 0 : column(slab_column(0)));
  }

  // How far from the corner a query lies in its sequence, given how far it lies in the tile.
  DEVICE int apart(int in_tile) const {
    if constexpr (!kGathered) return in_tile;
    return queries[(kGatheredRows ? row + slab_row(0) : slab_column(0)) + in_tile];
  }
};

// The corner that value i is counted from: a lane's second row needs its own only if heads are
// packed.
DEVICE constexpr int corner_of(int i) { return kPacksHeads ? half_of(i) : 0; }

// How many queries and keys value i lies from that corner, in the tile.
template <bool kKeyRows>
DEVICE constexpr int queries_on(int i) {
  return kKeyRows ? i / 4 * 8 + i % 2 : 8 * (half_of(i) - corner_of(i));
}
template <bool kKeyRows>
DEVICE constexpr int keys_on(int i) {
  return queries_on<!kKeyRows>(i);
}

// Which of a lane's kValues are visible, as a bit for each value of each of its two rows.
template <bool kKeyRows, int kValues>
class Visibility {
  static_assert(kValues < 128);

 public:
  DEVICE Visibility(const Problem& problem, const Slab& slab) {
    if (!slab.visit.masked) return;
    UNROLL for (int half = 0; half < 2; ++half) {
      const Range seen = slab.work.band.seen_by_any(slab.own_row(problem, half).row, 1);
      bits[half] = kGatheredColumns ? among(seen, slab)
                                    : below(seen.end - slab.visit.column) &
                                          ~below(seen.begin - slab.visit.column);
    }
    if constexpr (kSparse) {
      if (slab.visit.masked & Visit::kByRules)
        for_each_rule(problem, [&](auto rule) { apply(rule, problem, slab); });
    }
  }

  DEVICE bool operator[](int i) const {
    const int bit = i / 4 * 2 + i % 2;
    return u32(bits[half_of(i)] >> bit / 32 * 32) & 1u << bit % 32;
  }

  template <class T>
  DEVICE void hide(T (&scores)[kValues], T hidden = minus_infinity()) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      UNROLL for (int i = 0; i < kValues; ++i) {
        if (half_of(i) == half && !(*this)[i]) scores[i] = hidden;
      }
    }
  }

 private:
  // The values whose column is below `limit`.
  static DEVICE u64 below(int limit) {
    const int reach = clamp(limit - slab_column(0), 0, 2 * kValues);
    return (1ull << (reach / 8 * 2 + min(reach % 8, 2))) - 1;
  }

  // The values whose gathered column is in `seen`.
  static DEVICE u64 among(Range seen, const Slab& slab) {
    u64 found = 0;
    UNROLL for (int bit = 0; bit < kValues / 2; ++bit) {
      const int column = slab.column(slab_column(bit / 2 * 4 + bit % 2));
      found |= u64(seen.begin <= column && column < seen.end) << bit;
    }
    return found;
  }

  // Few tiles come here, so the loop stays rolled. Rules are asked about real positions only.
  template <class Rule>
  DEVICE void apply(const Rule& rule, const Problem& problem, const Slab& slab) {
    const Work work = slab.work;
    const Slab copy = {work, slab.visit, slab.row, nullptr, slab.queries};
    NO_UNROLL for (int first = 0; first < kValues / 2; first += 4) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const HeadAndRow own = copy.own_row(problem, half);
        const int row = min(own.row, work.band.rows - 1);
        u32 hidden = 0;
        UNROLL for (int bit = 0; bit < 4; ++bit) {
          const int column = min(copy.column(4 * first + slab_column(bit / 2 * 4 + bit % 2)),
                                 work.band.columns - 1);
          hidden |= !rule.allows(
                        work.position<kKeyRows>(problem, slab.visit.head + own.head, row, column))
                    << bit;
        }
        bits[half] &= ~(u64(hidden) << first);
      }
    }
  }

  // A warp's rows mostly share one id. For each that they have, four ballots compare it with 128
  // columns', in the orders of a quad's four lanes.
  DEVICE void apply(const SegmentRule& rule, const Problem& problem, const Slab& slab) {
    const auto id_at = [&](bool of_row, int row, int column) {
      const Band& band = slab.work.band;
      const Position at = slab.work.position<kKeyRows>(problem, 0, min(row, band.rows - 1),
                                                       min(column, band.columns - 1));
      return of_row == kKeyRows ? rule.of_key(at) : rule.of_query(at);
    };
    int own[2];
    UNROLL for (int half = 0; half < 2; ++half) own[half] =
        id_at(true, slab.own_row(problem, half).row, 0);
    UNROLL for (int first = 0; first < kValues / 2; first += 32) {
      int others[4];
      UNROLL for (int lane = 0; lane < 4; ++lane) {
        const int bit = min(first + lane_index(), kValues / 2 - 1);
        others[lane] = id_at(false, 0, slab.column(bit / 2 * 8 + 2 * lane + bit % 2));
      }
      bool done[2] = {};
      NO_UNROLL while (const u32 lanes = __ballot_sync(kAllLanes, !(done[0] && done[1]))) {
        const int id = __shfl_sync(kAllLanes, done[0] ? own[1] : own[0], __ffs(lanes) - 1);
        u32 hidden = 0;
        UNROLL for (int lane = 0; lane < 4; ++lane) {
          const u32 differ = __ballot_sync(kAllLanes, others[lane] != id);
          if (lane == lane_index() % 4) hidden = differ;
        }
        UNROLL for (int half = 0; half < 2; ++half) {
          if (own[half] == id) bits[half] &= ~(u64(hidden) << first), done[half] = true;
        }
      }
    }
  }

  u64 bits[2] = {~0ull, ~0ull};
};

// Calls `take(i, logit)` for each product in order, if features change them.
template <bool kKeyRows, int kValues, class Take>
DEVICE void for_each_logit(const Real (&products)[kValues],
                           const Visibility<kKeyRows, kValues>& visible, const Problem& problem,
                           const Slab& slab, Take take) {
  const Logits logits[2] = {{problem, slab.corner<kKeyRows>(problem)},
                            {problem, slab.corner<kKeyRows>(problem, 1)}};
  UNROLL for (int i = 0; i < kValues; ++i) {
    const u16 tiled = kScoreTiles ? slab.tiled[i / 2] >> i % 2 * 16 : 0;
    take(i, logits[corner_of(i)].at(slab.apart(queries_on<kKeyRows>(i)), keys_on<kKeyRows>(i),
                                    products[i], visible[i], tiled));
  }
}

// Turns products into scores, whose weights are exp2(score * exponent_scale). If features change
// them, `observe(i, logit)` sees each one with its derivatives.
template <bool kKeyRows, int kValues, class Observe>
DEVICE void make_scores(Real (&scores)[kValues], const Problem& problem, const Slab& slab,
                        Observe observe) {
  if constexpr (kKeyScales) {
    const Real factor = key_scale(problem, slab.work.example, slab.visit.head);
    scale_rows(scores, factor, factor);
  }
  if constexpr (kChangesScores) {
    const Visibility<kKeyRows, kValues> visible(problem, slab);
    for_each_logit(scores, visible, problem, slab, [&](int i, const Logit& logit) {
      scores[i] = logit.value;
      observe(i, logit);
    });
    if (slab.visit.masked) visible.hide(scores);
  } else {
    if (problem.sign != 1) scale_rows(scores, problem.sign, problem.sign);
    if (slab.visit.masked) Visibility<kKeyRows, kValues>(problem, slab).hide(scores);
  }
}
