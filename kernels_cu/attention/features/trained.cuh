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
  return fabs(slope) == 1 || gradient != 0 ? slope * gradient : 0;
}

// One read's terms in a warp's fragment.
template <bool kKeyRows, int kValues, int kRead>
class Terms {
  static_assert(kValues % 8 == 0);
  using Read = decltype(static_cast<mods::Reads*>(nullptr)->read_<kRead>());
  static constexpr mods::Varies kVaries = Read::kVaries;

 public:
  DEVICE Terms(const Problem& problem, const Position& corner) : problem(problem), corner(corner) {}

  // `dlogit` is the gradient of value i's logit. Where that is 0, the mod may be singular.
  DEVICE void set(int i, const Logit& logit, Real dlogit) {
    logits[i] = logit;
    terms[i] = through(read(i).logit.slope, dlogit);
    // The two passes of a deterministic call group the terms differently, so a peak must be no
    // smaller than any one term in its group.
    if constexpr (kTraining == kFindPeaks) terms[i] = fabs(terms[i]) * array().headroom;
  }

  // Every lane must call it.
  DEVICE void add_all() {
    // The places are found again, for no register was free to keep them.
    corner.i = opaque(corner.i), corner.j = opaque(corner.j);
    const u32 call = array().calls > 1 ? u32(corner.example) / problem.examples_per_call : 0;
    first = ((blockIdx.x & (array().copies - 1)) * array().calls + call) * array().size;
    if constexpr (kVaries == (kKeyRows ? mods::kKey : mods::kQuery)) {
      UNROLL for (int half = 0; half < 2; ++half) add_row(half);
    } else if constexpr (kVaries == (kKeyRows ? mods::kQuery : mods::kKey)) {
      UNROLL for (int i = 0; i < kValues; i += 8) add_columns(i);
    } else {
      add_runs();
    }
  }

 private:
  DEVICE const Trained& array() const { return problem.trained[kRead]; }
  DEVICE u32 place_of(int i) const { return read(i).place; }

  DEVICE Read read(int i) const {
    const Position at = corner.moved(queries_on<kKeyRows>(i), keys_on<kKeyRows>(i));
    return mods::Reads(problem, at, logits[i]).read_<kRead>();
  }

  DEVICE void add_row(int half) const {
    Real sum = 0;
    UNROLL for (int i = 2 * half; i < kValues; i += 4) sum += terms[i] + terms[i + 1];
    add(place_of(2 * half), quad_sum(sum), lane_index() % 4 == 0);
  }

  // Of the 16 x 16 square from value i on. Each trade halves the columns that a lane answers for.
  DEVICE void add_columns(int i) const {
    Real sums[4];
    u32 at[4];
    UNROLL for (int n = 0; n < 4; ++n) {
      const int top = i + n / 2 * 4 + n % 2;
      sums[n] = terms[top] + terms[top + 2], at[n] = place_of(top);
    }
    UNROLL for (int kept = 2; kept > 0; --kept) {
      const bool upper = lane_index() & 8 * kept;
      UNROLL for (int n = 0; n < kept; ++n) {
        const Real got = __shfl_xor_sync(kAllLanes, upper ? sums[n] : sums[n + kept], 8 * kept);
        sums[n] = got + (upper ? sums[n + kept] : sums[n]), at[n] = upper ? at[n + kept] : at[n];
      }
    }
    add(at[0], sums[0] + __shfl_xor_sync(kAllLanes, sums[0], 4), !(lane_index() & 4));
  }

  // A whole warp often has one place, as it does beyond the ends of a clipped table. If not, a lane
  // holds its sum for as long as its place stays.
  DEVICE void add_runs() const {
    // A lane's values:   0 1 . . 4 5 . . 8  9
    //                    2 3 . . 6 7 . . 10 11    8 rows down: 6 is on 0's diagonal
    const auto joins = [](int i) { return kVaries == mods::kDistance && half_of(i) && i >= 6; };
    const u32 common = warp_uniform(place_of(0));
    u32 differences = 0;
    Real sum = 0;
    UNROLL for (int i = 0; i < kValues; ++i) {
      sum += terms[i];
      if (!joins(i)) differences |= place_of(i) ^ common;
    }
    if (kVaries == mods::kNever || !__any_sync(kAllLanes, differences))
      return add(common, warp_sum(sum), lane_index() == 0);
    u32 place = place_of(0);
    sum = 0;
    UNROLL for (int i = 0; i < kValues; ++i) {
      if (joins(i)) continue;
      add(place, sum, place_of(i) != place);
      sum = (place_of(i) != place ? 0 : sum) + terms[i], place = place_of(i);
      if (i + 6 < kValues && joins(i + 6)) sum += terms[i + 6];
    }
    add(place, sum, true);
  }

  DEVICE void add(u32 place, Real sum, bool wanted) const {
    const u64 at = first + place;
    u8* const target = array().sums + at * (kTraining == kAddFloats ? sizeof(Real) : sizeof(i64));
    add_term<kTraining>(target, array().peaks + at, sum, wanted && sum != 0);
  }

  const Problem& problem;
  Position corner;
  Logit logits[kValues];  // kept only as far as a place depends on the score
  Real terms[kValues];
  u32 first;  // of this block's and this call's sums
};

// The Terms of every read, from kRead on.
template <bool kKeyRows, int kValues, int kRead = 0, bool kAny = (kRead < kReads)>
struct Training {
  Terms<kKeyRows, kValues, kRead> own;
  Training<kKeyRows, kValues, kRead + 1> others;

  DEVICE Training(const Problem& problem, const Position& corner)
      : own(problem, corner), others(problem, corner) {}

  template <class Use>
  DEVICE void for_each(Use use) {
    use(own), others.for_each(use);
  }
};

template <bool kKeyRows, int kValues, int kRead>
struct Training<kKeyRows, kValues, kRead, false> {
  DEVICE Training(const Problem&, const Position&) {}

  template <class Use>
  DEVICE void for_each(Use) {}
};
