// Brings queries and cached rows into shared memory, and multiplies them. Attention and the indexer share this.
//
// `T` is half, or float for a cache in f32.

// The parts of a block's shared memory. `gpu/ops/attention.rs` adds up the same sizes.
template <class T, uint ROWS, uint KEYS> struct Workspace {
  enum {
    KEY_COLUMNS = KEYS / MATRIX_COLS,
    PRODUCTS = ROWS / MATRIX_ROWS * KEY_COLUMNS,
    // With fewer products than warps, each is cut along the width into slices that are summed afterwards.
    SLICES = uint(PRODUCTS) < uint(WARPS) ? uint(WARPS) / uint(PRODUCTS) : 1,
    SCORE_STRIDE = KEYS + 4,
    SHARE_STRIDE = KEYS + 16 / sizeof(T),
  };
  SHARED float* scores;   // [SLICES, ROWS, SCORE_STRIDE]
  SHARED T* shares;       // [ROWS, SHARE_STRIDE]
  SHARED float* factors;  // [ROWS, 8], as `scale_rows` takes them
  SHARED T* queries;      // [ROWS, stride]
  SHARED T* keys;         // [KEYS, stride], and then perhaps the values
  uint width, stride;
};

// Rows are padded with zeros to a multiple of 16 values. Sixteen bytes more keep them out of each other's banks.
template <class T> INLINE uint stride_for(uint width) { return round_up(width, 16) + 16 / sizeof(T); }

template <class T, uint ROWS, uint KEYS> INLINE void lay_out(THREAD Workspace<T, ROWS, KEYS>& space, uint width, ThreadId tid) {
  typedef Workspace<T, ROWS, KEYS> Space;
  space.width = round_up(width, 16);
  space.stride = stride_for<T>(width);
  space.scores = shared_at<float>(tid, 0);
  space.shares = reinterpret_cast<SHARED T*>(space.scores + Space::SLICES * ROWS * Space::SCORE_STRIDE);
  space.factors = reinterpret_cast<SHARED float*>(space.shares + ROWS * Space::SHARE_STRIDE);
  space.queries = reinterpret_cast<SHARED T*>(space.factors + ROWS * 8);
  space.keys = space.queries + ROWS * space.stride;
}

INLINE void store_one(SHARED float* to, float value) { *to = value; }
INLINE void store_one(SHARED half* to, float value) { *reinterpret_cast<SHARED ushort*>(to) = ushort(to_half(value)); }

INLINE void store_eight(SHARED float* to, THREAD const float* v) {
  reinterpret_cast<SHARED float4*>(to)[0] = make_float4(v[0], v[1], v[2], v[3]);
  reinterpret_cast<SHARED float4*>(to)[1] = make_float4(v[4], v[5], v[6], v[7]);
}

INLINE void store_eight(SHARED half* to, THREAD const float* v) {
  uint words[4];
  UNROLL for (uint i = 0; i < 4; i++) words[i] = to_half(v[2 * i]) | to_half(v[2 * i + 1]) << 16;
  *reinterpret_cast<SHARED uint4*>(to) = make_uint4(words[0], words[1], words[2], words[3]);
}

// The keys that a block goes through: those of a list, or the last of each `pool` positions from zero.
struct KeyList {
  Address pages;
  Address positions;
  uint count;
  uint pool;
};

INLINE KeyList keys_up_to(Address step, uint token, uint pool) {
  DEVICE const Token& found = at<Token>(step)[token];
  const KeyList list = {advance<uint>(step, found.pages), 0, (found.position + 1) / pool, pool};
  return list;
}

INLINE Address slot_of(KeyList list, uint key) {
  const uint position = list.positions ? at<uint>(list.positions)[key] : (key + 1) * list.pool - 1;
  return Address(at<uint>(list.pages)[position / PAGE_TOKENS]) * PAGE_TOKENS + position % PAGE_TOKENS;
}

