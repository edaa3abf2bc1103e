// Products of many tokens, on the matrix units: what `tiles.cuh` and `metal/tiles.h` have in common.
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

template <uint TOKENS> INLINE void clear_sums(THREAD TileSums<TOKENS>& sums) {
  UNROLL for (uint strip = 0; strip < TileSums<TOKENS>::STRIPS; strip++) {
    UNROLL for (uint column = 0; column < WARP_COLUMNS; column++) sums.of[strip][column] = zero_sum();
  }
}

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

INLINE Address slot_address(CONSTANT Matmul& p, Tile tile, uint slot) {
  if (p.mode == DENSE) return row_address(p.x, tile.first + slot, tile.matrix);
  return row_address(p.x, input_row(p, tile, slot), 0);
}

struct WeightRow { Address start; uint format; uint bytes; };

// Rows past the matrix's end repeat its last, and their results are dropped.
INLINE WeightRow weight_row(CONSTANT Matmul& p, Tile tile, uint row) {
  CONSTANT Weights& weights = p.weights[is_gated(p) && row < TILE_ROWS / 2 ? GATE : MAIN];
  const Address index = Address(tile.matrix) * p.rows + min_of(tile.first_row + row % rows_in_tile(p), p.rows - 1);
  const WeightRow found = {weights.start + index * weights.row_bytes, format_of(weights), weights.row_bytes};
  return found;
}

// A warp writes one slot's row of the output, from its `TILE_ROWS` sums times `factor`.
INLINE void write_results(CONSTANT Matmul& p, Tile tile, uint slot, SHARED const float* sums, float factor, uint lane) {
  const uint rows = min_of(rows_in_tile(p), p.rows - tile.first_row);
  DEVICE float* out = at<float>(p.out) + output_row(p, tile, slot) * p.rows + tile.first_row;
  for (uint row = lane; row < rows; row += LANES) {
    float result = factor * sums[row];
    if (is_gated(p)) result = silu(capped(result, p.limit)) * clamped(factor * sums[TILE_ROWS / 2 + row], p.limit);
    out[row] = p.bias ? result + at<float>(p.bias)[tile.first_row + row] : result;
  }
}
