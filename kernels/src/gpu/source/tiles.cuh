// CUDA's products of many tokens, in integers or in floats.

#include "tiles.h"

// Four inputs of a slot. A slot that is not in use has zeros.
INLINE float4 slot_quad(const Matmul& p, Tile tile, uint slot, uint col) {
  if (slot >= tile.count) return make_float4(0, 0, 0, 0);
  return load_quad(slot_address(p, tile, slot), col, p.cols);
}

INLINE void expand_group(const Matmul& p, WeightRow row, uint index, float4* out) {
  float w[GROUP];
  read_weights(w, row.format, row.start, index, p.cols, p.codebooks);
  UNROLL for (uint i = 0; i < GROUP; i += 4) out[i / 4] = make_float4(w[i], w[i + 1], w[i + 2], w[i + 3]);
}

// A group at a time: half of the block expands the weights to f32, and the other half brings the inputs.
template <uint TOKENS> INLINE void add_floats(const Matmul& p, Tile tile, TileSums<TOKENS>& sums, ThreadId tid) {
  const uint stride = GROUP + 4;
  float* weights = shared_at<float>(tid, 0);
  float* inputs = weights + TILE_ROWS * stride;
  const WeightRow row = weight_row(p, tile, tid.index % TILE_ROWS);
  KEEP_ROLLED for (uint index = tile.first_group; index < tile.end_group; index++) {
    if (tid.index < TILE_ROWS) {
      expand_group(p, row, index, reinterpret_cast<float4*>(weights + tid.index * stride));
    } else {
      for (uint i = tid.index - TILE_ROWS; i < round_up(tile.count, MATRIX_ROWS) * QUADS; i += THREADS - TILE_ROWS) {
        const float4 x = slot_quad(p, tile, i / QUADS, index * GROUP + i % QUADS * 4);
        reinterpret_cast<float4*>(inputs + i / QUADS * stride)[i % QUADS] = x;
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

#include "integer_tiles.cuh"
#include "column_splits.cuh"

template <uint TOKENS> INLINE void multiply_tile(const Matmul& p, ThreadId tid) {
  const Tile tile = find_tile<TOKENS>(p, tid.block);
  if (tile.count == 0) return;
  TileSums<TOKENS> sums;
  clear_sums(sums);
  if (p.precision == INTEGER) add_integers(p, tile, sums, tid);
  else add_floats(p, tile, sums, tid);

  float* results = shared_at<float>(tid, 0);
  UNROLL for (uint strip = 0; strip < TileSums<TOKENS>::STRIPS; strip++) {
    UNROLL for (uint column = 0; column < WARP_COLUMNS; column++) {
      float* corner = results + first_slot_of(strip, tid) * RESULT_STRIDE + first_row_of(column, tid);
      store_sum(sums.of[strip][column], corner, RESULT_STRIDE, tid.lane);
    }
  }
  barrier();
  if (p.splits > 1 && !join_splits<TOKENS>(p, tile.count, results, tid)) return;
  for (uint slot = tid.warp; slot < tile.count; slot += WARPS) {
    write_results(p, tile, slot, results + slot * RESULT_STRIDE, 1, tid.lane);
  }
}
