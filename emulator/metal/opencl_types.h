// The part of Metal's library that is the same on every target of clang's C++ for OpenCL.
// That dialect has Metal's address spaces, `half` and vectors.
#pragma OPENCL EXTENSION cl_khr_fp16 : enable

#define device __global
#define threadgroup __local
#define thread __private
#define double "Metal has no double"

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;
typedef char char4 __attribute__((ext_vector_type(4)));
typedef ushort ushort2 __attribute__((ext_vector_type(2)));
typedef uint uint4 __attribute__((ext_vector_type(4)));
typedef float float4 __attribute__((ext_vector_type(4)));
typedef half half4 __attribute__((ext_vector_type(4)));
typedef ulong ulong2 __attribute__((ext_vector_type(2)));
typedef ushort packed_ushort2 __attribute__((ext_vector_type(2), aligned(2)));
typedef float packed_float4 __attribute__((ext_vector_type(4), aligned(4)));
#define float4(...) (float4)(__VA_ARGS__)
#define half4(...) (half4)(__VA_ARGS__)
#define ushort2(...) (ushort2)(__VA_ARGS__)
#define uint4(...) (uint4)(__VA_ARGS__)
#define ulong2(...) (ulong2)(__VA_ARGS__)

#define BUILTIN static inline __attribute__((always_inline))

template <class To, class From> BUILTIN To as_type(From from) { return __builtin_bit_cast(To, from); }

namespace metal {
BUILTIN uint popcount(uint x) { return __builtin_popcount(x); }
BUILTIN float fmax(float a, float b) { return __builtin_fmaxf(a, b); }
BUILTIN float fabs(float x) { return __builtin_fabsf(x); }
BUILTIN float rint(float x) { return __builtin_rintf(x); }
BUILTIN float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

// `mem_none` is left out, as it would not order memory and these barriers always do.
enum class mem_flags { mem_threadgroup };

struct simd_vote {
  typedef ulong vote_t;
  vote_t lanes;
  explicit operator vote_t() const { return lanes; }
};

struct atomic_uint { uint value; };
enum memory_order { memory_order_relaxed };
BUILTIN uint atomic_load_explicit(threadgroup atomic_uint* x, memory_order) { return x->value; }
BUILTIN void atomic_store_explicit(threadgroup atomic_uint* x, uint value, memory_order) { x->value = value; }
BUILTIN uint atomic_fetch_add_explicit(threadgroup atomic_uint* x, uint value, memory_order) {
  return __atomic_fetch_add(&x->value, value, __ATOMIC_RELAXED);
}

// Lane l holds row l / 4, in columns l % 4 * 2 and the next. Metal leaves that open, and no kernel relies on it.
template <class T, int Cols, int Rows> struct simdgroup_matrix {
  static_assert(Cols == 8 && Rows == 8, "Metal has 8 x 8 only");
  typedef T Pair __attribute__((ext_vector_type(2)));
  Pair elements;
};

template <class T, int Cols, int Rows> BUILTIN simdgroup_matrix<T, Cols, Rows> make_filled_simdgroup_matrix(T x) {
  return {x};
}
}