// Split i has the keys from i times this on. A split has a page at least, so a short context leaves some empty.
INLINE uint split_length(uint keys, uint splits) { return round_up(div_ceil(keys, splits), PAGE_TOKENS); }

// Eight values of a cached row, from `col` on. Those past its end are zero.
template <class T> INLINE void load_eight(CONSTANT Cache& cache, Address row, uint col, SHARED T* to) {
  if (cache.format != ROWS_Q8 && cache.width % 8 == 0 && col < cache.width) {
    UNROLL for (uint i = 0; i < 8; i += 16 / sizeof(T)) start_copy(to + i, advance<T>(row, col + i));
    return;
  }
  float values[8];
  if (cache.format == ROWS_Q8) {
    const float scale = at<float>(row + q8_scales_offset(cache))[col / GROUP];
    UNROLL for (uint i = 0; i < 8; i += 4) {
      const float4 codes = signed_bytes(*at<uint>(row + col + i));
      values[i] = scale * codes.x;
      values[i + 1] = scale * codes.y;
      values[i + 2] = scale * codes.z;
      values[i + 3] = scale * codes.w;
    }
  } else {
    read_floats(values, cache.format == ROWS_F32 ? F32 : F16, row, col, cache.width);
  }
  store_eight(to, values);
}

// `KEYS` keys of the list from `first` on, a warp to each. Past the list's end there are zeros, as a slot that was
// never written may hold a NaN, and no share is small enough to hide that.
template <uint KEYS, class T>
INLINE void load_cached(CONSTANT Cache& cache, uint head, KeyList list, uint first, uint width, SHARED T* tile, ThreadId tid) {
  const uint stride = stride_for<T>(width);
  for (uint key = tid.warp; key < KEYS; key += WARPS) {
    if (first + key >= list.count) {
      const float zeros[8] = {};
      for (uint col = 8 * tid.lane; col < round_up(width, 16); col += 8 * LANES) store_eight(tile + key * stride + col, zeros);
      continue;
    }
    const Address row = cache.start + (slot_of(list, first + key) * cache.heads + head) * cache.row_bytes;
    for (uint col = 8 * tid.lane; col < round_up(width, 16); col += 8 * LANES) {
      load_eight(cache, row, col, tile + key * stride + col);
    }
  }
}

// Every key against the first `rows` queries, and the rest of their last strip.
template <class T, uint ROWS, uint KEYS>
INLINE void multiply_keys(THREAD const Workspace<T, ROWS, KEYS>& space, uint rows, ThreadId tid) {
  typedef Workspace<T, ROWS, KEYS> Space;
  for (uint task = tid.warp; task < uint(Space::PRODUCTS) * Space::SLICES; task += WARPS) {
    const uint slice = task / Space::PRODUCTS;
    const uint row = task % Space::PRODUCTS / Space::KEY_COLUMNS * MATRIX_ROWS;
    const uint key = task % Space::KEY_COLUMNS * MATRIX_COLS;
    if (row >= rows) continue;
    Sum sum = zero_sum();
    for (uint col = slice * Depth<T>::VALUE; col < space.width; col += uint(Space::SLICES) * Depth<T>::VALUE) {
      const Left<T> left = load_left(space.queries + row * space.stride + col, space.stride, tid.lane);
      multiply(sum, left, load_transposed(space.keys + key * space.stride + col, space.stride, tid.lane));
    }
    store_sum(sum, space.scores + (slice * ROWS + row) * Space::SCORE_STRIDE + key, Space::SCORE_STRIDE, tid.lane);
  }
}

template <class T, uint ROWS, uint KEYS>
INLINE float score_at(THREAD const Workspace<T, ROWS, KEYS>& space, uint row, uint key) {
  typedef Workspace<T, ROWS, KEYS> Space;
  float score = 0;
  UNROLL for (uint slice = 0; slice < Space::SLICES; slice++) score += space.scores[(slice * ROWS + row) * Space::SCORE_STRIDE + key];
  return score;
}
