// Tensor cores truncate their sums, so one that grows for a million terms ends up too small. A long
// walk therefore starts its sums afresh after each run of columns, and adds what it had to a
// total, with ordinary rounding.
//
// The totals lie in the thread's local memory, so they take neither registers nor scratch. Whether
// a walk is long depends only on its own sequence, so a short one has the same bits in any batch.
#pragma once
#include "attention/common/work.cuh"

constexpr int kLongestPlainSum = 16384, kRunColumns = 4096;  // see planning/features.py

// A walk for dK and dV may cross the columns once for each of several `heads`. Only high precision
// counts them, for at a few thousand tokens it would slow most grouped calls.
DEVICE bool is_long(const Work& work, int heads = 1) {
  return kLongSums && work.band.columns * (kHighPrecision ? heads : 1) > kLongestPlainSum;
}

// Whether a walk that has made so many visits of kColumns should start afresh.
template <int kColumns, int kRun = kRunColumns>
DEVICE bool ends_run(const Work& work, u32 visits, int heads = 1) {
  constexpr int kVisits = kRun / (kColumns > 64 ? 128 : kColumns > 32 ? 64 : 32);
  return kLongSums && visits % kVisits == 0 && is_long(work, heads);
}

// A value that stays in local memory, because the compiler cannot tell where it lies. It must be a
// variable of its own, or whatever holds it would go there too.
template <class T>
class Local {
 public:
  DEVICE T& operator*() { return *reinterpret_cast<T*>(reinterpret_cast<u8*>(&value) + opaque(0)); }

 private:
  T value;
};

// The total of a fragment's earlier runs. Without kLongSums it is nothing.
template <int kValues>
class Total {
 public:
  // Adds the total, with each row times its factor, to the present run's sums.
  DEVICE void add_to(Real (&sums)[kValues], Real top = 1, Real bottom = 1) {
    if constexpr (kLongSums) {
      const Fragment& total = *local;
      UNROLL for (int i = 0; i < kValues; ++i) {
        // Or a wide head's loads would run ahead, into registers that are not there.
        if ((kHeadDim > 256 || kValueDim > 256) && i % 32 == 0) __syncwarp();
        sums[i] = fma(total.values[i], half_of(i) ? bottom : top, sums[i]);
      }
    }
  }

  DEVICE void set(const Real (&sums)[kValues]) {
    if constexpr (kLongSums) {
      Fragment& total = *local;
      UNROLL for (int i = 0; i < kValues; ++i) total.values[i] = sums[i];
    }
  }

  DEVICE void reset() { set({}); }

 private:
  struct alignas(16) Fragment {
    Real values[kLongSums ? kValues : 1];
  };

  Local<Fragment> local;
};
