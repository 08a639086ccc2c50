// For kernels that compute with the numbers of one type of array.
#pragma once
#include "ptx/base.cuh"

using Element = PLANNED;  // the operands' type in memory: f16, bf16, float or matmul's bytes
