// The kernels for CUDA, for every card since Ampere: what the shared headers need of their platform, and then those.
#include <cuda_fp16.h>

// Metal wants each pointer's address space named.
#define DEVICE
#define SHARED
#define THREAD
#define CONSTANT const
#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define KEEP_ROLLED _Pragma("unroll 1")

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long long Address;
typedef uint Counter;

#include "thread_id.h"

// `blocks` is how many should fit on a multiprocessor, which caps the registers.
#define KERNEL(name, Args, body, blocks)                                                               \
  extern "C" __global__ void __launch_bounds__(THREADS, blocks) name(const __grid_constant__ Args args) { \
    extern __shared__ uint4 workspace[];                                                               \
    body(args, place_of(blockIdx.x, threadIdx.x, reinterpret_cast<uchar*>(workspace)));                \
  }

// The rows, keys and slices of attention's tiles. `gpu/driver/cuda/device.rs` has the same.
#define NARROW_TILE 64, 64, 1
#define MEDIUM_TILE 64, 32, 1
#define WIDE_TILE 32, 32, 4
#define EXACT_TILE 16, 16, 8

// A plain cast: with `__cvta_global_to_generic` here, nvcc 13.0 never finishes.
template <class T> INLINE T* at(Address address) { return reinterpret_cast<T*>(address); }

INLINE void barrier() { __syncthreads(); }
INLINE void warp_barrier() { __syncwarp(); }
INLINE float exchange(float x, uint lane_mask) { return __shfl_xor_sync(~0u, x, lane_mask); }
INLINE uint from_lane(uint x, uint lane) { return __shfl_sync(~0u, x, lane); }
INLINE uint warp_highest(uint x) { return __reduce_max_sync(~0u, x); }
INLINE uint lanes_where(bool vote) { return __ballot_sync(~0u, vote); }

INLINE uint count_up(Counter* counter) { return atomicAdd(counter, 1); }
INLINE uint counter_value(Counter* counter) { return *counter; }
INLINE void set_counter(Counter* counter, uint value) { *counter = value; }

INLINE uint popcount_of(uint x) { return __popc(x); }
INLINE uint funnel_shift(uint low, uint high, uint shift) { return __funnelshift_r(low, high, shift); }
INLINE uint bits_of(float x) { return __float_as_uint(x); }
INLINE float float_of(uint bits) { return __uint_as_float(bits); }
INLINE float half_value(uint bits) { return __half2float(__ushort_as_half(ushort(bits))); }
INLINE uint half_bits(float x) { return __half_as_ushort(__float2half_rn(x)); }
INLINE float4 signed_bytes(uint word) {
  return make_float4(short(word << 8) >> 8, short(word) >> 8, int(word << 8) >> 24, int(word) >> 24);
}

// Each byte of `codes`, which is below 16, becomes that byte of `table`.
INLINE uint look_up(uint4 table, uint codes) {
  const uint selectors = __byte_perm(codes | codes >> 4, 0, 0x20) & 0x7777;
  const uint is_high = (codes >> 3 & 0x01010101) * 0xff;
  return (__byte_perm(table.x, table.y, selectors) & ~is_high) | (__byte_perm(table.z, table.w, selectors) & is_high);
}

INLINE float larger(float a, float b) { return fmaxf(a, b); }
INLINE float magnitude(float x) { return fabsf(x); }
INLINE float nearest(float x) { return rintf(x); }
INLINE float fused(float a, float b, float c) { return __fmaf_rn(a, b, c); }
INLINE float product_of(float a, float b) { return __fmul_rn(a, b); }
INLINE float inverse(float x) { return __fdividef(1, x); }
INLINE float inverse_root(float x) { return rsqrtf(x); }
INLINE float exponential(float x) { return __expf(x); }
// The angle must be within half a turn of zero.
INLINE float sine(float angle) { return __sinf(angle); }
INLINE float cosine(float angle) { return __cosf(angle); }

INLINE uint shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Copies sixteen bytes, which arrive by the next `finish_copies`.
INLINE void start_copy(void* to, Address from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}
INLINE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Asks for the bytes at an address to be brought into the L2 cache. It takes no register, and nothing waits for it.
INLINE void prefetch(Address from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

#define HAS_INTEGER_PRODUCTS
// Each block of the experts' first mat-vec chooses the experts, which saves a launch.
#define MATVEC_CHOOSES_EXPERTS

#include "tensor_cores.cuh"
#include "args.h"
#include "common.h"
#include "formats.h"
#include "inputs.h"
#include "norm.h"
#include "routing.h"
#include "matvec.h"
#include "tiles.cuh"
#include "rope.h"
#include "rows.h"
#include "jobs.cuh"
#include "scores.h"
#include "attention.h"
#include "merge.h"
#include "indexer.h"
#include "select.h"
#include "delta.h"
#include "streams.h"
#include "expansion.cuh"

KERNEL(group_by_expert, Grouping, group_pairs, 1)
