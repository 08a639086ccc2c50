// The host's version of kernels_cu/ptx/base.cuh. What is only declared is defined in runtime/.
#pragma once
#include "ptx/builtins.cuh"

#define DEVICE inline
#define UNROLL
#define NO_UNROLL
#define ASSERT_FIELD(T, field, offset, size) \
  static_assert(__builtin_offsetof(T, field) == offset && sizeof(T::field) == size, #T "::" #field)

using s8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};

namespace emulator {

[[gnu::const]] void* shared_start();

// Defined after the kernel, by build.py.
void enter_kernel(const void* params);
extern const u64 params_bytes;

}  // namespace emulator

template <class Layout>
Layout& shared_memory() {
  return *static_cast<Layout*>(emulator::shared_start());
}

u32 shared_address(const void* pointer);

inline i64 opaque(i64 value) { return value; }

inline float exp2_approx(float x) { return __builtin_exp2f(x); }
inline float log2_approx(float x) {
  return __builtin_log2f(__fmul_rn(x, 1));
}  // flushes subnormals
inline float reciprocal_approx(float x) { return 1 / x; }

u32 pack_pair(f16, float low, float high);
u32 pack_pair(bf16, float low, float high);
float2 unpack_pair(f16, u32 pair);
float2 unpack_pair(bf16, u32 pair);

inline void reduce_add(float* target, float value) { *target += value; }

inline void reduce_add_if(bool wanted, float* target, float value) {
  if (wanted) *target += value;
}

inline void reduce_add(float4* target, float4 value) {
  *target = {target->x + value.x, target->y + value.y, target->z + value.z, target->w + value.w};
}
