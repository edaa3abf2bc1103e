// Products of many tokens, on the matrix units.
//
// A block multiplies `TOKENS` inputs, its *slots*, by 128 rows of one matrix; or by 64 rows of GATE and the same
// 64 of MAIN. A warp has 32 of the rows, and every other strip of `MATRIX_ROWS` slots. With several
// `splits`, a block has only some of the columns.

enum { TILE_ROWS = 128, WARP_COLUMNS = 32 / MATRIX_COLS, RESULT_STRIDE = TILE_ROWS + 8 };

struct Tile {
  uint matrix;
  uint first_row;
  // The tile's slots are these tokens, or these indexes into the grouped pairs.
  uint first, count;
  uint first_group, end_group;
};

template <uint TOKENS> struct TileSums {
  enum { STRIPS = TOKENS / MATRIX_ROWS / 2 };
  Sum of[STRIPS][WARP_COLUMNS];
};

INLINE bool is_gated(CONSTANT Matmul& p) { return p.weights[GATE].start != 0; }
INLINE uint rows_in_tile(CONSTANT Matmul& p) { return is_gated(p) ? TILE_ROWS / 2 : TILE_ROWS; }
INLINE uint first_slot_of(uint strip, ThreadId tid) { return (2 * strip + tid.warp / 4) * MATRIX_ROWS; }
INLINE uint first_row_of(uint column, ThreadId tid) { return (tid.warp % 4 * WARP_COLUMNS + column) * MATRIX_COLS; }

// Neighbouring blocks share their slots. A tile that has none has nothing to do.
template <uint TOKENS> INLINE Tile find_tile(CONSTANT Matmul& p, uint block) {
  const uint row_tiles = div_ceil(p.rows, rows_in_tile(p));
  const uint index = block / p.splits / row_tiles;
  Tile tile;
  tile.first_row = block / p.splits % row_tiles * rows_in_tile(p);
  tile.first_group = block % p.splits * p.window;
  tile.end_group = min_of(tile.first_group + p.window, div_ceil(p.cols, GROUP));
  if (p.mode == DENSE) {
    tile.matrix = index / div_ceil(p.tokens, TOKENS);
    tile.first = index % div_ceil(p.tokens, TOKENS) * TOKENS;
    tile.count = min_of(TOKENS, p.tokens - tile.first);
  } else {
    DEVICE const ExpertTile& found = at<ExpertTile>(advance<uint>(p.groups, p.tokens * p.route.top_k))[index];
    tile.matrix = found.expert - p.first_expert;
    tile.first = found.first;
    tile.count = tile.matrix < p.experts ? found.count : 0;
  }
  return tile;
}

INLINE uint output_row(CONSTANT Matmul& p, Tile tile, uint slot) {
  return p.mode == DENSE ? (tile.first + slot) * p.heads + tile.matrix : at<uint>(p.groups)[tile.first + slot];
}

// The row of x that a slot multiplies, counting each head of each token.
INLINE uint input_row(CONSTANT Matmul& p, Tile tile, uint slot) {
  const uint row = output_row(p, tile, slot);
  return p.mode == ROUTED_UP ? row / p.route.top_k : row;
}

// Four inputs of a slot. A slot that is not in use has zeros.
INLINE float4 slot_quad(CONSTANT Matmul& p, Tile tile, uint slot, uint col) {
  if (slot >= tile.count) return make_float4(0, 0, 0, 0);
  if (p.mode == DENSE) return load_quad(row_address(p.x, tile.first + slot, tile.matrix), col, p.cols);
  return load_quad(row_address(p.x, input_row(p, tile, slot), 0), col, p.cols);
}

struct WeightRow { Address start; uint format; uint bytes; };

// Rows past the matrix's end repeat its last, and their results are dropped.
INLINE WeightRow weight_row(CONSTANT Matmul& p, Tile tile, uint row) {
  CONSTANT Weights& weights = p.weights[is_gated(p) && row < TILE_ROWS / 2 ? GATE : MAIN];
  const Address index = Address(tile.matrix) * p.rows + min_of(tile.first_row + row % rows_in_tile(p), p.rows - 1);
  const WeightRow found = {weights.start + index * weights.row_bytes, weights.format, weights.row_bytes};
  return found;
}

INLINE void expand_group(CONSTANT Matmul& p, WeightRow row, uint index, SHARED float4* out) {
  float w[GROUP];
  read_weights(w, row.format, row.start, index, p.cols, p.codebooks);
  UNROLL for (uint i = 0; i < GROUP; i += 4) out[i / 4] = make_float4(w[i], w[i + 1], w[i + 2], w[i + 3]);
}

