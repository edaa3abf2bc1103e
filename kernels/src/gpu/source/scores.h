// Multiplies queries, which stay in registers, by tiles of cached rows in shared memory. Attention, the indexer and
// the expansion of latents share this.

// A block multiplies `ROWS` queries by `KEYS` keys at once. A warp has one strip of the queries, one of `SLICES`
// slices of their width, and some columns of the keys. `T` is half, or float for a cache in f32.
template <class Value, uint ROWS_, uint KEYS_, uint SLICES_, uint MAX_KEY_WIDTH, uint MAX_VALUE_WIDTH> struct TileShape {
  typedef Value T;
  enum : uint {
    ROWS = ROWS_,
    KEYS = KEYS_,
    SLICES = SLICES_,
    STRIPS = ROWS_ / MATRIX_ROWS,
    DEPTH = Depth<Value>::VALUE,
    FRAGMENTS = MAX_KEY_WIDTH / DEPTH / SLICES,
    KEY_COLUMNS = KEYS_ / MATRIX_COLS * STRIPS * SLICES / WARPS,
    VALUE_COLUMNS = MAX_VALUE_WIDTH / MATRIX_COLS / WARPS,
    KEY_WIDTH = MAX_KEY_WIDTH,
    SCORE_STRIDE = KEYS_ + 8,
    SHARE_STRIDE = KEYS_ + 16 / sizeof(Value),
  };
};

// `gpu/ops/attention_tile.rs` has the same widths.
typedef TileShape<half, NARROW_TILE, 128, 128> Narrow;
typedef TileShape<half, MEDIUM_TILE, 256, 256> Medium;
typedef TileShape<half, WIDE_TILE, 640, 512> Wide;
typedef TileShape<float, EXACT_TILE, 640, 512> Exact;

// The parts of a block's shared memory. `gpu/ops/attention_tile.rs` adds up the same sizes.
template <class Shape> struct Workspace {
  SHARED float* scores;                // [SLICES, ROWS, SCORE_STRIDE]
  SHARED typename Shape::T* shares;    // [ROWS, SHARE_STRIDE]
  SHARED float* factors;               // [ROWS, 8], as `scale_rows` takes them
  // One or two buffers, each [KEYS, stride] and then perhaps the values. The queries pass through the last.
  SHARED typename Shape::T* buffers;
  uint width, stride;
};

// Rows are padded with zeros to a multiple of 16 values. Sixteen bytes more keep them out of each other's banks.
template <class T> INLINE uint stride_for(uint width) { return round_up(width, 16) + 16 / sizeof(T); }

