// For kernels that compute with the numbers of one type of array.
#pragma once
#include "ptx/base.cuh"

using Element = PLANNED;  // f16, bf16 or float: the operands' type in memory
