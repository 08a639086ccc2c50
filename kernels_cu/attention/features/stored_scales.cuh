// The scales of FP8 keys and values. A key head has one of each, so they multiply whole products,
// and never an element. A k_scale that is one number on the host is part of problem.scale.
#pragma once
#include "attention/common/problem.cuh"

// What multiplies a query head's Q K^T.
DEVICE Real key_scale(const Problem& problem, int example, u32 head) {
  return problem.at<float>(problem.k_scales, example, head / problem.group);
}

// And its output.
DEVICE Real value_scale(const Problem& problem, int example, u32 head) {
  return kValueScales ? problem.at<float>(problem.v_scales, example, head / problem.group)
                      : problem.v_scale;
}
