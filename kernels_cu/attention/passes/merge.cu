// Merges attention results over disjoint keys: out = sum of exp(lse_i - lse) out_i.
//
// A thread takes 16 bytes of one output row, from every part. It is the online softmax again, with
// a part in place of a key and its lse in place of the logit. A launch reads up to kParts parts;
// where there are more, each thread hands its sums to itself in the next launch, through `carry`.
// There is no shared memory and there are no barriers.
#include "tile/element.cuh"
#include "tile/vector.cuh"

using Word = PLANNED;                // an unsigned integer as wide as an element
constexpr int kOuterAxes = PLANNED;  // before the last, once those that can be are merged
using Index = PLANNED;               // an unsigned integer that can count the grid's threads
constexpr int kParts = PLANNED;      // the most that one launch reads

constexpr int kRun = Row<Word>::kRun;
constexpr float kLowest = -3.4028234664e38f;  // a finite peak keeps -inf - -inf out

struct Sums {
  float peak, total, out[kRun];
};

struct Rows {
  u8* data;
  i64 strides[kOuterAxes], step;  // in bytes

  DEVICE u8* at(const Index (&row)[kOuterAxes]) const {
    i64 offset = 0;
    UNROLL for (int axis = 0; axis < kOuterAxes; ++axis) offset += i64(row[axis]) * strides[axis];
    return data + offset;
  }
};

struct Params {
  Rows outs[kParts], lses[kParts], out, lse;
  Sums* carry;
  i64 shape[kOuterAxes], columns;
  int parts, is_first, is_last;
};

union Vector {
  uint4 bits;
  Element values[kRun];
};

extern "C" __global__ void __launch_bounds__(kThreads)
    attention_merge(const __grid_constant__ Params params) {
  const Index thread = Index(blockIdx.x) * kThreads + threadIdx.x;
  const Index pieces = (params.columns + kRun - 1) / kRun;
  const i64 first = i64(thread % pieces) * kRun;
  Index row[kOuterAxes], rest = thread / pieces;
  UNROLL for (int axis = kOuterAxes - 1; axis >= 0; --axis) {
    row[axis] = rest % Index(params.shape[axis]);
    rest /= Index(params.shape[axis]);
  }
  if (rest) return;  // a spare thread of the last block

  Sums sums = {kLowest};
  if (!params.is_first) sums = params.carry[thread];
  for (int part = 0; part < params.parts; ++part) {
    const Rows& source = params.outs[part];
    const Vector vector = {Row<Word>{source.at(row), source.step, params.columns}.load(first, 0)};
    const float lse = *reinterpret_cast<const float*>(params.lses[part].at(row));
    if (lse < kLowest) continue;  // an empty part, whose output may hold anything
    const float peak = fmaxf(sums.peak, lse);
    const float shrink = exp2_approx((sums.peak - peak) * kLog2E);
    const float weight = exp2_approx((lse - peak) * kLog2E);
    sums.peak = peak;
    sums.total = shrink * sums.total + weight;
    UNROLL for (int i = 0; i < kRun; ++i) {
      sums.out[i] = shrink * sums.out[i] + weight * to_float(vector.values[i]);
    }
  }
  if (!params.is_last) {
    params.carry[thread] = sums;
    return;
  }

  const float scale = 1 / fmaxf(sums.total, 1);  // the peak adds 1, so only an empty row has less
  Vector merged;
  UNROLL for (int i = 0; i < kRun; ++i) merged.values[i] = from_float<Element>(sums.out[i] * scale);
  Row<Word>{params.out.at(row), params.out.step, params.columns}.store(first, merged.bits);
  if (first == 0) {
    *reinterpret_cast<float*>(params.lse.at(row)) = sums.peak + log2_approx(sums.total) * kLn2;
  }
}
