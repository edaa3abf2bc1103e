// Attention with an online softmax, over keys that pass through shared memory. No score leaves it.
//
// A block takes its rows through one split of their keys, `KEYS` at a time. With two buffers, the next keys arrive
// while it multiplies these. Each warp keeps an eighth of the columns of the mixed values.

#include "attention_rows.h"
#include "queries.h"
#include "softmax.h"

template <class Shape>
INLINE void mix_values(THREAD Outputs<Shape>& outputs, THREAD const Workspace<Shape>& space,
                       SHARED const typename Shape::T* values, uint stride, uint rows, uint width, ThreadId tid) {
  typedef typename Shape::T T;
  rescale_outputs(outputs, space, rows, tid);
  UNROLL for (uint key = 0; key < Shape::KEYS; key += Shape::DEPTH) {
    // A column past the values' end repeats the first, and its results are dropped.
    Right<T> columns[Shape::VALUE_COLUMNS];
    UNROLL for (uint column = 0; column < Shape::VALUE_COLUMNS; column++) {
      const uint col = first_value_of<Shape>(column, tid) < width ? first_value_of<Shape>(column, tid) : 0;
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

// Starts to bring `KEYS` keys into a buffer, and their values after them unless they are the front of the keys.
template <uint KEYS, class T>
INLINE void start_tile(CONSTANT Attend& args, uint head, KeyList list, uint first, SHARED T* buffer, ThreadId tid) {
  load_cached<KEYS>(args.keys, head, list, first, args.keys.width, buffer, tid);
  if (!has_own_values(args)) return;
  load_cached<KEYS>(args.values, head, list, first, args.value_width, buffer + KEYS * stride_for<T>(args.keys.width), tid);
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
  if (has_two_buffers) start_tile<KEYS>(args, block.kv_head, list, first_key, space.buffers, tid);
  stage_queries(args, block, space, space.buffers + buffer_stride, tid);
  barrier();
  Queries<Shape> queries;
  take_queries(queries, space.buffers + buffer_stride, block.rows, space.width, space.stride, tid);

  Softmax softmax = {LOWEST, 0};
  Outputs<Shape> outputs;
  clear_outputs(outputs);
  KEEP_ROLLED for (uint first = first_key; first < end_key; first += KEYS) {
    const bool is_last = first + KEYS >= end_key;
    const uint turn = (first - first_key) / KEYS % 2;
    SHARED T* buffer = space.buffers + turn * buffer_stride;
    SHARED T* other_buffer = space.buffers + (1 - turn) * buffer_stride;
    if (!has_two_buffers) {
      barrier();
      start_tile<KEYS>(args, block.kv_head, list, first, buffer, tid);
    }
    finish_copies();
    barrier();
    if (has_two_buffers && !is_last) start_tile<KEYS>(args, block.kv_head, list, first + KEYS, other_buffer, tid);
    multiply_keys(space, queries, buffer, block.rows, space.width, tid);
    barrier();
    update_softmax(space, softmax, min_of(KEYS, max_of(own_keys, first) - first), is_last, tid);
    barrier();
    mix_values(outputs, space, buffer + values_offset, value_stride, block.rows, args.value_width, tid);
  }

  write_outputs(args, outputs, block, tid);
  write_softmax<Shape>(args, softmax, block, tid);
}

KERNEL(attend_narrow, Attend, attend<Narrow>, 1)
KERNEL(attend_medium, Attend, attend<Medium>, 1)
KERNEL(attend_wide, Attend, attend<Wide>, 1)
KERNEL(attend_exact, Attend, attend<Exact>, 1)
