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

// One read's terms in a warp's fragment. They must be added in order, by every lane.
template <mods::Varies kVaries, bool kKeyRows, int kValues>
class Terms {
  static_assert(kValues % 8 == 0);

 public:
  DEVICE Terms(const Problem& problem, const Trained& array, u32 example)
      : array(array),
        first(((blockIdx.x & (array.copies - 1)) * array.calls +
               (array.calls > 1 ? example / problem.examples_per_call : 0)) *
              array.size) {}

  // The two passes of a deterministic call group the terms differently, so a peak must be no
  // smaller than any one term in its group.
  DEVICE void add(int i, Real term, u32 place) {
    terms[i] = kTraining == kFindPeaks ? fabs(term) * array.headroom : term, places[i] = place;
    if constexpr (kVaries == (kKeyRows ? mods::kKey : mods::kQuery)) {
      add_to_row(i);
    } else if constexpr (kVaries == (kKeyRows ? mods::kQuery : mods::kKey)) {
      if (i % 8 == 7) add_columns(i - 7);
    } else {
      add_to_run(i);
    }
  }

 private:
  DEVICE void add_to_row(int i) {
    held[half_of(i)] += terms[i];
    if (i < kValues - 1) return;
    UNROLL for (int half = 0; half < 2; ++half) {
      send(places[2 * half], quad_sum(held[half]), lane_index() % 4 == 0);
    }
  }

  // Of the 16 x 16 square from value i on. Each trade halves the columns that a lane answers for.
  DEVICE void add_columns(int i) {
    Real sums[4];
    u32 at[4];
    UNROLL for (int n = 0; n < 4; ++n) {
      const int top = i + n / 2 * 4 + n % 2;
      sums[n] = terms[top] + terms[top + 2], at[n] = places[top];
    }
    UNROLL for (int kept = 2; kept > 0; --kept) {
      const bool upper = lane_index() & 8 * kept;
      UNROLL for (int n = 0; n < kept; ++n) {
        const Real got = __shfl_xor_sync(kAllLanes, upper ? sums[n] : sums[n + kept], 8 * kept);
        sums[n] = got + (upper ? sums[n + kept] : sums[n]), at[n] = upper ? at[n + kept] : at[n];
      }
    }
    send(at[0], sums[0] + __shfl_xor_sync(kAllLanes, sums[0], 4), !(lane_index() & 4));
  }

  // A lane holds its sum for as long as the place stays, as it does beyond a clipped table's ends.
  DEVICE void add_to_run(int i) {
    if constexpr (kVaries == mods::kDistance) {  // value i + 6 is 8 rows down and 8 columns on
      if (!half_of(i) && i + 6 < kValues) return;
      if (half_of(i) && i >= 6) terms[i] += terms[i - 6];
    }
    const bool moved = kVaries != mods::kNever && running && places[i] != held_place;
    if (kVaries != mods::kNever && running) send(held_place, held[0], moved);
    held[0] = moved ? terms[i] : held[0] + terms[i], held_place = places[i], running = true;
    if (i < kValues - 1) return;
    const bool alike = kVaries == mods::kNever ||
                       __all_sync(kAllLanes, held_place == u32(warp_uniform(held_place)));
    const Real sum = warp_sum(held[0]);
    send(held_place, alike ? sum : held[0], !alike || lane_index() == 0);
  }

  DEVICE void send(u32 place, Real sum, bool wanted) const {
    const u64 at = first + place;
    u8* const target = array.sums + at * (kTraining == kAddFloats ? sizeof(Real) : sizeof(i64));
    add_term<kTraining>(target, array.peaks + at, sum, wanted && sum != 0);
  }

  const Trained& array;
  const u32 first;
  Real terms[kValues], held[2] = {};
  u32 places[kValues], held_place = 0;
  bool running = false;
};

// The terms of every read, from kRead on.
template <bool kKeyRows, int kValues, int kRead = 0, bool kAny = (kRead < kReads)>
class Training {
 public:
  DEVICE Training(const Problem& problem, const Position& corner)
      : problem(problem),
        corner(corner),
        terms(problem, problem.trained[kRead], corner.example),
        others(problem, corner) {}

  // `dlogit` is the gradient of value i's logit. Unless that is `live`, the mod may be singular.
  DEVICE void add(int i, const Logit& logit, Real dlogit, bool live) {
    const Position at = corner.moved(queries_on<kKeyRows>(i), keys_on<kKeyRows>(i));
    const Read read = mods::Reads(problem, at, logit).read_<kRead>();
    terms.add(i, live ? dlogit * read.logit.slope : 0, read.place);
    others.add(i, logit, dlogit, live);
  }

 private:
  using Read = decltype(static_cast<mods::Reads*>(nullptr)->read_<kRead>());

  const Problem& problem;
  const Position corner;
  Terms<Read::kVaries, kKeyRows, kValues> terms;
  Training<kKeyRows, kValues, kRead + 1> others;
};

template <bool kKeyRows, int kValues, int kRead>
class Training<kKeyRows, kValues, kRead, false> {
 public:
  DEVICE Training(const Problem&, const Position&) {}
  DEVICE void add(int, const Logit&, Real, bool) {}
};