// A group at a time: half of the block expands the weights to f32, and the other half brings the inputs.
template <uint TOKENS> INLINE void add_floats(CONSTANT Matmul& p, Tile tile, THREAD TileSums<TOKENS>& sums, ThreadId tid) {
  const uint stride = GROUP + 4;
  SHARED float* weights = shared_at<float>(tid, 0);
  SHARED float* inputs = weights + TILE_ROWS * stride;
  const WeightRow row = weight_row(p, tile, tid.index % TILE_ROWS);
  KEEP_ROLLED for (uint index = tile.first_group; index < tile.end_group; index++) {
    if (tid.index < TILE_ROWS) {
      expand_group(p, row, index, reinterpret_cast<SHARED float4*>(weights + tid.index * stride));
    } else {
      for (uint i = tid.index - TILE_ROWS; i < round_up(tile.count, MATRIX_ROWS) * QUADS; i += THREADS - TILE_ROWS) {
        const float4 x = slot_quad(p, tile, i / QUADS, index * GROUP + i % QUADS * 4);
        reinterpret_cast<SHARED float4*>(inputs + i / QUADS * stride)[i % QUADS] = x;
      }
    }
    barrier();
    KEEP_ROLLED for (uint depth = 0; depth < GROUP; depth += Depth<float>::VALUE) {
      UNROLL for (uint strip = 0; strip < TileSums<TOKENS>::STRIPS; strip++) {
        if (first_slot_of(strip, tid) >= tile.count) continue;
        const Left<float> left = load_left(inputs + first_slot_of(strip, tid) * stride + depth, stride, tid.lane);
        UNROLL for (uint column = 0; column < WARP_COLUMNS; column++) {
          const Right<float> right = load_transposed(weights + first_row_of(column, tid) * stride + depth, stride, tid.lane);
          if (p.precision == EXACT) multiply(sums.of[strip][column], left, right);
          else multiply_roughly(sums.of[strip][column], left, right);
        }
      }
    }
    barrier();
  }
}

#ifdef HAS_INTEGER_PRODUCTS
#include "integer_tiles.cuh"
#endif
#ifdef HAS_COLUMN_SPLITS
#include "column_splits.cuh"
#endif

template <uint TOKENS> INLINE void multiply_tile(CONSTANT Matmul& p, ThreadId tid) {
  const Tile tile = find_tile<TOKENS>(p, tid.block);
  if (tile.count == 0) return;
  TileSums<TOKENS> sums;
  UNROLL for (uint strip = 0; strip < TileSums<TOKENS>::STRIPS; strip++) {
    UNROLL for (uint column = 0; column < WARP_COLUMNS; column++) sums.of[strip][column] = zero_sum();
  }
#ifdef HAS_INTEGER_PRODUCTS
  if (p.precision == INTEGER) add_integers(p, tile, sums, tid);
#endif
  if (p.precision != INTEGER) add_floats(p, tile, sums, tid);

  SHARED float* results = shared_at<float>(tid, 0);
  UNROLL for (uint strip = 0; strip < TileSums<TOKENS>::STRIPS; strip++) {
    UNROLL for (uint column = 0; column < WARP_COLUMNS; column++) {
      SHARED float* corner = results + first_slot_of(strip, tid) * RESULT_STRIDE + first_row_of(column, tid);
      store_sum(sums.of[strip][column], corner, RESULT_STRIDE, tid.lane);
    }
  }
  barrier();
#ifdef HAS_COLUMN_SPLITS
  if (p.splits > 1 && !join_splits<TOKENS>(p, tile.count, results, tid)) return;
#endif
  const uint rows = min_of(rows_in_tile(p), p.rows - tile.first_row);
  for (uint slot = tid.warp; slot < tile.count; slot += WARPS) {
    DEVICE float* out = at<float>(p.out) + output_row(p, tile, slot) * p.rows + tile.first_row;
    for (uint row = tid.lane; row < rows; row += LANES) {
      float result = results[slot * RESULT_STRIDE + row];
      if (is_gated(p)) {
        result = silu(capped(result, p.limit)) * clamped(results[slot * RESULT_STRIDE + TILE_ROWS / 2 + row], p.limit);
      }
      out[row] = p.bias ? result + at<float>(p.bias)[tile.first_row + row] : result;
    }
  }
}
