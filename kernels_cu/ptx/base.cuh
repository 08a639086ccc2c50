// Scalar types, and the instructions that every supported GPU has.
//
// All inline assembly lives in ptx/. The emulator in tests/ swaps this folder for host code, so
// the rest of the source must stay plain C++17 plus CUDA's built-in variables and intrinsics.
#pragma once

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

// Confirms what cuflash/_cuda/structs.py has read. NVRTC has no offsetof.
#define ASSERT_FIELD(T, field, offset, size) \
  static_assert(__INTADDR__(&((T*)0)->field) == offset && sizeof(T::field) == size, #T "::" #field)

using s8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

// Storage only: arithmetic happens in float or on the tensor cores.
struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};

// The block's dynamic shared memory, which starts on a 1024-byte boundary.
template <class Layout>
DEVICE Layout& shared_memory() {
  extern __shared__ __align__(1024) u8 dynamic_shared[];
  return *reinterpret_cast<Layout*>(dynamic_shared);
}

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// The same value, but nothing computed from it can be hoisted out of the enclosing loop.
DEVICE i64 opaque(i64 value) {
  asm volatile("" : "+l"(value));
  return value;
}

DEVICE float exp2_approx(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEVICE float log2_approx(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEVICE float reciprocal_approx(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Two floats rounded to nearest into one register, `low` in the low half; and back.
DEVICE u32 pack_pair(f16, float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE u32 pack_pair(bf16, float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE float2 unpack_pair(f16, u32 pair) {
  float2 values;
  asm("{.reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
      : "=f"(values.x), "=f"(values.y)
      : "r"(pair));
  return values;
}

DEVICE float2 unpack_pair(bf16, u32 pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
}

// Atomic additions to global memory that return nothing, so nothing waits for them.
DEVICE void reduce_add(float* target, float value) {
  asm volatile("red.relaxed.gpu.global.add.f32 [%0], %1;" ::"l"(target), "f"(value) : "memory");
}

// With a predicate, where an `if` would become a branch.
DEVICE void reduce_add_if(bool wanted, float* target, float value) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %2, 0; @p red.relaxed.gpu.global.add.f32 [%0], %1;}" ::"l"(
          target),
      "f"(value), "r"(int(wanted)));
}

// From sm_90 on.
DEVICE void reduce_add(float4* target, float4 value) {
  asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(target),
               "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w)
               : "memory");
}
