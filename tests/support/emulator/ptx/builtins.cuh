// What the CUDA compiler provides without a header.
#pragma once

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

namespace emulator {

struct Index {
  unsigned x;
};
[[gnu::const]] Index thread_index();
[[gnu::const]] Index block_index();
[[gnu::const]] Index grid_size();

unsigned long long shuffle(unsigned mask, unsigned long long value, int lane);

template <class To, class From>
To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}

}  // namespace emulator

#define threadIdx emulator::thread_index()
#define blockIdx emulator::block_index()
#define gridDim emulator::grid_size()

void __syncthreads();
void __syncwarp();
unsigned __ballot_sync(unsigned mask, bool vote);
inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote); }
inline bool __all_sync(unsigned mask, bool vote) { return !__ballot_sync(mask, !vote); }

template <class T>
T __shfl_sync(unsigned mask, T value, int lane) {
  union {
    unsigned long long bits;
    T value;
  } word{};
  word.value = value;
  word.bits = emulator::shuffle(mask, word.bits, lane);
  return word.value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip) {
  return __shfl_sync(mask, value, threadIdx.x ^ flip);
}

// Threads take turns only where they wait, so every access is atomic.
template <class T, class Step>
T atomicAdd(T* target, Step step) {
  const T old = *target;
  *target = old + T(step);
  return old;
}

inline void atomicMax(unsigned* target, unsigned value) {
  if (value > *target) *target = value;
}

inline uint4 __ldcs(const uint4* source) { return *source; }
inline void __stcs(uint4* target, uint4 value) { *target = value; }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  const unsigned long long bytes = 1ull * high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selectors >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

template <class T>
T __ldg(const T* source) {
  return *source;
}

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline unsigned __float_as_uint(float x) { return emulator::bit_cast<unsigned>(x); }
inline int __float_as_int(float x) { return emulator::bit_cast<int>(x); }
inline float __uint_as_float(unsigned x) { return emulator::bit_cast<float>(x); }
inline float __int_as_float(int x) { return emulator::bit_cast<float>(x); }

template <class A, class B>
constexpr auto min(A a, B b) {
  return b < a ? b : a;
}
template <class A, class B>
constexpr auto max(A a, B b) {
  return a < b ? b : a;
}

// CUDA has each of these for double, and for float both under that name and with an f added.
#define FUNCTION(name, parameters, arguments)          \
  extern "C" double name parameters(double) noexcept;  \
  extern "C" float name##f parameters(float) noexcept; \
  inline float name parameters(float) { return name##f arguments; }
#define ONE(T) (T x)
#define TWO(T) (T x, T y)
#define THREE(T) (T x, T y, T z)
FUNCTION(atan, ONE, (x))
FUNCTION(ceil, ONE, (x))
FUNCTION(copysign, TWO, (x, y))
FUNCTION(cosh, ONE, (x))
FUNCTION(exp, ONE, (x))
FUNCTION(exp2, ONE, (x))
FUNCTION(expm1, ONE, (x))
FUNCTION(fabs, ONE, (x))
FUNCTION(floor, ONE, (x))
FUNCTION(log, ONE, (x))
FUNCTION(log1p, ONE, (x))
FUNCTION(log2, ONE, (x))
FUNCTION(rint, ONE, (x))
FUNCTION(sinh, ONE, (x))
FUNCTION(sqrt, ONE, (x))
FUNCTION(tanh, ONE, (x))
FUNCTION(trunc, ONE, (x))
FUNCTION(fmax, TWO, (x, y))
FUNCTION(fmin, TWO, (x, y))
FUNCTION(fmod, TWO, (x, y))
FUNCTION(pow, TWO, (x, y))
FUNCTION(fma, THREE, (x, y, z))
#undef FUNCTION
#undef ONE
#undef TWO
#undef THREE

template <class T>
T sinpi(T x) {
  return T(__builtin_sin(3.141592653589793 * x));
}
template <class T>
T cospi(T x) {
  return T(__builtin_cos(3.141592653589793 * x));
}
inline void sincospif(float x, float* sine, float* cosine) { *sine = sinpi(x), *cosine = cospi(x); }
template <class T>
T rsqrt(T x) {
  return 1 / sqrt(x);
}

// Out of line, so that it is never fused with an addition.
float __fmul_rn(float a, float b);
inline float __fsub_rn(float a, float b) { return __fmul_rn(a, 1) - b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
double __dmul_rn(double a, double b);
inline double __dsub_rn(double a, double b) { return __dmul_rn(a, 1) - b; }
