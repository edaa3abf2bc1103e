// Metal's products of many tokens. `T` is half, or float for exact results.
//
// For each group of columns, the block expands the weights and the inputs to matrices of 8 x 8 that each lie in one
// piece. A warp then loads each of its operands once.

#include "../tiles.h"

enum { TILE_TOKENS = 64, MATRIX_VALUES = MATRIX_ROWS * MATRIX_COLS, GROUP_MATRICES = 4 };
// The threads that share a slot, with eight columns of a group each.
enum { SLOT_THREADS = 4 };
// The slots whose sums pass through shared memory at once: a strip of each warp.
enum { RESULT_SLOTS = 2 * MATRIX_ROWS };

// `gpu/ops/matmul/tiles.rs` has the size.
template <class T> struct Operands {
  // Each matrix is [row, column].
  T weights[TILE_ROWS / 8][GROUP_MATRICES][MATRIX_VALUES];
  // Each matrix is [column, slot].
  T inputs[TILE_TOKENS / 8][GROUP_MATRICES][MATRIX_VALUES];
};

// This takes the operands' place after the last group.
struct Results {
  float sums[RESULT_SLOTS][RESULT_STRIDE];
  float factors[TILE_TOKENS];
};

// A thread's slot of the inputs. One that is not in use repeats the last, and its results are dropped.
struct InputRow { Address start; float factor; };

// The thread's eight columns of a group. Quantised weights have whole groups only.
INLINE Batch load_inputs(CONSTANT Matmul& p, Address row, uint index, ThreadId tid) {
  const uint col = index * GROUP + tid.index % SLOT_THREADS * 8;
  if (!is_quantized(format_of(p.weights[MAIN])) && p.cols % GROUP != 0) return load_batch(row, col, 4, p.cols);
  const Batch x = {{load_packed_quad(row, col / 4), load_packed_quad(row, col / 4 + 1)}};
  return x;
}

// The power of two that brings the row's largest input to between 2^14 and 2^15. In half, activations could otherwise
// overflow or vanish. The whole warp must call this.
INLINE float range_factor(CONSTANT Matmul& p, Tile tile, Address row, ThreadId tid) {
  float largest = 1e-30f;
  KEEP_ROLLED for (uint index = tile.first_group; index < tile.end_group; index++) {
    const Batch x = load_inputs(p, row, index, tid);
    UNROLL for (uint i = 0; i < 8; i++) largest = larger(largest, magnitude(value_of(x.quads[i / 4], i % 4)));
  }
  const uint exponent = bits_of(lanes_max(largest, SLOT_THREADS)) >> 23;
  return float_of((2 * 127 + 14 - exponent) << 23);
}

template <class T> INLINE InputRow input_row_of(CONSTANT Matmul& p, Tile tile, ThreadId tid) {
  InputRow row = {slot_address(p, tile, min_of(tid.index / SLOT_THREADS, tile.count - 1)), 1};
  if (sizeof(T) == sizeof(half)) row.factor = range_factor(p, tile, row.start, tid);
  return row;
}

INLINE void store_four(SHARED float* to, THREAD const float* v) {
  *reinterpret_cast<SHARED float4*>(to) = make_float4(v[0], v[1], v[2], v[3]);
}

INLINE void store_four(SHARED half* to, THREAD const float* v) {
  *reinterpret_cast<SHARED half4*>(to) = half4(half(v[0]), half(v[1]), half(v[2]), half(v[3]));
}

// A thread expands half of a group of one row, from column `FIRST` on.
template <uint FIRST, class T>
INLINE void stage_weights(CONSTANT Matmul& p, WeightRow row, uint index, SHARED Operands<T>* operands, ThreadId tid) {
  float values[GROUP / 2];
  read_weights<FIRST, GROUP / 2>(values, row.format, row.start, index, p.cols, p.codebooks);
  const uint own_row = tid.index % TILE_ROWS;
  UNROLL for (uint i = 0; i < GROUP / 2; i += 4) {
    store_four(&operands->weights[own_row / 8][(FIRST + i) / 8][own_row % 8 * 8 + i % 8], values + i);
  }
}

