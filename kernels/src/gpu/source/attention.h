// Causal attention straight from the pages, with an online softmax. No score leaves shared memory.
//
// A block takes its rows through one split of their keys, `KEYS` at a time. With two buffers, the next keys arrive
// while it multiplies these. Each warp keeps every eighth column of the mixed values.

#include "scores.h"
#include "attention_rows.h"
#include "queries.h"

// Turns a tile's scores into softmax weights (`shares`), and gives the factor that rescales the earlier outputs. A team
// of threads does a row, which sees the first `seen` keys of the tile. The last tile's weights and factor also divide
// by the total.
template <class Shape>
INLINE void update_softmax(THREAD const Workspace<Shape>& space, THREAD Softmax& softmax, uint seen, bool is_last, ThreadId tid) {
  enum { KEYS = Shape::KEYS, TEAM = THREADS / Shape::ROWS, EACH = (KEYS + TEAM - 1) / TEAM };
  const uint row = tid.index / TEAM;
  const uint member = tid.index % TEAM;
  float values[EACH];
  float max_score = softmax.max_score;
  UNROLL for (uint i = 0; i < EACH; i++) {
    values[i] = i * TEAM + member < seen ? score_at(space, row, i * TEAM + member) : LOWEST;
    max_score = larger(max_score, values[i]);
  }
  max_score = lanes_max(max_score, TEAM);
  float sum = 0;
  UNROLL for (uint i = 0; i < EACH; i++) {
    values[i] = i * TEAM + member < seen ? exponential(values[i] - max_score) : 0;
    sum += values[i];
  }
  const float kept = exponential(softmax.max_score - max_score);
  softmax.max_score = max_score;
  softmax.total = softmax.total * kept + lanes_sum(sum, TEAM);
  const float factor = is_last ? inverse(larger(softmax.total, 1e-30f)) : 1;
  UNROLL for (uint i = 0; i < EACH; i++) {
    if (i * TEAM + member >= KEYS) continue;
    store_one(space.shares + row * Shape::SHARE_STRIDE + i * TEAM + member, values[i] * factor);
  }
  for (uint i = member; i < 8; i += TEAM) space.factors[8 * row + i] = i == row % 8 ? kept * factor : 0;
}

template <class Shape> struct Outputs { Sum of[Shape::STRIPS][Shape::VALUE_COLUMNS]; };

INLINE uint first_value_of(uint column, ThreadId tid) { return (column * WARPS + tid.warp) * MATRIX_COLS; }

template <class Shape>
INLINE void mix_values(THREAD Outputs<Shape>& outputs, THREAD const Workspace<Shape>& space,
                       SHARED const typename Shape::T* values, uint stride, uint rows, uint width, ThreadId tid) {
  typedef typename Shape::T T;
  UNROLL for (uint strip = 0; strip < Shape::STRIPS; strip++) {
    if (strip * MATRIX_ROWS >= rows) continue;
    UNROLL for (uint column = 0; column < Shape::VALUE_COLUMNS; column++) {
      scale_rows(outputs.of[strip][column], space.factors + strip * MATRIX_ROWS * 8, tid.lane);
    }
  }
  UNROLL for (uint key = 0; key < Shape::KEYS; key += Shape::DEPTH) {
    // A column past the values' end repeats the first, and its results are dropped.
    Right<T> columns[Shape::VALUE_COLUMNS];
    UNROLL for (uint column = 0; column < Shape::VALUE_COLUMNS; column++) {
      const uint col = first_value_of(column, tid) < width ? first_value_of(column, tid) : 0;
      columns[column] = load_right(values + key * stride + col, stride, tid.lane);
    }
    UNROLL for (uint strip = 0; strip < Shape::STRIPS; strip++) {
      if (strip * MATRIX_ROWS >= rows) continue;
      SHARED const T* corner = space.shares + strip * MATRIX_ROWS * Shape::SHARE_STRIDE + key;
      const Left<T> shares = load_left(corner, Shape::SHARE_STRIDE, tid.lane);
      UNROLL for (uint column = 0; column < Shape::VALUE_COLUMNS; column++) {
        multiply(outputs.of[strip][column], shares, columns[column]);
      }
    }
  }
}

