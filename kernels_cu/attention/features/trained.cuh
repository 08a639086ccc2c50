// The gradients of the arrays that a score mod reads, and of a head's own parameter.
//
// A read such as table[head][kv_pos - q_pos] gives each pair a term, which is the gradient of the
// pair's logit times the logit's derivative by that read, and a place in the array. Terms that are
// sure to share a place are summed in registers first, so that few atomics are left.
#pragma once
#include "attention/common/scores.cuh"
#include "attention/common/sums.cuh"

namespace mods {

// What a read's place can vary with, in one head of one sequence. kDistance is kv_pos - q_pos.
enum Varies { kNever, kQuery, kKey, kDistance, kPair };

template <Varies kWith>
struct Read {
  static constexpr Varies kVaries = kWith;
  Dual logit;  // with its derivative by the read
  u32 place;
};

DEVICE Dual trained(Real element) { return {element, 1}; }

template <class T, int kRank>
DEVICE Indexable<void, kRank> places(const Indexable<T, kRank>& of) {
  return {of.array, of.data};
}

struct Reads : Scope {
  const int own_head_;  // `head` counts those of other devices too
  const Logit& logit_;

  DEVICE Reads(const Problem& problem, const Position& at, const Logit& logit)
      : Scope(problem, at), own_head_(at.head), logit_(logit) {}

  DEVICE Read<kNever> of_head_() const {
    return {{0, logit_.head_slope * logit_.mod_slope}, u32(own_head_)};
  }

  // The plan's body returns a Read for each number.
  template <int kRead_>
  DEVICE auto read_() const {
    const Dual score = logit_.before_mod;
#include "plan/reads"
  }
};

}  // namespace mods

// `chain`, with no guard where the compiler can see that the slope is 1 or -1, as it mostly is.
DEVICE Real through(Real slope, Real gradient) {
  return (gradient == 0 ? copysign(Real(1), slope) : slope) * gradient;
}

// One read's terms in a warp's fragment.
template <bool kKeyRows, int kValues, int kRead>
class Terms {
  static_assert(kValues % 8 == 0);
  using Read = decltype(static_cast<mods::Reads*>(nullptr)->read_<kRead>());
  // Gathered queries lie on no diagonals.
  static constexpr mods::Varies kVaries =
      kGathered && Read::kVaries == mods::kDistance ? mods::kPair : Read::kVaries;
  static constexpr mods::Varies kByRow = kKeyRows ? mods::kKey : mods::kQuery,
                                kByColumn = kKeyRows ? mods::kQuery : mods::kKey;

 public:
  DEVICE Terms(const Problem& problem, const Slab& slab)
      : problem(problem), slab(slab), corner(slab.corner<kKeyRows>(problem)) {}

  // `dlogit` is the gradient of value i's logit. Where that is 0, the mod may be singular.
  DEVICE void set(int i, const Logit& logit, Real dlogit) {
    logits[i] = logit;
    Real term = through(read(i).logit.slope, dlogit);
    // The two passes of a deterministic call group the terms differently, so a peak must be no
    // smaller than any one term in its group.
    if constexpr (kTraining == kFindPeaks) term = fabs(term) * array().headroom;
    sums[slot(i)] = slot(i) == i ? term : sums[slot(i)] + term;
  }

  // Every lane must call it.
  DEVICE void add_all() {
    // The places are found again, for no register was free to keep them.
    corner.i = opaque(corner.i), corner.j = opaque(corner.j);
    const u32 call = kMapped ? u32(corner.example) / problem.examples_per_call : 0;
    first = ((blockIdx.x & (array().copies - 1)) * array().calls + call) * array().size;
    if constexpr (kVaries == mods::kNever) {
      add(place_at(0, 0), warp_sum(sums[0] + sums[2]), lane_index() == 0);
    } else if constexpr (kVaries == kByRow) {
      add_rows();
    } else if constexpr (kVaries == kByColumn) {
      add_columns();
    } else {
      add_runs();
    }
  }

 private:
  // The first of a lane's values whose place is sure to be value i's. Its slot takes their sum.
  //
  //   0 1 . . 4 5 . . 8  9
  //   2 3 . . 6 7 . . 10 11    8 rows down: 6 is on 0's diagonal
  static DEVICE constexpr int slot(int i) {
    if (kVaries == mods::kNever || kVaries == kByRow) return 2 * half_of(i);
    if (kVaries == kByColumn) return i - 2 * half_of(i);
    return kVaries == mods::kDistance && half_of(i) && i >= 6 ? i - 6 : i;
  }