template <class T> INLINE void stage_inputs(Batch x, float factor, SHARED Operands<T>* operands, ThreadId tid) {
  const uint slot = tid.index / SLOT_THREADS;
  SHARED T* matrix = operands->inputs[slot / 8][tid.index % SLOT_THREADS];
  UNROLL for (uint i = 0; i < 8; i++) matrix[8 * i + slot % 8] = T(factor * value_of(x.quads[i / 4], i % 4));
}

// Each sum is [row, slot].
template <class T>
INLINE void multiply_operands(SHARED const Operands<T>* operands, uint slots, THREAD TileSums<TILE_TOKENS>& sums,
                              ThreadId tid) {
  if (first_slot_of(0, tid) >= slots) return;
  KEEP_ROLLED for (uint depth = 0; depth < GROUP_MATRICES; depth++) {
    Left<T> weights[WARP_COLUMNS];
    UNROLL for (uint column = 0; column < WARP_COLUMNS; column++) {
      weights[column] = load_left(&operands->weights[first_row_of(column, tid) / 8][depth][0], 8, tid.lane);
    }
    UNROLL for (uint strip = 0; strip < TileSums<TILE_TOKENS>::STRIPS; strip++) {
      if (first_slot_of(strip, tid) >= slots) continue;
      const Right<T> inputs = load_right(&operands->inputs[first_slot_of(strip, tid) / 8][depth][0], 8, tid.lane);
      UNROLL for (uint column = 0; column < WARP_COLUMNS; column++) {
        multiply(sums.of[strip][column], weights[column], inputs);
      }
    }
  }
}

INLINE void write_tile(CONSTANT Matmul& p, Tile tile, THREAD const TileSums<TILE_TOKENS>& sums, float factor, ThreadId tid) {
  SHARED Results* results = shared_at<Results>(tid, 0);
  if (tid.index % SLOT_THREADS == 0) results->factors[tid.index / SLOT_THREADS] = inverse(factor);
  UNROLL for (uint strip = 0; strip < TileSums<TILE_TOKENS>::STRIPS; strip++) {
    const uint first = strip * RESULT_SLOTS;
    if (first >= tile.count) continue;
    if (strip > 0) barrier();
    UNROLL for (uint column = 0; column < WARP_COLUMNS; column++) {
      SHARED float* corner = &results->sums[first_slot_of(0, tid)][first_row_of(column, tid)];
      store_transposed(sums.of[strip][column], corner, RESULT_STRIDE);
    }
    barrier();
    KEEP_ROLLED for (uint slot = first + tid.warp; slot < min_of(tile.count, first + RESULT_SLOTS); slot += WARPS) {
      write_results(p, tile, slot, results->sums[slot - first], results->factors[slot], tid.lane);
    }
  }
}

template <class T> INLINE void multiply_tile(CONSTANT Matmul& p, ThreadId tid) {
  const Tile tile = find_tile<TILE_TOKENS>(p, tid.block);
  if (tile.count == 0) return;
  SHARED Operands<T>* operands = shared_at<Operands<T>>(tid, 0);
  const WeightRow weights = weight_row(p, tile, tid.index % TILE_ROWS);
  const InputRow inputs = input_row_of<T>(p, tile, tid);
  TileSums<TILE_TOKENS> sums;
  clear_sums(sums);
  KEEP_ROLLED for (uint index = tile.first_group; index < tile.end_group; index++) {
    const Batch x = load_inputs(p, inputs.start, index, tid);
    if (tid.index < TILE_ROWS) stage_weights<0>(p, weights, index, operands, tid);
    else stage_weights<GROUP / 2>(p, weights, index, operands, tid);
    stage_inputs(x, inputs.factor, operands, tid);
    barrier();
    multiply_operands<T>(operands, tile.count, sums, tid);
    barrier();
  }
  write_tile(p, tile, sums, inputs.factor, tid);
}
