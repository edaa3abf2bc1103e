// Arithmetic and reductions that several kernels use.

// Stands for minus infinity, which Metal's fast arithmetic does not have.
#define LOWEST (-3e38f)

INLINE uint min_of(uint a, uint b) { return a < b ? a : b; }
INLINE uint max_of(uint a, uint b) { return a < b ? b : a; }
INLINE uint div_ceil(uint a, uint b) { return (a + b - 1) / b; }
INLINE uint round_up(uint a, uint b) { return div_ceil(a, b) * b; }
INLINE float sigmoid(float x) { return inverse(1 + exponential(-x)); }
INLINE float silu(float x) { return x * sigmoid(x); }
// Unlike `larger`, these keep a NaN.
INLINE float capped(float x, float limit) { return x > limit ? limit : x; }
INLINE float clamped(float x, float limit) { return x < -limit ? -limit : capped(x, limit); }
INLINE float sum_of(float4 x) { return x.x + x.y + (x.z + x.w); }

// Rounds to f16. A value that is too large becomes the largest, and a NaN stays one.
INLINE uint to_half(float x) { return half_bits(clamped(x, 65504)); }

// Integers that compare as the floats do.
INLINE uint ordered(float x) { return bits_of(x) ^ (uint(int(bits_of(x)) >> 31) | 0x80000000); }

template <class T> INLINE SHARED T* shared_at(ThreadId tid, uint offset) {
  return reinterpret_cast<SHARED T*>(tid.workspace + offset);
}

template <class T> INLINE Address advance(Address start, Address count) { return start + count * sizeof(T); }

INLINE Address row_address(CONSTANT Rows& rows, uint token, uint head) {
  return advance<float>(rows.start, token * rows.token_stride + head * rows.head_stride);
}

// Reductions among `lanes` neighbours, a power of two. The whole warp must call these.
INLINE float lanes_sum(float x, uint lanes) {
  UNROLL for (uint step = 1; step < LANES; step *= 2) {
    if (step < lanes) x += exchange(x, step);
  }
  return x;
}

INLINE float lanes_max(float x, uint lanes) {
  UNROLL for (uint step = 1; step < LANES; step *= 2) {
    if (step < lanes) x = larger(x, exchange(x, step));
  }
  return x;
}

// The inclusive prefix sum over the warp's lanes.
INLINE uint running_sum(uint x, uint lane) {
  UNROLL for (uint step = 1; step < LANES; step *= 2) {
    const uint earlier = from_lane(x, (lane - step) % LANES);
    if (lane >= step) x += earlier;
  }
  return x;
}

// Reductions over the block. The whole block must call these, each call with `WARPS` floats of its own.
INLINE float block_sum(float x, SHARED float* by_warp, ThreadId tid) {
  x = lanes_sum(x, LANES);
  if (tid.lane == 0) by_warp[tid.warp] = x;
  barrier();
  return lanes_sum(by_warp[tid.lane % WARPS], WARPS);
}

INLINE float block_max(float x, SHARED float* by_warp, ThreadId tid) {
  x = lanes_max(x, LANES);
  if (tid.lane == 0) by_warp[tid.warp] = x;
  barrier();
  return lanes_max(by_warp[tid.lane % WARPS], WARPS);
}