// Writes the outputs through a patch of the scores' memory for each warp, as only a store tells which value is which.
template <class Shape>
INLINE void write_outputs(CONSTANT Attend& args, THREAD const Outputs<Shape>& outputs, RowBlock block, ThreadId tid) {
  enum { ROWS_AT_ONCE = uint(LANES) / MATRIX_COLS, ROUNDS = uint(MATRIX_ROWS) / ROWS_AT_ONCE };
  SHARED float* patch = shared_at<float>(tid, 0) + tid.warp * MATRIX_ROWS * MATRIX_COLS;
  UNROLL for (uint strip = 0; strip < Shape::STRIPS; strip++) {
    if (strip * MATRIX_ROWS >= block.rows) continue;
    const uint first_row = strip * MATRIX_ROWS + tid.lane / MATRIX_COLS;
    DEVICE float* targets[ROUNDS];
    UNROLL for (uint i = 0; i < ROUNDS; i++) {
      const uint row = first_row + i * ROWS_AT_ONCE;
      targets[i] = at<float>(args.partial ? partial_values(args, tid.block / args.splits, row, tid.block % args.splits)
                                          : output_of(args, block, row));
    }
    UNROLL for (uint column = 0; column < Shape::VALUE_COLUMNS; column++) {
      if (first_value_of(column, tid) >= args.value_width) continue;
      const uint col = first_value_of(column, tid) + tid.lane % MATRIX_COLS;
      store_sum(outputs.of[strip][column], patch, MATRIX_COLS, tid.lane);
      warp_barrier();
      UNROLL for (uint i = 0; i < ROUNDS; i++) {
        if (first_row + i * ROWS_AT_ONCE < block.rows && col < args.value_width) targets[i][col] = patch[i * LANES + tid.lane];
      }
      warp_barrier();
    }
  }
}

INLINE bool has_own_values(CONSTANT Attend& args) { return args.values.start != args.keys.start; }

// Starts to bring a tile's keys into a buffer, and its values after them unless they are the front of the keys.
template <class Shape>
INLINE void start_tile(CONSTANT Attend& args, THREAD const Workspace<Shape>& space, uint head, KeyList list, uint first,
                       SHARED typename Shape::T* buffer, ThreadId tid) {
  load_cached<Shape::KEYS>(args.keys, head, list, first, args.keys.width, buffer, tid);
  if (!has_own_values(args)) return;
  load_cached<Shape::KEYS>(args.values, head, list, first, args.value_width, buffer + Shape::KEYS * space.stride, tid);
}

template <class Shape> INLINE void attend(CONSTANT Attend& args, ThreadId tid) {
  typedef typename Shape::T T;
  enum { KEYS = Shape::KEYS, TEAM = THREADS / Shape::ROWS };
  const RowBlock block = find_rows(args, tid.block / args.splits, tid.lane);
  const uint own_row = tid.index / TEAM;
  const KeyList list = keys_of(args, block, block.rows - 1);
  const uint own_keys = own_row < block.rows ? keys_of(args, block, own_row).count : 0;
  const uint split = tid.block % args.splits;
  const uint first_key = split * split_length(list.count, args.splits);
  const uint end_key = min_of(list.count, first_key + split_length(list.count, args.splits));
  if (first_key >= end_key) return;

  Workspace<Shape> space;
  lay_out(space, args.keys.width, tid);
  const uint value_stride = has_own_values(args) ? stride_for<T>(args.value_width) : space.stride;
  const uint values_offset = has_own_values(args) ? KEYS * space.stride : 0;
  const bool has_two_buffers = args.buffers == 2;
  const uint buffer_stride = has_two_buffers ? values_offset + KEYS * value_stride : 0;
  if (has_two_buffers) start_tile(args, space, block.kv_head, list, first_key, space.buffers, tid);
  stage_queries(args, block, space, space.buffers + buffer_stride, tid);
  barrier();
  Queries<Shape> queries;
  take_queries(queries, space.buffers + buffer_stride, block.rows, space.width, space.stride, tid);

  Softmax softmax = {LOWEST, 0};
  Outputs<Shape> outputs;
  UNROLL for (uint strip = 0; strip < Shape::STRIPS; strip++) {
    UNROLL for (uint column = 0; column < Shape::VALUE_COLUMNS; column++) outputs.of[strip][column] = zero_sum();
  }
  KEEP_ROLLED for (uint first = first_key; first < end_key; first += KEYS) {
    const bool is_last = first + KEYS >= end_key;
    const uint turn = (first - first_key) / KEYS % 2;
    SHARED T* buffer = space.buffers + turn * buffer_stride;
    SHARED T* other_buffer = space.buffers + (1 - turn) * buffer_stride;
    if (!has_two_buffers) {
      barrier();
      start_tile(args, space, block.kv_head, list, first, buffer, tid);
    }
    finish_copies();
    barrier();
    if (has_two_buffers && !is_last) start_tile(args, space, block.kv_head, list, first + KEYS, other_buffer, tid);
    multiply_keys(space, queries, buffer, block.rows, space.width, tid);
    barrier();
    update_softmax(space, softmax, min_of(KEYS, max_of(own_keys, first) - first), is_last, tid);
    barrier();
    mix_values(outputs, space, buffer + values_offset, value_stride, block.rows, args.value_width, tid);
  }

  write_outputs(args, outputs, block, tid);
  if (args.partial && own_row < block.rows && tid.index % TEAM == 0) {
    DEVICE Softmax& partial = at<Softmax>(partial_row(args, tid.block / args.splits, own_row))[split];
    partial.max_score = softmax.max_score;
    partial.total = softmax.total;
  }
}
