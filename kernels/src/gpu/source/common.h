// Arithmetic and reductions that several kernels use.

// Stands for minus infinity. Unlike that, it can be subtracted from itself.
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
INLINE float4 added(float4 a, float4 b) { return make_float4(a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w); }
INLINE float4 times(float4 a, float4 b) { return make_float4(a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w); }
INLINE float4 all_four(float x) { return make_float4(x, x, x, x); }
INLINE float value_of(float4 x, uint i) { return i == 0 ? x.x : i == 1 ? x.y : i == 2 ? x.z : x.w; }

// Rounds to f16. A value that is too large becomes the largest, and a NaN stays one.
INLINE uint to_half(float x) { return half_bits(clamped(x, 65504)); }

// Integers that compare as the floats do.
INLINE uint ordered(float x) { return bits_of(x) ^ (uint(int(bits_of(x)) >> 31) | 0x80000000); }
INLINE float unordered(uint key) { return float_of(key ^ (uint(int(~key) >> 31) | 0x80000000)); }

template <class T> INLINE SHARED T* shared_at(ThreadId tid, uint offset) {
  return reinterpret_cast<SHARED T*>(tid.workspace + offset);
}

template <class T> INLINE Address advance(Address start, Address count) { return start + count * sizeof(T); }

INLINE Address row_address(CONSTANT Rows& rows, uint token, uint head) {
  return advance<float>(rows.start, token * rows.token_stride + head * rows.head_stride);
}

// Four values from `col` on. Those past `cols` are zero.
INLINE float4 load_quad(Address row, uint col, uint cols) {
#ifdef HAS_PACKED_LOADS
  if (col + 4 <= cols) return load_packed_quad(row, col / 4);
#else
  if (row % sizeof(float4) == 0 && col + 4 <= cols) return at<float4>(row)[col / 4];
#endif
  float values[4];
  UNROLL for (uint i = 0; i < 4; i++) {
    values[i] = 0;
    if (col + i < cols) values[i] = at<float>(row)[col + i];
  }
  return make_float4(values[0], values[1], values[2], values[3]);
}

INLINE void store_quad(Address row, uint col, uint cols, float4 x) {
  if (row % sizeof(float4) == 0 && col + 4 <= cols) {
    at<float4>(row)[col / 4] = x;
    return;
  }
  UNROLL for (uint i = 0; i < 4; i++) {
    if (col + i < cols) at<float>(row)[col + i] = value_of(x, i);
  }
}

// A thread asks for this many quads of each input before it uses any, and so waits for memory once.
enum { BATCH = 2 };

// A thread's part of a row: quads that are `stride` columns apart.
struct Batch { float4 quads[BATCH]; };

// A row that is absent gives zeros.
INLINE Batch load_batch(Address row, uint col, uint stride, uint cols) {
  Batch batch;
  UNROLL for (uint i = 0; i < BATCH; i++) batch.quads[i] = load_quad(row, col + i * stride, row ? cols : 0);
  return batch;
}

INLINE Address optional_row(CONSTANT Rows& rows, uint token, uint head) {
  return rows.start ? row_address(rows, token, head) : 0;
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