  DEVICE const Trained& array() const { return problem.trained[kRead]; }
  DEVICE u32 place_of(int i) const { return read(i).place; }

  // So many rows and columns from the corner, of a read that does not depend on the score.
  DEVICE u32 place_at(int rows, int columns) const {
    const Position at = kKeyRows ? corner.moved(slab.apart(columns), rows)
                                 : corner.moved(slab.apart(rows), columns);
    return mods::Reads(problem, at, Logit{}).read_<kRead>().place;
  }

  DEVICE Read read(int i) const {
    const Position at = corner.moved(slab.apart(queries_on<kKeyRows>(i)), keys_on<kKeyRows>(i));
    return mods::Reads(problem, at, logits[i]).read_<kRead>();
  }

  // Of a lane's two rows. Even lanes end with the first, and odd ones with the second.
  DEVICE void add_rows() const {
    const Real own = traded(sums[0], sums[2], 1);
    add(place_at(lane_index() % 2 * 8, 0), own + __shfl_xor_sync(kAllLanes, own, 2),
        !(lane_index() & 2));
  }

  // Eight lanes share eight of each 32 columns, and each ends with one of them.
  DEVICE void add_columns() const {
    constexpr int kSpans = (kValues + 15) / 16;
    Real spans[kSpans][8] = {};
    UNROLL for (int n = 0; n < kValues / 2; ++n) spans[n / 8][n % 8] = sums[n / 2 * 4 + n % 2];
    UNROLL for (int kept = 4; kept > 0; kept /= 2) {
      UNROLL for (auto& span : spans) {
        UNROLL for (int n = 0; n < kept; ++n) span[n] = traded(span[n], span[n + kept], 4 * kept);
      }
    }
    const int column = lane_index() / 8 * 8 + lane_index() / 4 % 2;
    UNROLL for (int n = 0; n < kSpans; ++n) add(place_at(0, 32 * n + column), spans[n][0], true);
  }

  // The two lanes that differ in `bit` add up their numbers. The lower gets the first sum.
  static DEVICE Real traded(Real first, Real second, int bit) {
    const bool upper = lane_index() & bit;
    return (upper ? second : first) + __shfl_xor_sync(kAllLanes, upper ? first : second, bit);
  }

  // A whole warp often has one place, as it does beyond the ends of a clipped table. If not, a lane
  // holds its sum for as long as its place stays.
  DEVICE void add_runs() const {
    const u32 common = warp_uniform(place_of(0));
    u32 differences = 0;
    Real sum = 0;
    UNROLL for (int i = 0; i < kValues; ++i) {
      if (slot(i) == i) sum += sums[i], differences |= place_of(i) ^ common;
    }
    if (!__any_sync(kAllLanes, differences)) return add(common, warp_sum(sum), lane_index() == 0);
    u32 place = place_of(0);
    sum = 0;
    UNROLL for (int i = 0; i < kValues; ++i) {
      if (slot(i) != i) continue;
      add(place, sum, place_of(i) != place);
      sum = (place_of(i) != place ? 0 : sum) + sums[i], place = place_of(i);
    }
    add(place, sum, true);
  }

  DEVICE void add(u32 place, Real sum, bool wanted) const {
    const u64 at = first + place;
    u8* const target = array().sums + at * (kTraining == kAddFloats ? sizeof(Real) : sizeof(i64));
    add_term<kTraining>(target, array().peaks + at, sum, wanted && sum != 0);
  }

  const Problem& problem;
  const Slab& slab;
  Position corner;
  Logit logits[kValues];  // kept only as far as a place depends on the score
  Real sums[kValues];     // of the terms, by `slot`
  u32 first;              // of this block's and this call's sums
};

// The Terms of every read, from kRead on.
template <bool kKeyRows, int kValues, int kRead = 0, bool kAny = (kRead < kReads)>
struct Training {
  Terms<kKeyRows, kValues, kRead> own;
  Training<kKeyRows, kValues, kRead + 1> others;

  DEVICE Training(const Problem& problem, const Slab& slab)
      : own(problem, slab), others(problem, slab) {}

  template <class Use>
  DEVICE void for_each(Use use) {
    use(own), others.for_each(use);
  }
};

template <bool kKeyRows, int kValues, int kRead>
struct Training<kKeyRows, kValues, kRead, false> {
  DEVICE Training(const Problem&, const Slab&) {}

  template <class Use>
  DEVICE void for_each(Use) {}
};