template <class Shape> INLINE void lay_out(THREAD Workspace<Shape>& space, uint width, ThreadId tid) {
  typedef typename Shape::T T;
  space.width = round_up(width, 16);
  space.stride = stride_for<T>(width);
  space.scores = shared_at<float>(tid, 0);
  space.shares = reinterpret_cast<SHARED T*>(space.scores + Shape::SLICES * Shape::ROWS * Shape::SCORE_STRIDE);
  space.factors = reinterpret_cast<SHARED float*>(space.shares + Shape::ROWS * Shape::SHARE_STRIDE);
  space.buffers = reinterpret_cast<SHARED T*>(space.factors + Shape::ROWS * 8);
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
  // Without pages, a key's slot is its position.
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

INLINE uint slot_of(KeyList list, uint key) {
  const uint position = list.positions ? at<uint>(list.positions)[key] : (key + 1) * list.pool - 1;
  if (!list.pages) return position;
  return at<uint>(list.pages)[position / PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS;
}

// Split i has the keys from i times this on. A split has a page at least, so a short context leaves some empty.
INLINE uint split_length(uint keys, uint splits) { return round_up(div_ceil(keys, splits), PAGE_TOKENS); }

// Eight values of a cached row, from `col` on. Those past its end are zero.
template <class T> INLINE void load_eight(CONSTANT Cache& cache, Address row, uint col, SHARED T* to) {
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

// Starts to bring `KEYS` keys of the list from `first` on, a warp to each. Past the list's end there are zeros, as a
// slot that was never written may hold a NaN, and no share is small enough to hide that.
template <uint KEYS, class T>
INLINE void load_cached(CONSTANT Cache& cache, uint head, KeyList list, uint first, uint width, SHARED T* tile, ThreadId tid) {
  const uint stride = stride_for<T>(width);
  // Lane i looks up the warp's i-th key, so that the warp waits for the page table once.
  const uint own_key = tid.warp + tid.lane * WARPS;
  const uint own_slot = own_key < KEYS && first + own_key < list.count ? slot_of(list, first + own_key) : 0;
  KEEP_ROLLED for (uint key = tid.warp; key < KEYS; key += WARPS) {
    const Address slot = from_lane(own_slot, key / WARPS);
    const Address row = cache.start + (slot * cache.heads + head) * cache.row_bytes;
    if (first + key >= list.count) {
      const float zeros[8] = {};
      for (uint col = 8 * tid.lane; col < round_up(width, 16); col += 8 * LANES) store_eight(tile + key * stride + col, zeros);
    } else if (cache.format != ROWS_Q8 && width % 16 == 0 && cache.width % 8 == 0) {
      const uint at_once = 16 / sizeof(T);
      KEEP_ROLLED for (uint col = at_once * tid.lane; col < width; col += at_once * LANES) {
        start_copy(tile + key * stride + col, advance<T>(row, col));
      }
    } else {
      KEEP_ROLLED for (uint col = 8 * tid.lane; col < round_up(width, 16); col += 8 * LANES) {
        load_eight(cache, row, col, tile + key * stride + col);
      }
    }
  }
}

template <class Shape> INLINE uint first_row_of_warp(ThreadId tid) { return tid.warp % Shape::STRIPS * MATRIX_ROWS; }
template <class Shape> INLINE uint slice_of_warp(ThreadId tid) { return tid.warp / Shape::STRIPS % Shape::SLICES; }

// The first column of the warp's `i`-th fragment.
template <class Shape> INLINE uint fragment_col(uint i, ThreadId tid) {
  return (i * Shape::SLICES + slice_of_warp<Shape>(tid)) * Shape::DEPTH;
}

// A warp's part of the queries.
template <class Shape> struct Queries { Left<typename Shape::T> fragments[Shape::FRAGMENTS]; };

// `staged` has `rows` queries of `width` values, and the rest of their last strip.
template <class Shape>
INLINE void take_queries(THREAD Queries<Shape>& queries, SHARED const typename Shape::T* staged, uint rows, uint width,
                         uint stride, ThreadId tid) {
  const uint row = first_row_of_warp<Shape>(tid);
  UNROLL for (uint i = 0; i < Shape::FRAGMENTS; i++) {
    const uint col = fragment_col<Shape>(i, tid);
    // A fragment that is not needed repeats the first, so that it has a value.
    queries.fragments[i] = load_left(staged + (row < rows && col < width ? row * stride + col : 0), stride, tid.lane);
  }
}

// Scores each of `keys` against the first `rows` queries, and the rest of their last strip.
template <class Shape>
INLINE void multiply_keys(THREAD const Workspace<Shape>& space, THREAD const Queries<Shape>& queries,
                          SHARED const typename Shape::T* keys, uint rows, uint width, ThreadId tid) {
  const uint row = first_row_of_warp<Shape>(tid);
  const uint first_key = tid.warp / Shape::STRIPS / Shape::SLICES * Shape::KEY_COLUMNS * MATRIX_COLS;
  if (row >= rows) return;
  Sum sums[Shape::KEY_COLUMNS];
  UNROLL for (uint column = 0; column < Shape::KEY_COLUMNS; column++) sums[column] = zero_sum();
  UNROLL for (uint i = 0; i < Shape::FRAGMENTS; i++) {
    const uint col = fragment_col<Shape>(i, tid);
    if (col >= width) continue;
    UNROLL for (uint column = 0; column < Shape::KEY_COLUMNS; column++) {
      const uint key = first_key + column * MATRIX_COLS;
      multiply(sums[column], queries.fragments[i], load_transposed(keys + key * space.stride + col, space.stride, tid.lane));
    }
  }
  SHARED float* scores = space.scores + (slice_of_warp<Shape>(tid) * Shape::ROWS + row) * Shape::SCORE_STRIDE + first_key;
  UNROLL for (uint column = 0; column < Shape::KEY_COLUMNS; column++) {
    store_sum(sums[column], scores + column * MATRIX_COLS, Shape::SCORE_STRIDE, tid.lane);
  }
}

template <class Shape> INLINE float score_at(THREAD const Workspace<Shape>& space, uint row, uint key) {
  float score = 0;
  UNROLL for (uint slice = 0; slice < Shape::SLICES; slice++) {
    score += space.scores[(slice * Shape::ROWS + row) * Shape::SCORE_STRIDE + key];
  }
  return score;
}
