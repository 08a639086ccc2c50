// The host's version of kernels_cu/ptx/e4m3.cuh. What is only declared is defined in runtime/.
#pragma once
#include "ptx/base.cuh"

struct e4m3 {
  u8 bits;
};

u16 pack_pair(e4m3, float low, float high);
u32 widen_pair(f16, u16 pair);
u32 widen_pair(bf16, u16 pair);

template <class T>
uint2 widen_four(T type, u32 word) {
  return {widen_pair(type, word), widen_pair(type, word >> 16)};
}
