// What the shared headers need of their platform, for Apple silicon. Each `.metal` file is a library that starts here.
//
// Metal's names stay qualified, as many of them (`step`, `select`, `address`) are words of ours too.
#include <metal_stdlib>

#define DEVICE device
#define SHARED threadgroup
#define THREAD thread
#define CONSTANT constant
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("clang loop unroll(full)")
#define KEEP_ROLLED _Pragma("clang loop unroll(disable)")

typedef ulong Address;
typedef metal::atomic_uint Counter;

#include "../thread_id.h"

#ifndef KERNEL
#define KERNEL(name, Args, body, blocks)                                                          \
  [[max_total_threads_per_threadgroup(THREADS)]] kernel void name(                                \
      constant Args& args [[buffer(0)]], threadgroup uint4* workspace [[threadgroup(0)]],         \
      uint block [[threadgroup_position_in_grid]], uint index [[thread_index_in_threadgroup]]) { \
    body(args, place_of(block, index, reinterpret_cast<threadgroup uchar*>(workspace)));          \
  }
#endif

// The rows, keys and slices of the tiles in `attention.h`, which must fit in 32 KB. `gpu/driver/metal/capabilities.rs`
// has the same.
#define NARROW_TILE 16, 32, 1
#define MEDIUM_TILE 8, 16, 4
#define WIDE_TILE 8, 16, 4
#define EXACT_TILE 8, 8, 8

template <class T> INLINE device T* at(Address address) { return reinterpret_cast<device T*>(address); }

INLINE void barrier() { metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup); }
INLINE void warp_barrier() { metal::simdgroup_barrier(metal::mem_flags::mem_threadgroup); }
INLINE float exchange(float x, uint lane_mask) { return metal::simd_shuffle_xor(x, ushort(lane_mask)); }
INLINE uint from_lane(uint x, uint lane) { return metal::simd_shuffle(x, ushort(lane)); }
INLINE uint warp_highest(uint x) { return metal::simd_max(x); }
INLINE uint lanes_where(bool vote) { return uint(static_cast<metal::simd_vote::vote_t>(metal::simd_ballot(vote))); }

INLINE uint count_up(threadgroup Counter* counter) {
  return metal::atomic_fetch_add_explicit(counter, 1u, metal::memory_order_relaxed);
}
INLINE uint counter_value(threadgroup Counter* counter) {
  return metal::atomic_load_explicit(counter, metal::memory_order_relaxed);
}
INLINE void set_counter(threadgroup Counter* counter, uint value) {
  metal::atomic_store_explicit(counter, value, metal::memory_order_relaxed);
}

INLINE uint popcount_of(uint x) { return metal::popcount(x); }
INLINE uint funnel_shift(uint low, uint high, uint shift) { return low >> shift | high << 1 << (31 - shift); }
INLINE uint bits_of(float x) { return as_type<uint>(x); }
INLINE float float_of(uint bits) { return as_type<float>(bits); }
INLINE float half_value(uint bits) { return float(as_type<half>(ushort(bits))); }
INLINE uint half_bits(float x) { return as_type<ushort>(half(x)); }
INLINE float4 make_float4(float x, float y, float z, float w) { return float4(x, y, z, w); }
INLINE uint4 make_uint4(uint x, uint y, uint z, uint w) { return uint4(x, y, z, w); }
INLINE float4 signed_bytes(uint word) {
  const char4 bytes = as_type<char4>(word);
  return float4(float(bytes.x), float(bytes.y), float(bytes.z), float(bytes.w));
}

// Each byte of `codes`, which is below 16, becomes that byte of `table`.
INLINE uint look_up(uint4 table, uint codes) {
  uint values = 0;
  UNROLL for (uint shift = 0; shift < 32; shift += 8) {
    const uint code = codes >> shift;
    const uint word = code & 8 ? (code & 4 ? table.w : table.z) : (code & 4 ? table.y : table.x);
    values |= (word >> 8 * (code & 3) & 255) << shift;
  }
  return values;
}

INLINE float larger(float a, float b) { return metal::fmax(a, b); }
INLINE float magnitude(float x) { return metal::fabs(x); }
INLINE float nearest(float x) { return metal::rint(x); }
INLINE float fused(float a, float b, float c) { return metal::fma(a, b, c); }
INLINE float product_of(float a, float b) { return metal::fma(a, b, 0.0f); }
INLINE float inverse(float x) { return 1.0f / x; }
INLINE float inverse_root(float x) { return metal::precise::rsqrt(x); }
INLINE float exponential(float x) { return metal::precise::exp(x); }
INLINE float sine(float angle) { return metal::precise::sin(angle); }
INLINE float cosine(float angle) { return metal::precise::cos(angle); }

// A load needs only the alignment of its elements.
#define HAS_PACKED_LOADS
INLINE uint load_packed_word(Address from, uint index) {
  const packed_ushort2 halves = reinterpret_cast<device const packed_ushort2*>(from)[index];
  return as_type<uint>(ushort2(halves[0], halves[1]));
}
INLINE float4 load_packed_quad(Address from, uint index) {
  const packed_float4 values = reinterpret_cast<device const packed_float4*>(from)[index];
  return float4(values[0], values[1], values[2], values[3]);
}

INLINE void start_copy(threadgroup void* to, Address from) { *static_cast<threadgroup uint4*>(to) = *at<uint4>(from); }
INLINE void finish_copies() {}
INLINE void prefetch(Address) {}

#include "simdgroup_matrices.h"
#include "../args.h"
#include "../common.h"
